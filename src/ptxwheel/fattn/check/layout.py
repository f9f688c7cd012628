"""An array without its address, and the checks that all array arguments share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from ptxwheel.arrays import ITEM_SIZES, ArrayView, contiguous_strides
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.check.overlap import overlaps_itself
from ptxwheel.fattn.integers import VECTOR_BYTES

TENSOR_TYPES = ("float16", "bfloat16")
FLOAT_TYPES = (*TENSOR_TYPES, "float32")

# Positions and their differences stay within an int32.
MAX_LENGTH = 2**30 - 1024
MAX_COUNT = 2**31 - 1

_Item = TypeVar("_Item")

Strides = tuple[int, ...]
"""In bytes, and in the kernels' order: batch, row, head, column."""


class ArrayLayout(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, and 0 for a dimension of one element
    dtype: str
    misalignment: int = 0

    @classmethod
    def of(cls, view: ArrayView, name: str) -> "ArrayLayout":
        item = ITEM_SIZES.get(view.dtype, 1)
        strides = [item * stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
        return cls(name, tuple(view.shape), tuple(strides), view.dtype, view.pointer % VECTOR_BYTES)

    @classmethod
    def contiguous(cls, name: str, shape: tuple[int, ...], dtype: str) -> "ArrayLayout":
        return cls.of(contiguous_view(shape, dtype), name)

    def padded_to(self, rank: int) -> "ArrayLayout":
        """The same array with leading dimensions of one element."""
        missing = rank - len(self.shape)
        if not missing:
            return self
        return self._replace(shape=(1,) * missing + self.shape, strides=(0,) * missing + self.strides)

    def with_heads_third(self, heads_first: bool) -> "ArrayLayout":
        """As [batch, length, heads, head size], from that, [total, heads, head size] or heads first."""
        if not heads_first:
            return self.padded_to(4)
        return self._replace(shape=swap_middle(self.shape), strides=swap_middle(self.strides))

    @property
    def item_size(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def has_vector_rows(self) -> bool:
        """Whether every row can be moved 16 bytes at a time."""
        offsets = (self.misalignment, *self.strides[:-1])
        return self.strides[-1] == self.item_size and not any(n % VECTOR_BYTES for n in offsets)

    def require_type(self, *dtypes: str, like: str = "") -> "ArrayLayout":
        if self.dtype not in dtypes:
            wanted = " or ".join(dtypes) + (f", like {like}" if like else "")
            raise ArgumentTypeError(f"{self.name} is {self.dtype} and must be {wanted}: cast it.")
        if self.misalignment % self.item_size:
            raise ArgumentError(f"{self.name} starts in the middle of an element: copy it.")
        return self

    def require_shape(self, meaning: str, sizes: Sequence[int | None]) -> "ArrayLayout":
        """`meaning` names the dimensions, separated by commas. A size of None allows any."""
        if len(self.shape) != len(sizes) or any(
            size not in (None, actual) for size, actual in zip(sizes, self.shape, strict=True)
        ):
            names = meaning.split(", ")
            wanted = (n if size is None else f"{n} = {size}" for n, size in zip(names, sizes, strict=True))
            raise ArgumentError(
                f"{self.name} has shape {list(self.shape)} and must be [{', '.join(wanted)}]."
            )
        return self

    def require_writable(self) -> "ArrayLayout":
        if overlaps_itself(self.shape, self.strides):
            raise ArgumentError(
                f"{self.name} is written in place, but is an expanded view, in which several elements "
                "share an address: give it memory of its own."
            )
        return self


class Paging(NamedTuple):
    """A paged cache and its block table."""

    table_batch_stride: int
    table_page_stride: int
    page_size: int
    pages: int
    sequences: int  # the table's rows
    capacity: int  # the most keys that one sequence can have


def layouts_of(views: Mapping[str, ArrayView]) -> dict[str, ArrayLayout]:
    return {name: ArrayLayout.of(view, name) for name, view in views.items()}


def swap_middle(four: Sequence[_Item]) -> tuple[_Item, ...]:
    return four[0], four[2], four[1], four[3]


def contiguous_view(shape: tuple[int, ...], dtype: str, pointer: int = 0) -> ArrayView:
    return ArrayView(pointer, shape, contiguous_strides(shape), dtype, 0, None)


def index_stride(vector: ArrayLayout | None, size: int | None, meaning: str = "batch") -> int:
    """Check an optional int32 vector and return its stride."""
    return vector.require_type("int32").require_shape(meaning, [size]).strides[0] if vector else 0


def check_paging(table: ArrayLayout | None, cache: ArrayLayout, table_rows: int | None) -> Paging | None:
    if table is None:
        return None
    table.require_type("int32").require_shape("batch, pages per sequence", [table_rows, None])
    (pages, page_size), (sequences, width) = cache.shape[:2], table.shape
    require_at_most(width * page_size, MAX_LENGTH, "block_table's width times the page size")
    return Paging(table.strides[0], table.strides[1], page_size, pages, sequences, width * page_size)


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ArgumentError(f"{what} is {count:,}, and the limit is {limit:,}: divide the call.")
