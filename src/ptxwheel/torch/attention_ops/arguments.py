"""fattn's options as the plain values and tensors that an operator can take, and back again."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ptxwheel.errors import ArgumentTypeError, UnsupportedError
from ptxwheel.fattn import PreparedMask
from ptxwheel.fattn.check.formats import SCALE_NAMES, check_kv_format
from ptxwheel.fattn.check.scalars import check_seed_number
from ptxwheel.torch import modes
from ptxwheel.torch.attention_ops import callers_names

_SEEDS = 2**62


class Arguments(NamedTuple):
    """fattn's arguments, in the types that an operator can have.

    Saved programs depend on this order, so new fields go at the end. A prepared mask is `mask`,
    `mask_classes` and `mask_shape`, and `kv_format` is `k_format` and `v_format`. `names` is for errors.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    mask_classes: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    kv_lengths: Tensor | None = None
    kv_starts: Tensor | None = None
    kv_batch_index: Tensor | None = None
    block_table: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    mask_shape: Sequence[int] | None = None
    scale: float | None = None
    causal: bool = False
    window: Sequence[int] | None = None
    softcap: float | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    num_splits: int | None = None
    return_lse: bool = False
    layout: str = "bshd"
    out_layout: str | None = None
    dropout: float | None = None
    seed: Tensor | None = None
    deterministic: bool = False
    k_format: str | None = None
    v_format: str | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    names: str | None = None

    def for_fattn(self) -> dict[str, Any]:
        """The keywords of the forward call, q, k and v among them."""
        options = dict(zip(self._fields, self, strict=True))
        for name in ("mask_classes", "mask_shape", "deterministic", "k_format", "v_format", "names"):
            del options[name]
        if self.mask_shape is not None:
            options["mask"] = PreparedMask(self.mask, self.mask_classes, tuple(self.mask_shape))
        if self.k_format or self.v_format:
            options["kv_format"] = self.k_format, self.v_format
        return options


def spelling_out_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """Put the fields of `Arguments` in the place of a function's `*arguments`, for the operator's schema."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    shared = inspect.signature(Arguments).parameters.values()
    function.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    return function


def operands(options: dict[str, Any], like: Tensor) -> dict[str, Any]:
    """Rewrites `options` in place. Numbers that may change between calls go to the device of `like`."""
    for name in ("scale", "softcap", "dropout"):
        # torch would read it as a number, and lose its gradient.
        if isinstance(value := options.get(name), Tensor) and modes.wants_gradient([value]):
            raise UnsupportedError(f"{name} requires a gradient, but is read as a plain number: detach it")
    if names := options.pop("names", None):
        options["names"] = callers_names.as_text(names)
    if isinstance(mask := options.get("mask"), PreparedMask):
        options.update(mask=mask.values, mask_classes=mask.classes, mask_shape=mask.shape)
    if (formats := options.pop("kv_format", None)) is not None:
        check_kv_format(formats)
        options["k_format"], options["v_format"] = (formats, formats) if isinstance(formats, str) else formats
    if (seed := options.get("seed")) is not None and not isinstance(seed, Tensor):
        if not isinstance(seed, (numbers.Integral, torch.SymInt)):
            raise ArgumentTypeError(f"seed must be an int or an int64 tensor of one element, not {seed!r}")
        options["seed"] = like.new_full((1,), _as_int64(seed), dtype=torch.int64)
    for name in SCALE_NAMES:
        if (scale := options.get(name)) is not None and not isinstance(scale, Tensor):
            if not isinstance(scale, (numbers.Real, torch.SymFloat)):
                raise ArgumentTypeError(f"{name} must be a number or an fp32 tensor, not {scale!r}")
            options[name] = like.new_full((1,), scale, dtype=torch.float32)
    return options


def _as_int64(seed: Any) -> Any:
    return seed if -(2**63) <= seed <= 2**63 - 1 else check_seed_number(int(seed)) - 2**64


def new_seed(q: Tensor) -> Tensor:
    """A seed from torch's generator, drawn on q's device.

    It is a node of its own in a compiled graph, which can therefore not merge two calls of attention.
    """
    if torch.compiler.is_compiling() and _recomputes_to_save_memory():
        # The backward pass may draw it again, and only for a checkpoint is the generator restored first.
        return checkpoint(_draw_by_aten, q, use_reentrant=False)
    return torch.randint(_SEEDS, (1,), dtype=torch.int64, device=q.device)


def _draw_by_aten(like: Tensor) -> Tensor:
    """Inductor would replace `randint` with a generator of its own, which a checkpoint does not restore."""
    return torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=like.device), _SEEDS)


def _recomputes_to_save_memory() -> bool:
    """Whether the compiler is told to repeat any operation in the backward pass, even a random one."""
    from ptxwheel.torch.while_compiling import run_untraced

    config = getattr(getattr(torch, "_functorch", None), "config", None)
    budget = getattr(config, "activation_memory_budget", 0)
    return bool(
        budget < 1
        or getattr(config, "aggressive_recomputation", True)
        or run_untraced(_region_has_memory_budget)
    )


def _region_has_memory_budget() -> bool:
    """`region_activation_memory_budget` leaves its mark on the nodes that are being traced."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", ())
    return any("memory_budget" in str(name) for name in annotations)
