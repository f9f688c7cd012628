"""How one layer's keys and values are quantised: their formats, their sizes and any fp8 scales."""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.fattn.check.formats import BLOCK_VALUES, SCALE_NAMES, Format, Row, check_kv_format
from ptxwheel.torch.calls import append
from ptxwheel.torch.compatibility import HEAD_SIZE_STEP
from ptxwheel.transformers.cache_states import USE_PLAIN_CACHE, QuantisedStates

Pair = tuple[Tensor, Tensor]  # for keys and values

_FP8_MAX = 448.0
# Later tokens can be much larger than the first ones, above all if those are only a start token.
# Headroom costs a floating-point format no precision until its small values become subnormal.
_HEADROOM, _LEAST_SCALE = 16, 1 / 8


class Codec:
    """New keys and values are `[batch, heads, length, size]`. Buffers are `[batch, length, heads, bytes]`."""

    def __init__(self, kv_format: Any, k_scale: Any, v_scale: Any) -> None:
        self._formats = check_kv_format(kv_format)
        # As plain numbers, since torch.compile cannot follow a `Format` into a `Row`.
        self._block_widths = [Row(kind, BLOCK_VALUES).width for kind in self._formats]
        self._given_scales = k_scale, v_scale
        self._options: dict[str, Any] = {"kv_format": kv_format}
        self.is_calibrated = False

    def allocate(self, new: Pair, rows: int, length: int) -> Pair:
        """Empty buffers for tokens like these."""
        k, v = [_buffer(self._formats[i], self._block_widths[i], new[i], rows, length) for i in range(2)]
        return k, v

    def write(self, buffers: Pair, new: Pair, starts: Tensor, block_table: Tensor | None = None) -> Tensor:
        """Quantise tokens into the buffers. Returns where they end."""
        if not self.is_calibrated:
            self._calibrate(new)
        k, v = new
        ends: Tensor = append(
            *buffers, k.transpose(1, 2), v.transpose(1, 2), starts, block_table=block_table, **self._options
        )[1]
        return ends

    def states(
        self, buffers: Pair, new: Pair, length: int, **options: Any
    ) -> tuple[QuantisedStates, QuantisedStates]:
        """The buffers, standing for `length` tokens like the new ones. `options` are for fattn."""
        options.update(self._options)
        (batch, heads, _, k_size), v_size, dtype = new[0].shape, new[1].shape[3], new[0].dtype
        return (
            QuantisedStates(buffers[0], (batch, heads, length, k_size), dtype, options),
            QuantisedStates(buffers[1], (batch, heads, length, v_size), dtype, options),
        )

    def _calibrate(self, new: Pair) -> None:
        for name, kind, given, x in zip(SCALE_NAMES, self._formats, self._given_scales, new, strict=True):
            if kind is Format.fp8:
                scale = _scale_for(x) if given is None else _per_head(given, name, x)
                if name in self._options:
                    self._options[name].copy_(scale)  # a CUDA graph may hold its address
                else:
                    self._options[name] = keep_address(scale)
        self.is_calibrated = True


def keep_address(tensor: Tensor) -> Tensor:
    """Tell the compiler that the tensor stays where it is, so that CUDA graphs need not copy it."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)
    return tensor


def _buffer(kind: Format, block_width: int, like: Tensor, rows: int, length: int) -> Tensor:
    _, heads, _, size = like.shape
    step = BLOCK_VALUES if kind.has_block_scales else HEAD_SIZE_STEP
    if size % step:
        remedy = USE_PLAIN_CACHE if size % HEAD_SIZE_STEP else 'Use kv_format="fp8"'
        raise UnsupportedError(
            f"this model has heads of {size}, and a QuantisedCache needs a multiple of {step} for "
            f"{kind.name} storage. {remedy}"
        )
    dtype = like.dtype if kind is Format.plain else torch.uint8
    return like.new_empty((rows, length, heads, size * block_width // BLOCK_VALUES), dtype=dtype)


def _scale_for(first: Tensor) -> Tensor:
    """A scale for each head. It is a power of two, so that dividing by it rounds nothing."""
    largest = first.abs().amax((0, 2, 3)).float().nan_to_num(0.0, 0.0)
    return (largest * (_HEADROOM / _FP8_MAX)).clamp(min=_LEAST_SCALE).log2().ceil().exp2()


def _per_head(given: Tensor, name: str, like: Tensor) -> Tensor:
    heads = like.shape[1]
    if given.numel() not in (1, heads):
        raise ArgumentError(
            f"{name} has {given.numel()} values for a layer with {heads} KV heads: give one for each head "
            "or one for all. Scales that differ by layer go in a list"
        )
    return given.to(like.device).expand(heads).clone()
