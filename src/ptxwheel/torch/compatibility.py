"""What the libraries that we stand in for accept and fattn does not: odd head sizes, autocast, dropout."""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import UnsupportedError
from ptxwheel.torch.calls import attention

HEAD_SIZE_STEP = 8


def refuse_dropout(probability: float, name: str) -> None:
    if probability != 0:
        raise UnsupportedError(
            f"{name} is {probability}, but ptxwheel's attention has no dropout: "
            f"pass 0.0, or put the model in eval mode"
        )


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    device_type = "cuda" if q.is_cuda else q.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return q, k, v
    dtype = torch.get_autocast_dtype(device_type)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def attention_of_any_head_size(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention`, on zero-padded copies where a head size is not one that the kernels take."""
    qk_size, v_size = q.shape[-1], v.shape[-1]
    if (qk_size % HEAD_SIZE_STEP == 0 and v_size % HEAD_SIZE_STEP == 0) or k.shape[-1] != qk_size:
        return attention(q, k, v, **options)
    if options.get("scale") is None:
        options["scale"] = qk_size**-0.5
    result = attention(_padded(q), _padded(k), _padded(v), **options)
    if options.get("return_lse"):
        return result[0][..., :v_size].contiguous(), result[1]
    return result[..., :v_size].contiguous()


def _padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % HEAD_SIZE_STEP
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor
