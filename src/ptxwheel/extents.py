"""Which bytes a strided array covers."""

from collections.abc import Sequence


def extent(
    pointer: int, shape: Sequence[int], byte_strides: Sequence[int], item_size: int
) -> tuple[int, int]:
    """The addresses of its first byte and of just past its last."""
    if 0 in shape:
        return pointer, pointer
    begin, end = pointer, pointer + item_size
    for size, stride in zip(shape, byte_strides, strict=True):
        if stride < 0:
            begin += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return begin, end


def runs(
    start: int, shape: Sequence[int], byte_strides: Sequence[int], item_size: int
) -> tuple[list[int], int]:
    """Where each contiguous piece starts, in the order of the elements, and the length of a piece."""
    axes, length = [axis for axis in zip(shape, byte_strides, strict=True) if axis[0] != 1], item_size
    while axes and axes[-1][1] == length:
        length *= axes.pop()[0]
    starts = [start]
    for size, stride in axes:
        starts = [each + index * stride for each in starts for index in range(size)]
    return starts, length
