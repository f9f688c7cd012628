"""What a quantised cache gives a layer in place of its keys or values, to pass on to attention."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.check.formats import SCALE_NAMES
from ptxwheel.torch import modes
from ptxwheel.torch.fallback import why_not_kernels
from ptxwheel.transformers.cache_transform import Transform

USE_PLAIN_CACHE = "Leave out `past_key_values`, or pass a DynamicCache"


def refuse_use(operation: str) -> NoReturn:
    raise UnsupportedError(
        f"`{operation}` was used on the keys or values of a QuantisedCache, which only ptxwheel's attention "
        "can read. Other code can ask for their shape, dtype and device. Was it the model? Load it with "
        'attn_implementation="ptxwheel". If you have, then this model works on its cache with code of its '
        f"own. {USE_PLAIN_CACHE}"
    )


def format_options(names: Sequence[str | None]) -> dict[str, Any]:
    """fattn's options for the formats of K and V. An fp8 tensor's real scale is part of its transform."""
    scales = {scale: 1.0 for scale, name in zip(SCALE_NAMES, names, strict=True) if name == "fp8"}
    return {"kv_format": (names[0], names[1]), **scales}


class QuantisedStates:
    """It has the shape and type of the tensor that it stands for, and refuses every computation.

    It is no tensor, so that no code can take its bytes for numbers.
    """

    def __init__(
        self,
        stored: Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        format_name: str | None,
        transform: Transform | None,
        options: dict[str, Any] | None,
    ) -> None:
        self.stored = stored  # [batch, length, heads, bytes], or the same in pages
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, stored.device
        self.ndim, self.format_name, self.transform = len(shape), format_name, transform
        # Where fattn finds the tokens, or None if this only describes a layer. Keys and values share it.
        self.options = options

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return int(self.shape.numel())

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "QuantisedStates":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "QuantisedStates":
        """Layers that share keys move them to their own device, which is usually where they are."""
        target = self.stored.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if target.dtype != self.dtype or target.device != self.device:
            refuse_use("to")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        refuse_use(name)

    def __getitem__(self, index: object) -> NoReturn:
        refuse_use("[...]")

    def _refuse_arithmetic(self, other: object) -> NoReturn:
        refuse_use("an arithmetic operator")

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse_arithmetic

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        refuse_use(getattr(func, "__name__", str(func)))


def require_kernels_for_cache(tensors: list[Tensor]) -> None:
    """Only the kernels can read a quantised cache, so no call can fall back. q, k and v come first."""
    if modes.wants_gradient(tensors):
        raise UnsupportedError(
            "no gradient can pass through a QuantisedCache. For inference, call the model under "
            "torch.no_grad(). For training, pass no cache"
        )
    if reason := why_not_kernels(tensors, 0.0):
        raise UnsupportedError(
            f"a QuantisedCache needs ptxwheel's kernels, which cannot run because {reason}"
        )


def require_plain_read(module: Any, k: Any, v: Any, dropout: float, kwargs: dict[str, Any]) -> None:
    if type(k) is not type(v) or k.options is not v.options:
        raise UnsupportedError(
            f"{type(module).__name__} mixes a QuantisedCache's keys or values with others. {USE_PLAIN_CACHE}"
        )
    if k.options is None:
        refuse_use("layers[i].keys")
    if dropout:
        raise UnsupportedError("a QuantisedCache cannot be read with dropout: call model.eval()")
    if kwargs.get("cu_seq_lens_q") is not None:
        raise UnsupportedError("a QuantisedCache cannot hold a packed batch: pad the sequences instead")
