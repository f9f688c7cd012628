"""Sinks, including those that differ by token, which the kernels do not take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def with_sinks(
    attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if sinks is None or sinks.dim() == 1:
        return attend(q, k, v, sinks=sinks, **options)
    # Sinks of [batch, heads, queries, count] differ by token. They take their share of each row afterwards.
    out, lse = attend(q, k, v, return_lse=True, **options)
    share = torch.sigmoid(lse - sinks.float().logsumexp(-1)).nan_to_num()
    return (out * share.transpose(1, 2)[..., None]).to(out.dtype)
