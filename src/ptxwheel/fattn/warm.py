"""Turns a model's description into every module that its calls could load, whatever their shapes."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.check import formats, options
from ptxwheel.fattn.check.call import MASK_TYPES
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.layout import TENSOR_TYPES
from ptxwheel.fattn.check.options import check_dropout
from ptxwheel.fattn.check.values import check_flag
from ptxwheel.fattn.launch.modules import (
    append_request,
    attention_request,
    classifier_request,
    merge_request,
    merge_results_request,
)
from ptxwheel.fattn.planning.planner import Planner
from ptxwheel.loader.kernel import Request
from ptxwheel.records import Record

_OTHER_SPELLINGS = {
    "half": "float16", "fp16": "float16", "f16": "float16", "bf16": "bfloat16",
    "float": "float32", "fp32": "float32", "f32": "float32", "boolean": "bool", "True": "prepared",
}  # fmt: skip


class Workload(Record):
    """The options of `FlashAttention.warm`. `dtype`, `head_size` and `mask` may each be a list."""

    dtype: object = TENSOR_TYPES
    head_size: object = (64, 128, 256)
    value_size: object = None
    scale: object = None
    causal: object = False
    window: object = None
    softcap: object = None
    mask: object = None
    sinks: object = False
    alibi: object = False
    left_padding: object = False
    paged: object = False
    strided: object = False
    dropout: object = None
    kv_format: object = None
    merge: object = False
    backward: object = False

    @classmethod
    def named(cls, given: Mapping[str, object], command: str = "warm") -> Self:
        known = cls._fields
        for name in given:
            if name not in known:
                import difflib

                hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
                raise ArgumentError(
                    f"{command} has no option {name!r}.{hint} Its options: {', '.join(known)}."
                )
        return cls(**given)

    def head_types(self) -> Iterator[tuple[str, int, int]]:
        """Each type, with each head size of q and k, and that of v."""
        for dtype in (_type_name(each, "dtype", TENSOR_TYPES) for each in listed(self.dtype)):
            for size in listed(self.head_size):
                qk_size = options.check_head_size(size, "head_size", options.MAX_QK_SIZE)
                v_size = min(qk_size, options.MAX_V_SIZE)
                if self.value_size is not None:
                    v_size = options.check_head_size(self.value_size, "value_size", options.MAX_V_SIZE)
                yield dtype, qk_size, v_size

    def requests(self, planner: Planner) -> Iterator[Request]:
        for dtype, qk_size, v_size in self.head_types():
            for features in self.features(dtype, qk_size, v_size):
                tiles = planner.reachable_tiles(features, qk_size, v_size)
                yield from (attention_request(tile, features) for tile in tiles)
                if check_flag(self.backward, "backward"):
                    planner.require_backward()
                    # Inference need not import it.
                    from ptxwheel.fattn.launch.backward import backward_requests

                    yield from backward_requests(
                        planner.exports, planner.device, features, qk_size, v_size, planner.table
                    )
            yield merge_request(dtype)
            yield append_request(dtype, self.quantised(qk_size, v_size))
        if check_flag(self.merge, "merge"):
            yield merge_results_request()
        for mask in self.masks():
            if mask is Element.prepared:
                yield from (classifier_request(Element[source]) for source in MASK_TYPES)
            elif mask not in (Element.none, Element.sparse):
                yield classifier_request(mask)

    def quantised(self, qk_size: int, v_size: int) -> tuple[formats.Row, formats.Row] | None:
        k_format, v_format = formats.check_kv_format(self.kv_format)
        return formats.unless_plain(
            formats.row_of_size(k_format, qk_size, "head_size"),
            formats.row_of_size(v_format, v_size, "value_size"),
        )

    def v_can_be_in_k(self, qk_size: int, v_size: int) -> bool:
        k_format, v_format = formats.check_kv_format(self.kv_format)
        return v_size < qk_size and k_format is v_format

    def masks(self) -> list[Element]:
        kinds = ("prepared", "sparse", *MASK_TYPES)
        return [
            Element.none if each is None or each is False else Element[_type_name(each, "mask", kinds)]
            for each in listed(self.mask)
        ]

    def features(self, dtype: str, qk_size: int, v_size: int) -> Iterator[Features]:
        """Every set of JIT-time constants that calls on these heads could have."""
        flags = {
            name: check_flag(getattr(self, name), name)
            for name in ("sinks", "alibi", "left_padding", "paged", "strided")
        }
        left, _ = options.check_window(self.window, self.causal)
        form = options.check_scoring(self.scale, self.softcap, qk_size).form
        lower_bound = left < options.UNLIMITED or flags["left_padding"]
        quantised = self.quantised(qk_size, v_size)
        common = Features(
            dtype,
            form,
            alibi=flags["alibi"],
            lower_bound=lower_bound,
            paged=flags["paged"],
            strided=flags["strided"],
            dropout=check_dropout(self.dropout, max(qk_size, v_size), bool(quantised)) is not None,
            quantised=quantised,
        )
        masks = self.masks()
        if Element.prepared in masks:  # a mask that is prepared from one of these keeps its type
            masks += Element.bfloat16, Element.float32
        for mask in dict.fromkeys(masks):
            for v_in_k in sorted({False, self.v_can_be_in_k(qk_size, v_size)}):
                yield common._replace(mask=mask, v_in_k=v_in_k)


def listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _type_name(value: Any, name: str, choices: tuple[str, ...]) -> str:
    """Takes a name, or a type of NumPy, torch or JAX."""
    text = str(getattr(value, "__name__", value)).removeprefix("torch.")
    text = _OTHER_SPELLINGS.get(text, text)
    if text not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return text
