"""flash-attn's cross entropy, in PyTorch's own operations.

Programs choose it to save memory, so it widens only a slice of the logits at a time, and keeps none of them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from ptxwheel.errors import ArgumentError
from ptxwheel.flash_attn.utils.distributed import all_gather_raw, all_reduce_raw

_SLICE_ELEMENTS = 2**25


class _Settings(NamedTuple):
    smoothing: float
    logit_scale: float
    z_scale: float
    ignore_index: int
    overwrites_logits: bool
    group: Any


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss in fp32, and the part of it that is z-loss, for logits of `[rows, classes]`.

    With `process_group`, each rank holds an equal share of the classes. `inplace_backward` writes the
    gradient over the logits. A label that is no class and is not `ignore_index` gives NaN.
    """
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        raise ArgumentError(
            f"logits has shape {list(logits.shape)} and labels {list(labels.shape)}: "
            "they must be [rows, classes] and [rows]"
        )
    if logit_scale != 1 or label_smoothing:
        precomputed_lse = None
    settings = _Settings(
        label_smoothing, logit_scale, lse_square_scale, ignore_index, inplace_backward, process_group
    )
    results: tuple[Tensor, Tensor] = _CrossEntropy.apply(logits, labels, precomputed_lse, settings)
    return results


def _slices(logits: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Some rows, and a scaled copy of them in fp32."""
    step = max(_SLICE_ELEMENTS // max(logits.shape[1], 1), 1)
    for first in range(0, len(logits), step):
        rows = slice(first, first + step)
        wide = logits[rows].to(torch.float32, copy=True)
        yield rows, wide if scale == 1 else wide.mul_(scale)


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, lse: Tensor | None, given: _Settings) -> Any:
        ranks, rank = 1, 0
        if given.group is not None:
            ranks, rank = distributed.get_world_size(given.group), distributed.get_rank(given.group)
        width = logits.shape[1]
        classes, own = ranks * width, labels.long() - rank * width
        is_own = (own >= 0) & (own < width)
        own = own.clamp(0, width - 1)[:, None]

        # The mean of the logits under the smoothed labels.
        target = logits.gather(1, own)[:, 0].float().where(is_own, 0) * (1 - given.smoothing)
        target *= given.logit_scale
        if lse is None:
            lse = torch.empty_like(target)
            for rows, wide in _slices(logits, given.logit_scale):
                lse[rows] = wide.logsumexp(1)
                if given.smoothing:
                    target[rows] += wide.sum(1) * (given.smoothing / classes)
        if ranks > 1:
            lse = all_gather_raw(lse[None], given.group)[0].logsumexp(0)
            target = all_reduce_raw(target, given.group)[0]

        ignored = labels == given.ignore_index
        lse = lse.float().where((labels >= 0) & (labels < classes), torch.nan)
        z_losses = (given.z_scale * lse.square()).masked_fill(ignored, 0)
        ctx.given, ctx.classes = given, classes
        ctx.save_for_backward(logits, lse, own, is_own, ignored)
        ctx.mark_non_differentiable(z_losses)
        return (lse - target + z_losses).masked_fill(ignored, 0), z_losses

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, d_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        given: _Settings = ctx.given
        logits, lse, own, is_own, ignored = ctx.saved_tensors
        # The caller has promised that no other gradient needs the logits.
        gradient = logits.detach() if given.overwrites_logits else torch.empty_like(logits)
        for rows, wide in _slices(logits, given.logit_scale):
            wide.sub_(lse[rows, None]).exp_()
            if given.z_scale:
                wide.mul_(1 + 2 * given.z_scale * lse[rows, None])
            if given.smoothing:
                wide.sub_(given.smoothing / ctx.classes)
            wide.scatter_add_(1, own[rows], is_own[rows, None].float() * (given.smoothing - 1))
            wide.mul_(d_losses[rows, None] * given.logit_scale)
            gradient[rows] = wide.masked_fill_(ignored[rows, None], 0)
        return gradient, None, None, None
