"""Turns a model's description into the calls that are worth tuning."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.check.features import Element
from ptxwheel.fattn.check.formats import Row
from ptxwheel.fattn.check.layout import MAX_LENGTH, require_at_most
from ptxwheel.fattn.check.values import check_flag, check_integer
from ptxwheel.fattn.planning.summary import nearest_power_of_two
from ptxwheel.fattn.warm import Workload, listed

_SHORTEST_DECODE, _SHORTEST_PREFILL, _LONGEST_PREFILL = 512, 128, 8192
_LATENT_HEAD_SIZE = 576


class Shape(NamedTuple):
    """One call to measure."""

    dtype: str
    qk_size: int
    v_size: int
    heads: int
    kv_heads: int
    mask: Element
    v_in_k: bool
    batch: int
    queries: int
    keys: int
    quantised: tuple[Row, Row] | None = None
    backward: bool = False


class Model(Workload):
    """The options of `warm`, and those that only tuning needs. docs/tuning.md describes them."""

    dtype: object = None
    head_size: object = None
    heads: object = None
    kv_heads: object = None
    v_in_k: object = None
    page_size: object = 16
    context: object = 32768
    batch: object = (1, 2, 4, 8, 16, 32)
    queries: object = 1
    prefill: object = None
    backward_batch: object = (1, 2, 4, 8)
    deterministic: object = False

    @classmethod
    def described(cls, given: Mapping[str, object]) -> "Model":
        model = cls.named(given, "tune")
        if missing := [name for name in ("dtype", "head_size", "heads") if getattr(model, name) is None]:
            raise ArgumentError(
                f"tune needs the model's {' and '.join(missing)}. For Llama 3 8B, set dtype=bfloat16, "
                "head_size=128, heads=32, kv_heads=8 and causal=true."
            )
        return model

    def shapes(self) -> Iterator[Shape]:
        """Checks every option before it gives the first shape."""
        heads = check_integer(self.heads, "heads", 1)
        kv_heads = heads if self.kv_heads is None else check_integer(self.kv_heads, "kv_heads", 1)
        if heads % kv_heads:
            raise ArgumentError(f"heads is {heads} and must be a multiple of kv_heads, which is {kv_heads}.")
        require_at_most(check_integer(self.page_size, "page_size", 1), MAX_LENGTH, "page_size")
        if Element.sparse in self.masks():
            raise ArgumentError(
                'tune cannot time a sparse mask, whose cost is its pattern\'s: use "prepared".'
            )
        check_flag(self.deterministic, "deterministic")
        lengths = dict.fromkeys(self._lengths())
        for dtype, qk_size, v_size in self.head_types():
            v_in_k = qk_size == _LATENT_HEAD_SIZE if self.v_in_k is None else self.v_in_k
            v_in_k = check_flag(v_in_k, "v_in_k") and self.v_can_be_in_k(qk_size, v_size)
            quantised = self.quantised(qk_size, v_size)
            masks = (each.mask for each in self.features(dtype, qk_size, v_size) if each.mask in self.masks())
            for mask in dict.fromkeys(masks):
                for batch, queries, keys, backward in lengths:
                    heads_and_mask = dtype, qk_size, v_size, heads, kv_heads, mask, v_in_k
                    yield Shape(*heads_and_mask, batch, queries, keys, quantised, backward)

    def as_workload(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in Workload._fields}

    def _lengths(self) -> Iterator[tuple[int, int, int, bool]]:
        """The batch, queries and keys of each decode and then of each prefill, and whether it is backward."""
        context = check_integer(self.context, "context", 1)
        require_at_most(context, MAX_LENGTH // 2, "context")
        context = nearest_power_of_two(context)
        for queries in _counts(self.queries, "queries"):
            for batch in _counts(self.batch, "batch"):
                yield from (
                    (batch, queries, keys, False) for keys in _powers_of_two(_SHORTEST_DECODE, context)
                )
        usual = _powers_of_two(_SHORTEST_PREFILL, min(context, _LONGEST_PREFILL))
        for length in usual if self.prefill is None else _counts(self.prefill, "prefill"):
            yield 1, length, length, False
            if check_flag(self.backward, "backward"):
                batches = _counts(self.backward_batch, "backward_batch")
                yield from ((batch, length, length, True) for batch in batches)


def _counts(value: object, name: str) -> list[int]:
    """A count of 0 stands for none."""
    return [count for each in listed(value) if (count := check_integer(each, name, 0))]


def _powers_of_two(first: int, last: int) -> list[int]:
    return [1 << power for power in range(min(first, last).bit_length() - 1, last.bit_length())]
