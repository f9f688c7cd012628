"""The properties of a call that select its machine code."""

from enum import IntEnum
from typing import NamedTuple

from ptxwheel.fattn.check.formats import Row


class Element(IntEnum):
    """Numbered as in common/elements.cuh, and named after the element types."""

    none = 0
    bool = 1
    float16 = 2
    bfloat16 = 3
    float32 = 4
    prepared = 5
    sparse = 6


class ScoreForm(IntEnum):
    """Numbered as in common/problem.cuh."""

    PLAIN = 0
    PRESCALED = 1
    CAPPED = 2


class Features(NamedTuple):
    """Together with a tile, these decide which module a call loads and with which JIT-time constants."""

    dtype: str
    score_form: ScoreForm = ScoreForm.PLAIN
    mask: Element = Element.none
    alibi: bool = False
    lower_bound: bool = False
    paged: bool = False
    strided: bool = False
    v_in_k: bool = False
    dropout: bool = False
    quantised: tuple[Row, Row] | None = None  # K's and V's rows, unless both are plain

    @property
    def module_prefix(self) -> str:
        return "dropout_" if self.dropout else "quantised_" if self.quantised else ""

    @property
    def suits_full_tiles(self) -> bool:
        """Whether tiles whose sums nearly fill the registers may run it. Of masks, they take a sparse one."""
        if self.mask is not Element.sparse:
            return self.mask is Element.none
        return not any((self.score_form, self.alibi, self.paged, self.strided, self.dropout, self.quantised))

    def constants(self) -> dict[str, int]:
        constants: dict[str, int] = {
            "BFLOAT": self.dtype == "bfloat16",
            "SCORE_FORM": self.score_form,
            "MASK": self.mask,
            "ALIBI": self.alibi,
            "LOWER_BOUND": self.lower_bound,
            "PAGED": self.paged,
            "STRIDED": self.strided,
            "V_IN_K": self.v_in_k,
        }
        if self.quantised:
            k, v = self.quantised
            constants |= {"K_FORMAT": k.format, "V_FORMAT": v.format, "K_HEAD": k.size, "V_HEAD": v.size}
        return constants
