"""The array that a call returns when ptxwheel cannot make one of the caller's own kind."""

from typing import Any

from ptxwheel import driver
from ptxwheel.devices.cuda import dlpack
from ptxwheel.devices.views import ITEM_SIZES, ArrayView

TYPE_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}


class DeviceArray:
    """A contiguous GPU array, whose values are ready for later work on `stream`.

    Any library takes it without a copy, by its `from_dlpack` or through `__cuda_array_interface__`.
    """

    def __init__(self, view: ArrayView, stream: int, stream_owner: object = None) -> None:
        self.view = view
        self.shape, self.dtype, self.device = view.shape, view.dtype, view.device
        self.stream = stream
        self.stream_owner = stream_owner

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        kinds = {name: kind for kind, name in TYPE_KINDS.items()}
        kind = kinds.get(self.dtype.rstrip("0123456789"), "V")  # the protocol has no name for bfloat16
        return {
            "version": 3,
            "data": (self.view.pointer if all(self.shape) else 0, False),
            "shape": self.shape,
            "strides": None,
            "typestr": f"<{kind}{ITEM_SIZES[self.dtype]}",
            "stream": self.stream or 1,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only shared where it is: import it first, then copy it")
        if stream != -1:
            driver.order(self.device, first=self.stream, then=stream or 0)
        return dlpack.export(self.view, max_version)
