"""What every check works with: a kernel, a type, random tensors, and a verdict."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ptxwheel.devices.views import byte_count
from ptxwheel.fattn import FlashAttention
from ptxwheel.fattn.check.features import Features
from ptxwheel.selftest import reference
from ptxwheel.selftest.reference import Array, decode, encode, rounded

BATCH, HEADS, KV_HEADS, PAGE_SIZE = 2, 2, 1, 16


class Trial:
    """One check's kernel, element type and random numbers."""

    def __init__(self, kernel: FlashAttention, dtype: str) -> None:
        self.kernel, self.dtype = kernel, dtype
        self.generator = np.random.default_rng(0)

    def random(self, *shape: int) -> Array:
        return rounded(self.generator.standard_normal(shape), self.dtype)

    def upload(self, values: Array, dtype: str | None = None) -> Any:
        dtype = dtype or self.dtype
        return self.kernel.compute_device.array(encode(values, dtype), values.shape, dtype)

    def download(self, array: Any) -> Array:
        """The values as float64, once the kernels that write them have ended."""
        with self.kernel.scope_for(array, "the result") as scope:
            view = scope.view(array, "the result")
            data = self.kernel.compute_device.read(view.pointer, byte_count(view.shape, view.dtype))
        return decode(data, view.dtype).reshape(view.shape)

    def tensors(self, queries: int, keys: int, head_size: int) -> tuple[Array, Array, Array]:
        k, v = self.random(2, BATCH, keys, KV_HEADS, head_size)
        return self.random(BATCH, queries, HEADS, head_size), k, v

    def attend(
        self, q: Array, k: Array, v: Array, bias: Array, *, paged: bool = False, **options: Any
    ) -> float:
        """Call with `options`, and judge the result against attention with `bias`."""
        stored = [k, v]
        if paged:
            order = self.generator.permutation(BATCH * k.shape[1] // PAGE_SIZE)
            stored = [x.reshape(-1, PAGE_SIZE, *x.shape[2:])[np.argsort(order)] for x in stored]
            options["block_table"] = self.upload(order.reshape(BATCH, -1), "int32")
        out = self.upload(np.full(q.shape, np.nan))  # so that a value which is never written shows
        _, lse = self.kernel(*map(self.upload, (q, *stored)), out=out, return_lse=True, **options)
        return reference.judge_attention(self.download(out), self.download(lse), q, k, v, bias, self.dtype)


class Check(NamedTuple):
    name: str
    run: Callable[[Trial], float]
    """Returns the largest error as a share of what is allowed."""
    family: str | None = None
    """The attention family that the check forces."""
    head_size: int = 64

    def suits(self, kernel: FlashAttention, dtype: str) -> bool:
        """Whether the kernel's target has a module of the family for this type and head size."""
        heads = Features(dtype), self.head_size, self.head_size
        tiles = kernel.planner.tiles(*heads) + kernel.planner.addon_tiles(*heads)
        return any(self.family in (None, tile.family) for tile in tiles)


def run_check(check: Check, trial: Trial, module: str | None = None) -> float:
    trial.kernel.override(family=check.family, module=module)
    share = check.run(trial)
    # The planner skips a family that cannot take the call, which would leave it unchecked.
    if check.family and (used := {plan.tile.family for plan in trial.kernel.plans}) != {check.family}:
        raise RuntimeError(f"the call ran on {', '.join(used)} and not on {check.family}")
    return share


def bias_of(visible: Array) -> Array:
    return np.where(visible, 0.0, -np.inf)


def causal_bias(queries: int, keys: int) -> Array:
    return bias_of(np.tri(queries, keys, keys - queries, dtype=bool))
