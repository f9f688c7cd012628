"""Has the compiler say where the fields of struct parameters lie.

C++ that is appended to the source tries each possible name on a struct, and builds a type of the answers.
The symbol of a variable spells that type. A layout is recorded only if its fields account for every byte.
"""

import re
from collections.abc import Iterable, Sequence

from ptxwheel.bundle.manifest import Field
from ptxwheel.ptx.signatures import Kind
from ptxwheel_build.compile.cpp_parser import Declaration
from ptxwheel_build.compile.names import demangled, element_of, pointer_spelling, split_at_commas, split_off
from ptxwheel_build.compile.probes import LAYOUT
from ptxwheel_build.compile.structs import Struct

LAYOUT_PROBES = "ptxwheel-layout-probes"
"""The file name under which the compiler reports errors in `layout_probes`."""

_VECTOR = r"dim3|(u?(char|short|int|long|longlong)|float|double)[1-4](_(16|32)a)?"
_VECTOR_FIELDS = ("x", "y", "z", "w")

# `Of<T>` is void unless T is a class, and then has a `Field` or void for each name.
_START = """
#pragma nv_diag_suppress 1427
namespace ptxwheel_layout {
template <class...> struct List;
using Bytes = decltype(sizeof 0);
template <class T, Bytes Offset, Bytes Size, Bytes Alignment, class Inside> struct Field;
template <class T> struct Element { using type = T; };
template <class T, Bytes N> struct Element<T[N]> : Element<T> {};
template <class T, bool = __is_class(T) || __is_union(T)> struct Of { using type = void; };
template <class> struct Member {};
template <class T, class Class> struct Member<T Class::*> { using type = T; };
template <class> __device__ char answer;
#define PTXWHEEL_FIELD(n, name) \\
  template <class T, class F = typename Member<decltype(&T::name)>::type, Bytes Size = sizeof(F)> \\
  __device__ Field<F, __INTADDR__(&((T*)0)->name), Size, alignof(F), \\
                   typename Of<typename Element<F>::type>::type>* field##n(T*); \\
  __device__ void field##n(...);
"""


def _last_name(spelling: str) -> str:
    return split_off(spelling, "<", ">")[0].rpartition("::")[2]


class Layouts:
    """Of one source file's structs."""

    def __init__(self, structs: Sequence[Struct]) -> None:
        self._structs = structs
        self._names = sorted({*_VECTOR_FIELDS, *(name for each in structs for name in each.fields)})

    def expected(self, kernels: Iterable[Declaration]) -> list[str]:
        """The structs that the kernels' declarations plainly take, which saves a second compile."""
        shapes = (shape for kernel in kernels for shape in kernel.shapes if len(shape) == 1)
        words = {word for shape in shapes for word in shape[0]}
        wanted = (each.name for each in self._structs if each.is_nameable and _last_name(each.name) in words)
        return sorted(filter(self.is_open, set(wanted)))

    def is_open(self, spelling: str, inside: tuple[str, ...] = ()) -> bool:
        """Whether it is a class of the project that can hide no field, nor can any other of its name."""
        name = _last_name(spelling)
        found = [each for each in self._structs if _last_name(each.name) == name]
        return bool(found) and all(
            each.is_open and all(base in inside or self.is_open(base, (*inside, name)) for base in each.bases)
            for each in found
        )

    def probes(self, types: Sequence[str]) -> str:
        if not types:
            return ""
        answers = ", ".join(f"decltype(field{number}((T*)0))" for number in range(len(self._names)))
        return "\n".join(
            [
                f'\n#line 1 "{LAYOUT_PROBES}"{_START}',
                *(f"PTXWHEEL_FIELD({number}, {name})" for number, name in enumerate(self._names)),
                f"template <class T> struct Of<T, true> {{ using type = List<{answers}>; }};",
                "template <class T> using Whole = Field<T, 0, sizeof(T), alignof(T), typename Of<T>::type>;",
                '}\nextern "C" {',
                *(
                    f"__device__ void* {LAYOUT}{number} = "
                    f"&ptxwheel_layout::answer<ptxwheel_layout::Whole<{text}>>;"
                    for number, text in enumerate(types)
                ),
                "}\n",
            ]
        )

    def read(self, symbols: Iterable[str]) -> dict[str, tuple[Field, ...]]:
        """The fields of each probed type, by its spelling. There are none where they are not all known."""
        wholes = (self._field("", split_off(demangled(symbol), "<", ">")[1])[0] for symbol in symbols)
        return {whole.type: whole.fields for whole in wholes}

    def _field(self, name: str, text: str) -> tuple[Field, int]:
        """With its alignment."""
        declared, *numbers, inside = split_at_commas(split_off(text.removesuffix("*"), "<", ">")[1])
        offset, size, alignment = (int(number.rstrip("ul")) for number in numbers)
        spelling = declared
        shape: list[int] = []
        while found := re.fullmatch(r"(.*?) ?\[(\d+)\]", spelling):
            spelling, shape = found[1], [int(found[2]), *shape]
        spelling = re.sub(r"( ?\b(const|volatile|restrict))+$", "", spelling)
        for count in shape:
            size //= count or 1
        kind: Kind = (
            "struct" if inside != "void" else "float" if spelling in ("float", "double") else "integer"
        )
        is_known = kind == "struct" and (self.is_open(spelling) or re.fullmatch(_VECTOR, spelling))
        fields = self._all_fields(inside, size, alignment) if is_known else ()
        element = element_of(spelling)
        return Field(
            name, pointer_spelling(spelling), element, kind, offset, size, tuple(shape), fields
        ), alignment

    def _all_fields(self, listed: str, size: int, alignment: int) -> tuple[Field, ...]:
        answers = zip(self._names, split_at_commas(split_off(listed, "<", ">")[1]), strict=True)
        found = sorted(
            (self._field(*each) for each in answers if each[1] != "void"), key=lambda f: f[0].offset
        )
        end = 0
        for field, its_alignment in found:
            if field.offset != -(-end // its_alignment) * its_alignment:
                return ()
            end = field.offset + field.nbytes
        return tuple(field for field, _ in found) if -(-end // alignment) * alignment == size else ()
