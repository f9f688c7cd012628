"""Where one layer of a quantised cache keeps its tokens: in buffers that grow, or in fixed ones."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.fattn.integers import ceil_div, round_up
from ptxwheel.transformers.cache_codec import Codec, Pair, States
from ptxwheel.transformers.cache_states import QuantisedStates
from ptxwheel.transformers.cache_transform import keep_address
from ptxwheel.transformers.mask_patterns import may_read

SPARE_TOKENS = 64  # what a sliding layer keeps from before its window, so that drafts can be taken back
_LEAST_GROWTH = 64
_PAGE_SIZE = 64


class QuantisedLayer(CacheLayerMixin):  # type: ignore[misc]
    """What both kinds of layer share. transformers 4 and 5 ask for some things by different names."""

    is_croppable = True

    def __init__(self, codec: Codec, window: int | None) -> None:
        # The base class would only set `keys` and `values`.
        self.codec, self.sliding_window, self.is_sliding = codec, window, window is not None
        self.buffers: Pair | None = None
        self.batch_size = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.codec = self.codec.upgraded(self.buffers, self.batch_size)

    @property
    def is_initialized(self) -> bool:
        return self.codec.is_calibrated  # false again after a reset, which may keep the buffers

    @property
    def keys(self) -> QuantisedStates | None:
        return self._described(0)

    @property
    def values(self) -> QuantisedStates | None:
        return self._described(1)

    def lazy_initialization(self, *_: Tensor) -> None:
        """The first update does this, since the values' head size and the scales come from its tokens."""

    def get_max_cache_shape(self) -> int:
        length: int = self.get_max_length()
        return length

    def get_mask_sizes(self, queries: Any) -> tuple[int, int]:
        """How many keys the next update will return, and the first one's position."""
        is_positions = isinstance(queries, Tensor) and queries.dim() == 1
        return self._mask_sizes(queries.shape[0] if is_positions else queries)

    def length_after_crop(self, count: int) -> int:
        """A negative count is how many tokens to remove. A positive one, in transformers 4, those to keep."""
        length = int(self.get_seq_length())
        length = min(count, length) if count > 0 else max(length + count, 0)
        if length and self._first_visible(length) < self._first_kept():
            raise UnsupportedError(
                f"a QuantisedCache cannot go back to {length} tokens, since a sliding-window layer has "
                f"dropped keys that it would need. Crop at most {SPARE_TOKENS} tokens, or start a new cache"
            )
        return length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        self._rearrange(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rearrange(lambda x: x.repeat_interleave(repeats, dim=0))

    def _described(self, side: int) -> QuantisedStates | None:
        """It has the shape of the tensor that transformers' own layer would hold."""
        if self.buffers is None:
            return None
        return self.codec.states(self.buffers, self.batch_size, self._plain_length(), None)[side]

    def _first_visible(self, position: int) -> int:
        return 0 if self.sliding_window is None else max(position - self.sliding_window + 1, 0)

    def _require_batch(self, k: Tensor) -> None:
        if k.shape[0] != self.batch_size:
            raise ArgumentError(
                f"this QuantisedCache holds {self.batch_size} sequences, and is given {k.shape[0]}: start a "
                "new cache, or call batch_repeat_interleave() to give each beam or sample its own copy"
            )

    @abstractmethod
    def _mask_sizes(self, queries: int) -> tuple[int, int]: ...

    @abstractmethod
    def _plain_length(self) -> int: ...

    @abstractmethod
    def _first_kept(self) -> int:
        """The position of the oldest token that is still stored."""

    @abstractmethod
    def _rearrange(self, pick: Callable[[Tensor], Tensor]) -> None:
        """Replace the sequences by those that `pick` takes from a tensor's first axis."""


class GrowingLayer(QuantisedLayer):
    """Its buffers hold the tokens from `first` to `length`, and have room for more.

    Full buffers are replaced by ones an eighth larger than needed, so a token is copied about eight times.
    """

    def __init__(self, codec: Codec, window: int | None) -> None:
        super().__init__(codec, window)
        self.spare = SPARE_TOKENS
        self.reset()

    def reset(self) -> None:
        self.buffers, self.first, self.length, self.codec.is_calibrated = None, 0, 0, False
        self._ends: Tensor | None = None  # `length - first` on the device, where the last write gave it

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None, **_: object) -> None:
        """Assisted decoding says how many tokens it drafts."""
        self.spare = max(self.spare, recurrent_states_to_keep or 0)

    def update(self, k: Tensor, v: Tensor, *_: object, **__: object) -> States:
        new, count, start = (k, v), k.shape[2], self._first_visible(self.length)
        if self.buffers is None:
            self.batch_size = k.shape[0]
            self.codec.calibrate(new, is_fixed=False)
        self._require_batch(k)
        if self.codec.needs_plain_keys(new, is_fixed=False):
            self.buffers = self.codec.keep_keys_plain(self.buffers, k.dtype)
        buffers = self.buffers
        if buffers is None or self.length + count - self.first > buffers[0].shape[1]:
            buffers = self._move(k, count)
        if self._ends is None:
            self._ends = k.new_full(k.shape[:1], self.length - self.first, dtype=torch.int32)
        self._ends = self.codec.write(buffers, self.codec.encode(buffers, new), self._ends)
        self.length += count
        visible = slice(start - self.first, self.length - self.first)
        read = buffers[0][:, visible], buffers[1][:, visible]
        states = self.codec.states(read, self.batch_size, self.length - start, {})
        if self.is_sliding and count > _LEAST_GROWTH and self._first_needed() > self.first:
            self._move(k, 0)  # a long prompt's buffers are freed as soon as attention has read them
        return states

    def crop(self, count: int) -> None:
        self.length, self._ends = self.length_after_crop(count), None
        if not self.length:
            self.reset()

    def _first_needed(self) -> int:
        return max(self._first_visible(self.length) - self.spare, self.first)

    def _move(self, like: Tensor, count: int) -> Pair:
        """Copy the tokens that are still needed to buffers with room for at least `count` more."""
        first = self._first_needed()
        kept = self.length - first
        needed = kept + count
        moved = self.codec.allocate(like, self.batch_size, needed + max(needed // 8, _LEAST_GROWTH))
        if self.buffers is not None:
            for old, new in zip(self.buffers, moved, strict=True):
                new[:, :kept] = old[:, first - self.first : self.length - self.first]
        self.buffers, self.first, self._ends = moved, first, None
        return moved

    def _mask_sizes(self, queries: int) -> tuple[int, int]:
        start = self._first_visible(self.length)
        return self.length + queries - start, start

    def _plain_length(self) -> int:
        return self.length - self._first_visible(self.length)

    def _first_kept(self) -> int:
        return self.first

    def _rearrange(self, pick: Callable[[Tensor], Tensor]) -> None:
        if self.buffers is not None:
            self.buffers = pick(self.buffers[0]), pick(self.buffers[1])
            self.batch_size, self._ends = self.buffers[0].shape[0], None
            self.codec.rearrange(pick)


class FixedLayer(QuantisedLayer):
    """Its tensors never move and only the device knows its length, so one compiled graph serves every step.

    A sliding layer is a ring: a block table maps all positions onto the few pages that it has.
    """

    is_compileable = True

    def __init__(self, codec: Codec, window: int | None, max_cache_len: int) -> None:
        super().__init__(codec, window)
        self.max_cache_len = self.capacity = max_cache_len
        if window is not None:
            self.capacity = min(round_up(window - 1 + SPARE_TOKENS, _PAGE_SIZE), max_cache_len)
        self._table: Tensor | None = None
        self._longest = 0  # before any crop, which does not bring back what the ring has overwritten

    def reset(self) -> None:
        if self.buffers is not None:
            self._lengths.zero_()
        self._longest, self.codec.is_calibrated = 0, False

    def get_seq_length(self) -> Any:
        return 0 if self.buffers is None else self._lengths[0].long()

    def get_max_length(self) -> int:
        return self.max_cache_len

    def require_room(self, count: int) -> None:
        """`append` would drop the tokens that do not fit."""
        fits = self.get_seq_length() + count <= self.max_cache_len
        problem = f"this QuantisedCache is full: raise max_cache_len from {self.max_cache_len}, or omit it"
        if isinstance(fits, Tensor) and not may_read(fits):
            torch._assert_async(fits, problem)
        elif not fits:
            raise ArgumentError(problem)

    def update(self, k: Tensor, v: Tensor, *_: object, **__: object) -> States:
        count, buffers = k.shape[2], self.buffers
        if buffers is not None and k.shape[0] != self.batch_size and not self.get_seq_length():
            buffers = None
        if buffers is None or not self.codec.is_calibrated:
            self.codec.calibrate((k, v), is_fixed=True)
        else:
            self._require_batch(k)
        if self.codec.needs_plain_keys((k, v), is_fixed=True):
            buffers = self.codec.keep_keys_plain(buffers, k.dtype)
            if buffers is not None:
                self._adopt(buffers, self._lengths)
        if buffers is None:
            buffers = self._adopt(self._allocate(k), k.new_zeros(k.shape[:1], dtype=torch.int32))
        k, v = new = self.codec.encode(buffers, (k, v))
        table, lengths = self._table, self._lengths
        if table is None or count <= SPARE_TOKENS:
            ends = self.codec.write(buffers, new, lengths, table)
        else:
            # So many tokens would overwrite keys that they need. Attention reads an unrolled copy instead.
            ring, last = buffers, min(count, self.capacity)
            buffers = self._unrolled(ring[0]), self._unrolled(ring[1])
            ends = self.codec.write(buffers, new, lengths)
            self.codec.write(ring, (k[:, :, -last:], v[:, :, -last:]), ends - last, table)
            table = None
        lengths.copy_(ends)
        options: dict[str, Any] = {"kv_lengths": ends}
        if table is not None:
            options.update(block_table=table, max_seqlen_k=self.max_cache_len)
        if self.sliding_window is not None:
            # Whatever the mask says, earlier positions are gone, and their pages may hold later ones.
            options["kv_starts"] = (ends - (count + self.sliding_window - 1)).clamp(min=0)
        return self.codec.states(buffers, self.batch_size, self.max_cache_len, options)

    def crop(self, count: int) -> None:
        if self.buffers is not None:
            length = self.length_after_crop(count)
            self._longest = max(self._longest, int(self.get_seq_length()))
            self._lengths.fill_(length)
            if not length:
                self.reset()

    def _allocate(self, like: Tensor) -> Pair:
        batch = like.shape[0]
        if self.capacity == self.max_cache_len:
            return self.codec.allocate(like, batch, self.capacity)
        return self.codec.allocate(like, batch * self.capacity // _PAGE_SIZE, _PAGE_SIZE)

    def _adopt(self, buffers: Pair, lengths: Tensor) -> Pair:
        self.buffers = keep_address(buffers[0]), keep_address(buffers[1])
        self._lengths, self.batch_size = keep_address(lengths), lengths.shape[0]
        if self.capacity < self.max_cache_len:
            pages = torch.arange(buffers[0].shape[0], dtype=torch.int32, device=lengths.device)
            pages = pages.view(self.batch_size, -1)
            columns = torch.arange(ceil_div(self.max_cache_len, _PAGE_SIZE), device=lengths.device)
            self._table = keep_address(pages[:, columns % pages.shape[1]])
        return self.buffers

    def _unrolled(self, ring: Tensor) -> Tensor:
        return ring[self._table].flatten(1, 2)[:, : self.max_cache_len]

    def _mask_sizes(self, queries: int) -> tuple[int, int]:
        if not torch.compiler.is_compiling():
            self.require_room(queries)  # generate() comes here outside its graph, where an error can be clear
        return self.max_cache_len, 0

    def _plain_length(self) -> int:
        return min(self.sliding_window or self.max_cache_len, self.max_cache_len)

    def _first_kept(self) -> int:
        return max(self._longest, int(self.get_seq_length())) - self.capacity

    def _rearrange(self, pick: Callable[[Tensor], Tensor]) -> None:
        if self.buffers is None:
            return
        k, v = [pick(x.unflatten(0, (self.batch_size, -1))).flatten(0, 1) for x in self.buffers]
        self.codec.rearrange(pick)
        if k.shape == self.buffers[0].shape:
            self.buffers[0].copy_(k)
            self.buffers[1].copy_(v)
        else:
            self._adopt((k, v), pick(self._lengths))
