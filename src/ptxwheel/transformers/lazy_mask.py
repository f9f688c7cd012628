"""An attention mask that holds no array of queries x keys until a model does something that needs one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptxwheel.fattn import PreparedMask
from ptxwheel.transformers.by_pytorch import visible_keys


class Packing(NamedTuple):
    """Sequences that lie one after another in the rows of a batch."""

    numbers: Tensor  # [batch, length]: each token's sequence, counted within its row
    starts: Tensor  # in the flattened batch, followed by its length
    longest: int

    def to(self, device: Any) -> "Packing":
        return Packing(self.numbers.to(device), self.starts.to(device), self.longest)


class Pattern(NamedTuple):
    """Which keys are visible, in fattn's terms. The last query is aligned with the last filled key."""

    queries: int
    keys: int
    causal: bool
    window: tuple[int, int] | None
    kv_lengths: Tensor | None  # how much of a static cache is filled
    padding: Tensor | None  # [batch, 1, 1, keys], true where there is a token
    prepared_padding: PreparedMask | None
    packing: Packing | None = None  # only in a causal pattern with no padding or cache

    def hides_nothing(self) -> bool:
        return not self.causal and self.window is None and self.padding is None

    def fits(self, queries: int, keys: int) -> bool:
        """Whether it says the same as the real mask would, when that is broadcast to these lengths."""
        rows_are_alike = not self.causal and self.window is None
        return keys == self.keys and (queries == self.queries or (self.queries == 1 and rows_are_alike))

    def to(self, device: Any) -> "Pattern":
        """A model that is spread over several GPUs makes its mask on the first."""
        if self.packing is not None:
            return self._replace(packing=self.packing.to(device))
        lengths = None if self.kv_lengths is None else self.kv_lengths.to(device)
        if self.padding is None or self.padding.device == device:
            return self._replace(kv_lengths=lengths)
        return self._replace(kv_lengths=lengths, padding=self.padding.to(device), prepared_padding=None)


# What can be asked of a tensor without reading its values. `torch.compile` asks most of this of its inputs.
_PROPERTIES = """
    shape ndim dtype device layout requires_grad is_leaf grad grad_fn retains_grad output_nr _base _version
    is_cuda is_cpu is_meta is_mkldnn is_nested is_quantized is_sparse is_sparse_csr _backward_hooks
"""
_METHODS = """
    size dim numel __len__ element_size get_device is_floating_point is_complex is_conj is_neg is_inference
    stride storage_offset untyped_storage is_contiguous _is_view
"""
_DESCRIPTIONS = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split() if hasattr(Tensor, name)),
    *(getattr(Tensor, name) for name in _METHODS.split() if hasattr(Tensor, name)),
    torch.is_floating_point,
)


class LazyMask(Tensor):  # type: ignore[misc]
    """To a model, this is the additive mask that eager attention would get.

    Its own memory is a single NaN. Asking for its shape or type, or taking its last rows, leaves it so. Any
    other operation runs on the real mask, which is then made. From then on attention reads the real mask
    too, since the model may have changed it.
    """

    placeholder: Tensor  # the same memory, as a plain tensor
    pattern: Pattern
    whole: "LazyMask | None"  # the mask whose last rows this is
    written_out: Tensor | None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            return func(args[0].placeholder, *args[1:], **(kwargs or {}))
        if args and isinstance(args[0], LazyMask) and intact_pattern(args[0]) is not None:
            result = _without_writing_out(func, args[0], args[1:], kwargs or {})
            if result is not None:
                return result
        options = {name: _with_real_masks(value) for name, value in (kwargs or {}).items()}
        return func(*_with_real_masks(args), **options)

    def __deepcopy__(self, memo: object) -> Tensor:
        return real_mask(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real_mask(self).__reduce_ex__(protocol)


def lazy_mask(
    pattern: Pattern, batch: int, dtype: torch.dtype, device: Any, whole: LazyMask | None = None
) -> Tensor:
    nan = torch.full((), torch.nan, dtype=dtype, device=device)
    placeholder = nan.expand(batch, 1, pattern.queries, pattern.keys)
    if type(placeholder) is not Tensor or torch.jit.is_tracing():  # these tracers cannot follow a subclass
        return _write_out(pattern, placeholder)
    mask: LazyMask = placeholder.as_subclass(LazyMask)
    mask.placeholder, mask.pattern, mask.whole, mask.written_out = placeholder, pattern, whole, None
    return mask


def intact_pattern(mask: LazyMask) -> Pattern | None:
    """The mask's pattern, or None if the real mask has been made and may differ from it."""
    whole = mask if mask.whole is None else mask.whole
    return mask.pattern if whole.written_out is None else None


def real_mask(mask: LazyMask) -> Tensor:
    if mask.written_out is None:
        if mask.whole is None:
            mask.written_out = _write_out(mask.pattern, mask.placeholder)
        else:
            mask.written_out = real_mask(mask.whole)[:, :, -mask.pattern.queries :]
    return mask.written_out


def _write_out(pattern: Pattern, like: Tensor) -> Tensor:
    queries, keys, causal, window, lengths, padding, _, packing = pattern
    visible = visible_keys(queries, keys, causal, window, lengths, like.device)
    if padding is not None:
        visible = visible & padding
    if packing is not None:
        visible = visible & (packing.numbers[:, None, -queries:, None] == packing.numbers[:, None, None, :])
    return like.new_zeros(like.shape).masked_fill(~visible, torch.finfo(like.dtype).min)


def _with_real_masks(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return real_mask(value)
    if isinstance(value, (list, tuple)) and any(isinstance(each, (Tensor, list, tuple)) for each in value):
        items = [_with_real_masks(each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _without_writing_out(func: Any, mask: LazyMask, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an operation that needs no real mask, or None."""
    pattern, like = mask.pattern, mask.placeholder
    if func is Tensor.contiguous:
        return mask
    if func is Tensor.to and not kwargs.get("copy") and not any(isinstance(each, Tensor) for each in args):
        target = like.new_empty(0).to(*args, **kwargs)
        if target.dtype != like.dtype:
            return None
        if target.device == like.device:
            return mask
        return lazy_mask(pattern.to(target.device), like.shape[0], like.dtype, target.device)
    if func is Tensor.__getitem__ and (rows := _last_rows(args[0], like.shape)):
        if rows == pattern.queries:
            return mask
        whole = mask if mask.whole is None else mask.whole
        return lazy_mask(pattern._replace(queries=rows), like.shape[0], like.dtype, like.device, whole)
    return None


def _last_rows(index: Any, shape: Any) -> int | None:
    """How many rows an index keeps, if they are the last ones and it keeps all of the other axes."""
    if not isinstance(index, tuple) or len(index) != 4:
        return None
    for axis, part in enumerate(index):
        if not isinstance(part, slice) or part.step is not None or (axis != 2 and part.start is not None):
            return None
        if isinstance(part.start, Tensor) or isinstance(part.stop, Tensor):
            return None
        if part.stop is not None and part.stop < shape[axis]:
            return None
    first = index[2].start or 0
    rows: int = min(-first, shape[2]) if first < 0 else max(shape[2] - first, 0)
    return rows
