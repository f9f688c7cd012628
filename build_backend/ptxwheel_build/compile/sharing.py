"""Tells which targets can share one compile.

Plain PTX is valid for every later target. So where a module's source reads the same on two targets, the PTX
of the earlier one serves both, and within one generation of the compiler it is what a second compile gives.
Whatever this file cannot see through is compiled for each target.
"""

import bisect
import functools
import operator
import re
from collections.abc import Hashable, Iterable

from ptxwheel.targets import Target
from ptxwheel_build.compile.sources import Sources
from ptxwheel_build.compile.toolchain import self_contained_headers

# Independent thread scheduling, Ampere's instructions and a newer NVVM each change the code generated.
_GENERATIONS = [(7, 0), (8, 0), (10, 0)]
_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
# A whole operand of a condition, with no arithmetic on either side.
_ARCH_TEST = re.compile(
    r"(?:\bif|\belif|\(|&&|\|\|)[ \t]*__CUDA_ARCH__[ \t]*(>=|<=|==|!=|>|<)[ \t]*([1-9]\d*)"
    r"(?=[ \t]*(?:\)|&&|\|\||//|/\*[^*\n]*\*/[ \t]*$|$))",
    re.MULTILINE,
)
_IS_DEVICE_TEST = re.compile(r"\b(?:defined[ \t(]*|ifn?def[ \t]+)__CUDA_ARCH__\b")
_COMMENT_LINE = re.compile(r"^[ \t]*//.*", re.MULTILINE)
# Other ways to learn the target, and built-in functions that are emulated on older targets.
_OPAQUE = re.compile(
    r"\b(?:__CUDA(?:_|\b)|NV_|_CCCL_|__nvvm_|__nv_|__v(?!olatile)[a-z]|__builtin_nv)|\\\n\w*ARCH"
)


def share_compiles(sources: Sources, options: Iterable[str], targets: Iterable[Target]) -> list[list[Target]]:
    """Split `targets` into ascending groups, each of which can use the PTX compiled for its first."""
    tests = None if _OPAQUE.search(" ".join(options).replace("-D", " ")) else _arch_tests(sources)
    groups: dict[Hashable, list[Target]] = {}
    for target in sorted(targets):
        arch = target.major * 100 + target.minor * 10
        answers = tuple(_COMPARISONS[sign](arch, number) for sign, number in tests or ())
        key: Hashable = (bisect.bisect(_GENERATIONS, target.capability), answers)
        # A suffix opens built-in functions that other targets lack, so such a target leads no others.
        if tests is None or (target.suffix and key not in groups):
            key = target
        groups.setdefault(key, []).append(target)
    return list(groups.values())


@functools.lru_cache(maxsize=16)
def _arch_tests(sources: Sources) -> list[tuple[str, int]] | None:
    """Each comparison of `__CUDA_ARCH__`, or None if the source may depend on the target in another way."""
    if sources.computes_includes or not sources.foreign <= self_contained_headers():
        return None
    text = _IS_DEVICE_TEST.sub("", _COMMENT_LINE.sub("", "\n".join(sources.files.values())))
    if _OPAQUE.search(_ARCH_TEST.sub(" ", text)):
        return None
    return [(sign, int(number)) for sign, number in _ARCH_TEST.findall(text)]
