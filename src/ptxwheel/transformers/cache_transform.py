"""The linear map that suits a layer's keys or values to a format, and that attention undoes.

    stored = (x - centre) / divisors @ rotation

The centre removes a key bias. The divisors even out the keys' channels, and bring each head into the format's
range. The rotation spreads whatever still stands out over the head. Each sequence has its own centre and
divisors, fitted to its first tokens. Tokens are `[batch, heads, length, size]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ptxwheel.fattn.check.formats import BLOCK_VALUES, Format
from ptxwheel.transformers.by_pytorch import without_autocast
from ptxwheel.transformers.mask_patterns import may_read

# The largest value to store. A block's values must fit fp16, as must its scale.
_FP8_LIMIT, _BLOCK_LIMIT = 448.0, 2.0**15
# How much larger later tokens may be before the divisors have to grow, which they cannot in a compiled step.
# fp8's normal numbers span only a factor of 2^15, so there headroom costs precision.
_FP8_HEADROOM, _FIXED_FP8_HEADROOM, _BLOCK_HEADROOM, _LEAST_HEADROOM = 16, 256, 4096, 4
FEW_TOKENS = 8  # fewer say little about the rest. A start token's values are tiny.
_RESCALED_AT_ONCE = 4096  # tokens

# Keys have outliers if their root mean square is this many times an ordinary channel's.
_OUTLYING = 4.0
_STILL_OUTLYING = 2.5  # the same after centring, for keys that had outliers before it


class Transform:
    """One layer's map for its keys or for its values."""

    def __init__(self, kind: Format, given_scale: Tensor | None, *, is_keys: bool, may_centre: bool) -> None:
        self.kind, self._given_scale = kind, given_scale
        self._is_keys, self._may_centre = is_keys, may_centre
        self._block_bytes = kind.block_bytes
        self._limit = _FP8_LIMIT if kind is Format.fp8 else _BLOCK_LIMIT
        self._fitted: dict[str, Tensor] = {}  # each has a row for each sequence
        self._rotation: Tensor | None = None

    @property
    def centre(self) -> Tensor | None:
        return self._fitted.get("centre")

    def fit(self, x: Tensor, counted: Tensor, is_fixed: bool) -> None:
        """Learn from the tokens for which `counted` is true."""
        x = x.float().nan_to_num(0.0, 0.0, 0.0)
        # Rotating values gains little in the other formats.
        if self._rotation is None and (self._is_keys or self.kind is Format.q4_0):
            self._rotation = keep_address(_hadamard(x.shape[3], x.device))
        if self._is_keys:
            self._fit_channels(x, counted)
        else:
            self.only_divide_by(x.new_ones(*x.shape[:2], 1, 1))
        largest = self._mapped(x).abs().amax((2, 3), keepdim=True)
        self._fitted["divisors"].mul_(self._first_scale(largest, x.shape[2], is_fixed or not may_read(x)))

    def only_divide_by(self, divisors: Tensor) -> None:
        self._set("divisors", divisors)

    def leaves_outliers(self, x: Tensor) -> bool:
        """Whether these keys stand out from the centre, as when rotary embedding has turned their bias."""
        power = (self._centred(x) / self._fitted["ordinary"]).square().mean(3)
        return bool((power > _STILL_OUTLYING**2).any())

    def encode(self, x: Tensor, buffer: Tensor) -> Tensor:
        """What to quantise into the buffer. If that is out of range, what the buffer holds is scaled down."""
        mapped = self._mapped(x)
        if not may_read(mapped):
            torch._assert_async(
                ~(mapped.abs() > self._limit).any(),
                # Inductor pastes this into its source, so it must have no quotation marks.
                "a key or value has outgrown the scale of this QuantisedCache, which a compiled step cannot "
                "change: use q8_0, give fp8 a larger k_scale or v_scale, or do not compile",
            )
        elif mapped.numel() and not torch.linalg.vector_norm(mapped, torch.inf).item() <= self._limit:
            mapped = mapped.where(mapped.isfinite(), torch.nan)  # fp8 would saturate an infinity
            largest = mapped.nan_to_num(0.0).abs().amax((2, 3), keepdim=True)
            growth = _power_of_two(largest * (_LEAST_HEADROOM / self._limit)).clamp(min=1)
            self._shrink(buffer, growth)
            self._fitted["divisors"].mul_(growth)
            mapped = mapped / growth
        return mapped.to(x.dtype)

    def decode(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        """A buffer's tokens as the model gave them, but for rounding, and in the buffer's layout."""
        stored = self._dequantised(self._by_sequence(buffer)).transpose(1, 2)
        x = self.restored(stored) if self.centre is None else self.restored(stored) + self.centre
        return x.transpose(1, 2).reshape(*buffer.shape[:3], -1).to(dtype).contiguous()

    def restored(self, x: Tensor) -> Tensor:
        """Stored values, or attention's sums of them, in the model's terms. Heads may be grouped."""
        return self._times_divisors(self._rotated(x))  # the rotation is its own inverse

    def queries(self, q: Tensor) -> Tensor:
        """These give the stored keys the same scores, less each query's score for the centre."""
        return self._rotated(self._times_divisors(q)).to(q.dtype)

    def rearrange(self, pick: Callable[[Tensor], Tensor]) -> None:
        for name, tensor in list(self._fitted.items()):
            self._set(name, pick(tensor))

    def _fit_channels(self, x: Tensor, counted: Tensor) -> None:
        mean, variance, ordinary, unit = _statistics(x, counted)
        count, centre = counted.sum(2, keepdim=True), torch.zeros_like(mean)
        if self._may_centre:
            # A mean counts only as far as chance cannot explain it. Of one token, that leaves the outliers.
            chance = FEW_TOKENS * variance.maximum(ordinary) / count
            centre = mean * (1 - chance / mean.square()).clamp(min=0)
            self._set("centre", centre * unit)
        self._set("ordinary", ordinary.sqrt() * unit)
        excess = ((mean - centre).square() + variance) / ordinary
        # Dividing a key's channel multiplies the query's, so the two share the difference.
        self._set("divisors", ((excess * count + FEW_TOKENS) / (count + FEW_TOKENS)) ** 0.25)

    def _first_scale(self, largest: Tensor, tokens: int, cannot_grow: bool) -> Tensor:
        """For each sequence and head. Powers of two round nothing, and keep a given scale's grid."""
        if self._given_scale is not None:
            given = self._given_scale.to(largest.device).view(-1, 1, 1)
            if given.shape[0] != largest.shape[1]:  # a checkpoint's, for other groups than heads
                given = given.amax()
            scale = given * _power_of_two(largest / (given * self._limit)).clamp(min=1)
            return scale * _LEAST_HEADROOM if cannot_grow else scale
        if self.kind is not Format.fp8:
            headroom = _BLOCK_HEADROOM
        else:
            headroom = _FIXED_FP8_HEADROOM if cannot_grow else _FP8_HEADROOM
        if cannot_grow and tokens < FEW_TOKENS:
            largest = largest.clamp(min=1 / 4)
        return _power_of_two(largest.where(largest > 0, 1) * (headroom / self._limit))

    def _set(self, name: str, tensor: Tensor) -> None:
        if name in self._fitted and self._fitted[name].shape == tensor.shape:
            self._fitted[name].copy_(tensor)  # a CUDA graph may hold its address
        else:
            self._fitted[name] = keep_address(tensor)

    def _centred(self, x: Tensor) -> Tensor:
        return x.float() if self.centre is None else x - self.centre

    def _mapped(self, x: Tensor) -> Tensor:
        return self._rotated(self._centred(x) / self._fitted["divisors"])

    def _times_divisors(self, x: Tensor) -> Tensor:
        divisors = self._fitted["divisors"]
        return (torch.unflatten(x, 1, (divisors.shape[1], -1)) * divisors[:, :, None]).flatten(1, 2)

    def _rotated(self, x: Tensor) -> Tensor:
        if self._rotation is None:
            return x
        with without_autocast(x):
            return x.float() @ self._rotation

    def _by_sequence(self, buffer: Tensor) -> Tensor:
        """`[batch, length, heads, bytes]`, even if the buffer is in pages."""
        return torch.unflatten(buffer, 0, (self._fitted["divisors"].shape[0], -1)).flatten(1, 2)

    def _shrink(self, buffer: Tensor, growth: Tensor) -> None:
        for part in self._by_sequence(buffer).split(_RESCALED_AT_ONCE, dim=1):
            if self.kind is Format.fp8:
                numbers = part.view(torch.float8_e4m3fn)
            else:
                numbers = part.view(torch.float16)[..., :: self._block_bytes // 2]  # the blocks' scales
            numbers.copy_(numbers.float() / growth.transpose(1, 2))

    def _dequantised(self, stored: Tensor) -> Tensor:
        if self.kind is Format.fp8:
            return stored.view(torch.float8_e4m3fn).float()
        blocks = torch.unflatten(stored, -1, (-1, self._block_bytes))
        scales, levels = blocks[..., :2].contiguous().view(torch.float16), blocks[..., 2:]
        if levels.shape[-1] == BLOCK_VALUES:
            return (levels.view(torch.int8) * scales.float()).flatten(-2)
        return ((torch.cat([levels & 15, levels >> 4], dim=-1).float() - 8) * scales).flatten(-2)


class _Statistics(NamedTuple):
    """Of each channel, in a unit that keeps the squares within fp32."""

    mean: Tensor
    variance: Tensor
    ordinary: Tensor  # the upper quartile of the head's variances, or of a single token's squares
    unit: Tensor


def _statistics(x: Tensor, counted: Tensor) -> _Statistics:
    x, count = x.float().nan_to_num(0.0, 0.0, 0.0) * counted, counted.sum(2, keepdim=True)
    # A start token's key is tiny in most channels. Those of other tokens are about 1.
    least = (count == 1).float()
    unit = x.abs().amax((2, 3), keepdim=True).maximum(least).clamp(min=2**-100)
    x = x / unit
    mean = x.sum(2, keepdim=True) / count
    variance = ((x - mean).square() * counted).sum(2, keepdim=True) / count
    spread = torch.where(count == 1, mean.square(), variance * count / (count - 1))
    ordinary = spread.sort(3).values[..., x.shape[3] * 3 // 4, None]
    return _Statistics(mean, variance, ordinary.maximum((least / unit).square()).clamp(min=2**-24), unit)


def has_outliers(k: Tensor, counted: Tensor) -> bool:
    """Whether a few channels are so large that the others would be lost beside them."""
    mean, variance, ordinary, _ = _statistics(k, counted)
    return bool(((mean.square() + variance).mean(3, keepdim=True) > _OUTLYING**2 * ordinary).any())


def distinct_tokens(v: Tensor) -> Tensor:
    """`[batch, 1, length, 1]`. Padding repeats its values, and only the first token of such a run is true."""
    differs = (v[:, :, 1:] != v[:, :, :-1]).any(3, keepdim=True).any(1, keepdim=True)
    return torch.nn.functional.pad(differs, (0, 0, 1, 0), value=True)


def keep_address(tensor: Tensor) -> Tensor:
    """Tell the compiler that the tensor stays where it is, so that CUDA graphs need not copy it."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)
    return tensor


def _power_of_two(least: Tensor) -> Tensor:
    return least.log2().ceil().exp2()


def _hadamard(size: int, device: torch.device) -> Tensor:
    """Orthogonal and symmetric. If the size is no power of two, it mixes channels in groups that are."""
    step = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device=device) * 0.5**0.5
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while size % (2 * matrix.shape[0]) == 0:
        matrix = torch.kron(step, matrix)
    return torch.kron(matrix, torch.eye(size // matrix.shape[0], dtype=torch.float32, device=device))
