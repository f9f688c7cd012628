"""The forward pass with dropout, at prefill's shapes."""

import math
from functools import partial

from benchmarks.gpu import peers, prefill
from benchmarks.gpu.checking import Expected, WrongResultError, race
from benchmarks.gpu.masks import causal as is_causal
from benchmarks.gpu.results import OURS, Row, Table

CASES = [case for case in prefill.CASES if not case.is_wide and case.length == 4096]
QUICK = [prefill.Case(128, True, 4096)]
RATE = 0.1
OVER_MMA = "ours ÷ target 8.0"


class ExpectedWithNoise(Expected):
    """Each contender drops other weights. On random values, that adds noise of a known size to the result."""

    def check(self, out, tolerance):
        errors = (self.sample(out) - self.values).flatten(2).norm(dim=2) / self.values.flatten(2).norm(dim=2)
        noise, usual = errors.square().mean().sqrt(), math.sqrt(RATE / (1 - RATE))
        if not (abs(noise - usual) <= 0.1 * usual + tolerance and out.isfinite().all()):
            raise WrongResultError(f"a wrong result, with noise of {noise:.3g} and not {usual:.3g}")


def measure(rig, case):
    row, kernels = Row(case.name), {OURS: rig.kernel()}
    if kernels[OURS].arch.major >= 8:
        kernels[prefill.ON_MMA] = rig.kernel("8.0")
    tensors, options = (
        rig.random(3, *case.shape).unbind(),
        {"causal": case.causal, "dropout": RATE, "seed": 0},
    )
    calls = {name: partial(kernel, *tensors, **options) for name, kernel in kernels.items()}
    for name in peers.CUDNN, peers.FLASH:
        calls[name] = partial(peers.sdpa, name, *tensors, is_causal=case.causal, dropout_p=RATE)
    expected = ExpectedWithNoise(*tensors, is_causal if case.causal else None)
    for name, seconds in race(rig, row, calls, expected).items():
        row.values[name] = case.operations / seconds / 1e12
    row.compare(prefill.OVER_CUDNN, OURS, peers.CUDNN)
    row.compare(OVER_MMA, OURS, prefill.ON_MMA)
    return row


def tabulate(rows):
    table = Table(f"Prefill with a dropout of {RATE}", "TFLOP/s", list(rows.values()))
    table.require(prefill.OVER_CUDNN, least=1.0, mean=True)
    return [table]
