"""What runs once while `torch.compile` traces a call, and leaves nothing in the graph."""

import torch

from ptxwheel.torch.fallback import warning_or_refusal


def _warn_or_refuse(reason: str) -> str | None:
    return warning_or_refusal(reason)


# A warning cannot be traced, and would break the graph.
warn_or_refuse = torch.compiler.assume_constant_result(_warn_or_refuse)


def _region_has_memory_budget() -> bool:
    """`region_activation_memory_budget` leaves its mark on the nodes that are being traced."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", ())
    return any("memory_budget" in str(name) for name in annotations)


region_has_memory_budget = torch.compiler.assume_constant_result(_region_has_memory_budget)


def _is_exporting() -> bool:
    """Where Dynamo itself traces this question, torch 2.11 answers yes for `torch.compile` too."""
    return bool(torch.compiler.is_exporting())


is_exporting = torch.compiler.assume_constant_result(_is_exporting)
