"""An array as the planner sees it, with no address, and the checks that its arguments share."""

from collections.abc import Sequence
from typing import NamedTuple

from ptxwheel.arrays import ITEM_SIZES, ArrayView, contiguous_strides
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.parameters import Divisor, Paging

TENSOR_TYPES = ("float16", "bfloat16")
FLOAT_TYPES = (*TENSOR_TYPES, "float32")
VECTOR_BYTES = 16

# Positions and their differences stay within an int32.
MAX_LENGTH = 2**30 - 1024
MAX_COUNT = 2**31 - 1


class Layout(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, and 0 for a dimension of one element
    dtype: str
    misalignment: int = 0

    @classmethod
    def of(cls, view: ArrayView, name: str) -> "Layout":
        item = ITEM_SIZES.get(view.dtype, 1)
        strides = (item * stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True))
        return cls(name, tuple(view.shape), tuple(strides), view.dtype, view.pointer % VECTOR_BYTES)

    @classmethod
    def contiguous(cls, name: str, shape: tuple[int, ...], dtype: str) -> "Layout":
        return cls.of(ArrayView(0, shape, contiguous_strides(shape), dtype, 0, None), name)

    def padded_to(self, rank: int) -> "Layout":
        """With leading dimensions of one element."""
        missing = rank - len(self.shape)
        return self._replace(shape=(1,) * missing + self.shape, strides=(0,) * missing + self.strides)

    @property
    def has_vector_rows(self) -> bool:
        """Whether every row can be moved 16 bytes at a time."""
        offsets = (self.misalignment, *self.strides[:-1])
        return self.strides[-1] == ITEM_SIZES[self.dtype] and not any(n % VECTOR_BYTES for n in offsets)

    @property
    def repeats(self) -> bool:
        """Whether it is an expanded view, with several elements at one address."""
        return 0 not in self.shape and any(
            size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True)
        )

    def require_type(self, *dtypes: str, like: str = "") -> "Layout":
        if self.dtype not in dtypes:
            wanted = " or ".join(dtypes) + (f", like {like}" if like else "")
            raise ArgumentTypeError(f"{self.name} is {self.dtype} and must be {wanted}: cast it.")
        if self.misalignment % ITEM_SIZES[self.dtype]:
            raise ArgumentError(f"{self.name} starts in the middle of an element: copy it.")
        return self

    def require_shape(self, meaning: str, sizes: Sequence[int | None]) -> "Layout":
        """`meaning` names the dimensions, separated by commas. A size of None is any."""
        if len(self.shape) != len(sizes) or any(
            size not in (None, actual) for size, actual in zip(sizes, self.shape, strict=True)
        ):
            names = meaning.split(", ")
            wanted = (n if size is None else f"{n} = {size}" for n, size in zip(names, sizes, strict=True))
            raise ArgumentError(
                f"{self.name} has shape {list(self.shape)} and must be [{', '.join(wanted)}]."
            )
        return self

    def require_writable(self) -> "Layout":
        if self.repeats:
            raise ArgumentError(f"{self.name} is written in place, but is an expanded view: give it memory.")
        return self


def index_stride(vector: Layout | None, size: int | None, meaning: str = "batch") -> int:
    """Check an optional int32 vector and return its stride."""
    return vector.require_type("int32").require_shape(meaning, [size]).strides[0] if vector else 0


def check_paging(table: Layout | None, cache: Layout, table_rows: int | None) -> tuple[Paging, int, int]:
    """For a cache, paged or not: its paging, how many sequences it holds, and how many keys each can."""
    pages, page_size = cache.shape[:2]
    if table is None:
        return Paging(), pages, page_size
    table.require_type("int32").require_shape("batch, pages per sequence", [table_rows, None])
    paging = Paging(*table.strides, Divisor.of(max(page_size, 1)), pages)
    return paging, table.shape[0], table.shape[1] * page_size


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ArgumentError(f"{what} is {count:,}, and the limit is {limit:,}: divide the call.")
