"""Tensor maps for the emulated TMA, refused wherever cuTensorMapEncodeTiled would refuse them."""

import struct


class HostTensorMap:
    def __init__(self, device, shape, byte_strides, box):
        assert all(0 < size <= 2**32 for size in shape), shape
        assert all(0 < stride < 2**40 and stride % 16 == 0 for stride in byte_strides), byte_strides
        assert box[0] == 64 and 0 < box[1] <= 256 and box[2:] == (1, 1), box
        self._layout = struct.pack("11q32x", *shape, *byte_strides, *box)

    def at(self, pointer):
        assert pointer and pointer % 16 == 0, pointer
        return struct.pack("Q", pointer) + self._layout
