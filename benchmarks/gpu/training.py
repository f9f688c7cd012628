"""The forward and the backward pass together, at prefill's shapes."""

from functools import partial

import torch

from benchmarks.gpu import peers, prefill
from benchmarks.gpu.checking import WrongResultError, race
from benchmarks.gpu.results import OURS, Row, Table, rows_where

CASES = prefill.CASES
QUICK = [prefill.Case(128, True, 4096), prefill.Case(512, True, 4096)]
DETERMINISTIC = f"{OURS}, deterministic"
OVER_FLASH, OVER_CUDNN = "ours ÷ FlashAttention-2", "ours ÷ cuDNN"
OVER_EFFICIENT, OVER_MMA = "ours ÷ memory-efficient", "ours ÷ target 8.0"
_PRODUCTS = 7  # two forward and five backward
_ROWS_AT_ONCE, _GROUP_ROWS = 1024, 16


class ExpectedGradients:
    """dq, dk and dv in float64, for the last head of the last sequence."""

    def __init__(self, d_out, q, k, v, causal):
        d_out, *inputs = (each[-1, :, -1].double() for each in (d_out, q, k, v))
        q, k, v = (each.requires_grad_() for each in inputs)
        places = torch.arange(len(q), device=q.device)
        for rows in places.split(_ROWS_AT_ONCE):
            scores = q[rows] @ k.T * q.shape[-1] ** -0.5
            if causal:
                scores = scores.masked_fill(places > rows[:, None], -torch.inf)
            (scores.softmax(-1) @ v).backward(d_out[rows])
        self._gradients = q.grad, k.grad, v.grad

    def check(self, gradients, tolerance):
        # In groups of rows, since a causal call's first dq is zero and its last dk very small.
        for name, actual, exact in zip(("dq", "dk", "dv"), gradients, self._gradients, strict=True):
            errors, sizes = (
                x.reshape(-1, _GROUP_ROWS * x.shape[1]).norm(dim=1)
                for x in (actual[-1, :, -1] - exact, exact)
            )
            if not ((worst := (errors / sizes).max()) <= tolerance and actual.isfinite().all()):
                raise WrongResultError(f"a wrong result, with a relative error of {worst:.3g} in {name}")


def measure(rig, case):
    row, kernel = Row(case.name), rig.kernel()
    d_out, *tensors = rig.random(4, *case.shape).unbind()

    def ours(fattn, deterministic):
        out, lse = fattn(*tensors, causal=case.causal, return_lse=True)
        return fattn.backward(d_out, *tensors, out, lse, causal=case.causal, deterministic=deterministic)

    def peer(name):
        leaves = [each.detach().requires_grad_() for each in tensors]
        return torch.autograd.grad(peers.sdpa(name, *leaves, is_causal=case.causal), leaves, d_out)

    calls = {OURS: partial(ours, kernel, False), DETERMINISTIC: partial(ours, kernel, True)}
    ratios = (
        {OVER_EFFICIENT: peers.EFFICIENT}
        if case.is_wide
        else {OVER_FLASH: peers.FLASH, OVER_CUDNN: peers.CUDNN}
    )
    calls |= {name: partial(peer, name) for name in (peers.FLASH, *ratios.values())}
    if kernel.target == "9.0a":
        calls[prefill.ON_MMA], ratios[OVER_MMA] = partial(ours, rig.kernel("8.0"), False), prefill.ON_MMA
    for name, seconds in race(rig, row, calls, ExpectedGradients(d_out, *tensors, case.causal)).items():
        row.values[name] = case.operations / 2 * _PRODUCTS / seconds / 1e12
    for ratio, other in ratios.items():
        row.compare(ratio, OURS, other)
    return row


def tabulate(rows):
    usual = Table("Forward and backward", "TFLOP/s", rows_where(rows, lambda case: not case.is_wide))
    usual.require(OVER_FLASH, least=1.0, mean=True)
    usual.require(OVER_CUDNN, least=1.0, mean=True)
    wide = Table(
        "Forward and backward, head size 512", "TFLOP/s", rows_where(rows, lambda case: case.is_wide)
    )
    wide.require(OVER_EFFICIENT, least=1.0)
    return usual, wide
