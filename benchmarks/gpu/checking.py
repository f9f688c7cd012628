"""No contender is timed until its result agrees with float64."""

import warnings

import torch

from benchmarks.gpu.results import OURS
from benchmarks.gpu.supervisor import summary

# Of the error's norm over the result's. Rounding to bf16 alone gives 0.002. A peer may round its scores too.
OUR_TOLERANCE, PEER_TOLERANCE = 0.01, 0.05
_ROWS = 192


class WrongResultError(AssertionError):
    pass


class Expected:
    """Attention in float64 for the first and last sequence, at rows spread over all queries."""

    def __init__(self, q, k, v, visible=None):
        queries, keys = q.shape[1], k.shape[1]
        self._sequences = sorted({0, len(q) - 1})
        self._rows = torch.linspace(0, queries - 1, min(queries, _ROWS), device=q.device).long()
        q, k, v = self.sample(q), k[self._sequences].double(), v[self._sequences].double()
        scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (k.shape[2], -1)), k) * q.shape[-1] ** -0.5
        if visible:
            seen = visible(self._rows[:, None], torch.arange(keys, device=q.device))
            scores = scores.masked_fill(~seen, -torch.inf)
        self.values = torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), v).flatten(2, 3)

    def check(self, out, tolerance):
        # Row by row, as the first rows of a causal result are so much larger that they would hide the rest.
        errors = (self.sample(out) - self.values).flatten(2).norm(dim=2) / self.values.flatten(2).norm(dim=2)
        if not (errors.max() <= tolerance and out.isfinite().all()):
            raise WrongResultError(f"a wrong result, with a relative error of {errors.max():.3g}")

    def sample(self, tensor):
        return tensor[self._sequences][:, self._rows].double()


def admit(rig, row, name, call, expected):
    """Whether `call` is right. A peer that is not, or refuses, is noted in the row; our failure raises."""
    if not rig.allows(row, name):
        return False
    is_ours = name.startswith(OURS)
    with rig.running(name):  # whose last step raises if a peer's error has poisoned the context
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns of each backend that it passes over
                expected.check(call(), OUR_TOLERANCE if is_ours else PEER_TOLERANCE)
        except Exception as error:
            if is_ours:
                raise
            row.absent[name] = summary(error)
    return name not in row.absent


def race(rig, row, calls, expected):
    """The seconds that one graph replay takes, for each call that is right."""
    right = {name: call for name, call in calls.items() if admit(rig, row, name, call, expected)}
    return rig.seconds({name: rig.graphed(name, call) for name, call in right.items()})
