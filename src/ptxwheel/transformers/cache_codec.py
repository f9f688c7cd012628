"""How one layer's keys and values are quantised: their formats, their sizes and their transforms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.fattn.check.formats import BLOCK_VALUES, SCALE_NAMES, check_kv_format
from ptxwheel.torch.calls import append
from ptxwheel.torch.compatibility import HEAD_SIZE_STEP
from ptxwheel.transformers.cache_states import USE_PLAIN_CACHE, QuantisedStates, format_options
from ptxwheel.transformers.cache_transform import FEW_TOKENS, Transform, distinct_tokens, has_outliers
from ptxwheel.transformers.mask_patterns import may_read

Pair = tuple[Tensor, Tensor]  # for keys and values
Scales = tuple[Tensor | None, Tensor | None]
States = tuple[QuantisedStates, QuantisedStates]


class Codec:
    """New keys and values are `[batch, heads, length, size]`. Buffers are `[batch, length, heads, bytes]`."""

    def __init__(
        self,
        kv_format: Any,
        given_scales: Scales,
        checkpoint_scales: Scales = (None, None),
        *,
        has_softcap: bool,
    ) -> None:
        kinds = check_kv_format(kv_format)
        self._given_scales = given_scales
        k_scale, v_scale = [
            stored if given is None else given
            for given, stored in zip(given_scales, checkpoint_scales, strict=True)
        ]
        # A softcap sees the scores themselves, and a softmax only their differences.
        k_transform = Transform(kinds[0], k_scale, is_keys=True, may_centre=not has_softcap)
        v_transform = Transform(kinds[1], v_scale, is_keys=False, may_centre=False)
        # None where the model's type is kept.
        self.transforms = [each if each.kind else None for each in (k_transform, v_transform)]
        # As plain values, since torch.compile cannot follow a `Format`'s properties.
        self._names = [kind.name if kind else None for kind in kinds]
        self._block_widths = [kind.block_bytes if kind else BLOCK_VALUES for kind in kinds]
        self._dtype, self.is_calibrated = torch.bfloat16, False
        self._has_outliers, self._tokens_to_examine = False, 0

    def calibrate(self, new: Pair, is_fixed: bool) -> None:
        """Fit the transforms to a cache's first tokens."""
        for name, kind, given, x in zip(SCALE_NAMES, self._names, self._given_scales, new, strict=True):
            _require_head_size(kind, x.shape[3])
            if given is not None and given.numel() not in (1, x.shape[1]):
                raise ArgumentError(
                    f"{name} has {given.numel()} values for a layer with {x.shape[1]} KV heads: give one for "
                    "each head or one for all. Scales that differ by layer go in a list"
                )
        k, v = new
        self._heads, self._sizes = k.shape[1], (k.shape[3], v.shape[3])
        counted = distinct_tokens(v)
        for transform, x in zip(self.transforms, new, strict=True):
            if transform is not None:
                transform.fit(x, counted, is_fixed)
        self.is_calibrated, self._has_outliers, self._tokens_to_examine = True, False, FEW_TOKENS

    def needs_plain_keys(self, new: Pair, is_fixed: bool) -> bool:
        """Whether the keys have outliers that the centre does not remove.

        A compiled step cannot look, so where one may follow, any outliers count.
        """
        transform, k = self.transforms[0], new[0]
        if transform is None or not may_read(k):
            return transform is not None and self._has_outliers
        if self._tokens_to_examine > 0 and not self._has_outliers:
            counted = distinct_tokens(new[1])
            self._has_outliers = has_outliers(k, counted)
            self._tokens_to_examine -= int(counted.sum(2).min())
        return self._has_outliers and (is_fixed or transform.leaves_outliers(k))

    def keep_keys_plain(self, buffers: Pair | None, dtype: torch.dtype) -> Pair | None:
        """Stop quantising the keys. Returns the buffers with those that they hold converted."""
        transform = self.transforms[0]
        self.transforms[0], self._names[0], self._block_widths[0] = None, None, BLOCK_VALUES
        if buffers is None or transform is None:
            return buffers
        return transform.decode(buffers[0], dtype), buffers[1]

    def allocate(self, like: Tensor, rows: int, length: int) -> Pair:
        """Empty buffers for a model with this tensor's type and device."""
        k, v = [
            like.new_empty(
                (rows, length, self._heads, size * width // BLOCK_VALUES),
                dtype=like.dtype if name is None else torch.uint8,
            )
            for name, width, size in zip(self._names, self._block_widths, self._sizes, strict=True)
        ]
        return k, v

    def encode(self, buffers: Pair, new: Pair) -> Pair:
        """New tokens as `write` takes them."""
        self._dtype = new[0].dtype
        k, v = [
            x if transform is None else transform.encode(x, buffer)
            for transform, x, buffer in zip(self.transforms, new, buffers, strict=True)
        ]
        return k, v

    def write(
        self, buffers: Pair, encoded: Pair, starts: Tensor, block_table: Tensor | None = None
    ) -> Tensor:
        """Quantise tokens into the buffers. Returns where they end."""
        k, v = [x.transpose(1, 2) for x in encoded]
        ends: Tensor = append(*buffers, k, v, starts, block_table=block_table, **format_options(self._names))[
            1
        ]
        return ends

    def states(self, buffers: Pair, batch: int, length: int, options: dict[str, Any] | None) -> States:
        """The buffers, standing for `length` tokens. `options` tell fattn where those are, if it may look."""
        k, v = [
            QuantisedStates(buffer, (batch, self._heads, length, size), self._dtype, name, transform, options)
            for buffer, size, name, transform in zip(
                buffers, self._sizes, self._names, self.transforms, strict=True
            )
        ]
        return k, v

    def rearrange(self, pick: Callable[[Tensor], Tensor]) -> None:
        for transform in self.transforms:
            if transform is not None:
                transform.rearrange(pick)

    def upgraded(self, buffers: Pair | None, batch: int) -> "Codec":
        """A codec that 0.1.0 pickled has no transforms. Its tokens were only divided by any fp8 scale."""
        old = vars(self)
        if "transforms" in old:
            return self
        codec = Codec(old["_options"]["kv_format"], self._given_scales, has_softcap=False)
        if buffers is not None and self.is_calibrated:
            k, v = [
                x.shape[3] * BLOCK_VALUES // each for x, each in zip(buffers, self._block_widths, strict=True)
            ]
            codec._heads, codec._sizes, codec.is_calibrated = buffers[0].shape[2], (k, v), True
            ones = buffers[0].new_ones((batch, codec._heads), dtype=torch.float32)
            for transform, name in zip(codec.transforms, SCALE_NAMES, strict=True):
                if transform is not None:
                    transform.only_divide_by((ones * old["_options"].get(name, 1))[..., None, None])
        return codec


def _require_head_size(name: str | None, size: int) -> None:
    step = HEAD_SIZE_STEP if name in (None, "fp8") else BLOCK_VALUES
    if size % step:
        remedy = USE_PLAIN_CACHE if size % HEAD_SIZE_STEP else 'Use kv_format="fp8"'
        raise UnsupportedError(
            f"this model has heads of {size}, and a QuantisedCache needs a multiple of {step} for "
            f"{name or 'plain'} storage. {remedy}"
        )
