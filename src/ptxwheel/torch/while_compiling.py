"""Runs code while `torch.compile` traces a call. Importing this imports the compiler, which is slow."""

from collections.abc import Callable
from typing import Any

import torch


def _run_untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


run_untraced = torch.compiler.assume_constant_result(_run_untraced)
"""Calls a function once, as plain Python, and leaves only its result in the graph."""
