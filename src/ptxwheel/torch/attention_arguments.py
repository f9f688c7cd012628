"""The arguments that attention's forward and backward operators share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ptxwheel.fattn import PreparedMask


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
