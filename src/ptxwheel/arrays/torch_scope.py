"""A call on torch's current stream, where torch's allocator looks after order, lifetimes and graphs."""

from collections.abc import Sequence
from typing import Any, Self

from ptxwheel.arrays.general_scope import CLOSED, GeneralScope
from ptxwheel.arrays.recognition import by_type
from ptxwheel.arrays.torch_tensors import Torch, mark_as_written
from ptxwheel.arrays.view import ArrayView


class TorchScope:
    __slots__ = ("_first", "_name", "_others", "_torch", "_workspaces", "device", "stream")

    def __init__(self, torch: Torch, first: Any, name: str, device: int, stream: int) -> None:
        self.device, self.stream = device, stream
        self._torch, self._first, self._name = torch, first, name
        self._others: GeneralScope | None = None
        self._workspaces: tuple[object, ...] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._first, self._workspaces = CLOSED, ()
        if self._others is not None:
            self._others.close()

    close = __exit__

    def view(self, array: Any, name: str, writable: bool = False) -> ArrayView:
        first = self._first
        if array is first or (
            (type(array) is type(first) or type(by_type.get(type(array))) is Torch)
            and array.is_cuda
            and array.get_device() == self.device
        ):
            if writable:
                mark_as_written(array)
            return self._torch.read(array, name, self.device)
        if self._others is None:
            self._others = GeneralScope(self._torch, self._first, self._name, self.device, self.stream, None)
        return self._others.view(array, name, writable)

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        return self._torch.allocate(self._first, tuple(shape), dtype, self.device)

    def workspace(self, nbytes: int) -> int:
        # A storage comes from the same allocator as a tensor, without going through torch's dispatcher.
        storage = self._torch.new_storage(nbytes, device=self._first.device)
        self._workspaces += (storage,)
        pointer: int = storage.data_ptr()
        return pointer

    def result(self, view: ArrayView) -> object:
        return view.owner
