"""The `ptxas` options that a module may carry to the user's machine.

Only options that tune the code or its warnings are known. Any other could choose another GPU, read a file or
leave functions out, and the result would be cached as if it were the module's.
"""

import re
from collections.abc import Iterable

_FLAGS = {
    "-annotate", "--compiler-annotations", "-disable-optimizer-consts", "--disable-optimizer-constants",
    "-g", "--device-debug", "-g-tmem-access-check", "--g-tensor-memory-access-check",
    "-legacy-bar-warp-wide-behavior", "--legacy-bar-warp-wide-behavior", "-lineinfo", "--generate-line-info",
    "-m64", "-make-errors-visible-at-exit", "--make-errors-visible-at-exit",
    "-no-bb-merge", "--dont-merge-basicblocks", "-opt-fp-atomics", "--optimize-float-atomics",
    "-override-directive-values", "--override-directive-values", "-preserve-relocs", "--preserve-relocs",
    "-ret-end", "--return-at-end", "-sp-bounds-check", "--sp-bounds-check",
    "-suppress-async-bulk-multicast-advisory-warning", "--suppress-async-bulk-multicast-advisory-warning",
    "-suppress-debug-info", "--suppress-debug-info", "-suppress-double-demote-warning",
    "--suppress-double-demote-warning", "-suppress-stack-size-warning", "--suppress-stack-size-warning",
    "-v", "--verbose", "-w", "--disable-warnings", "-warn-double-usage", "--warn-on-double-precision-use",
    "-warn-lmem-usage", "--warn-on-local-memory-usage", "-warn-spills", "--warn-on-spills",
    "-Werror", "--warning-as-error", "-O0", "-O1", "-O2", "-O3", "-O4",
}  # fmt: skip
_WITH_A_VALUE = {
    "-allow-expensive-optimizations", "--allow-expensive-optimizations", "-device-stack-protector",
    "--device-stack-protector", "-dlcm", "--def-load-cache", "-dscm", "--def-store-cache",
    "-flcm", "--force-load-cache", "-fscm", "--force-store-cache", "-fmad", "--fmad",
    "-func-maxrregcount", "--device-function-maxrregcount", "-maxntid", "--maxntid",
    "-maxrregcount", "--maxrregcount", "-minnctapersm", "--minnctapersm", "-O", "--opt-level",
    "-Ofc", "--Ofast-compile", "-pic", "--position-independent-code",
    "-regUsageLevel", "--register-usage-level", "-split-compile", "--split-compile",
}  # fmt: skip


def first_unknown_option(options: Iterable[str]) -> str | None:
    """The first option that a module may not carry. A value follows `=`, or is the next word."""
    words = iter(options)
    for word in words:
        if word in _FLAGS:
            continue
        name, equals, value = word.partition("=")
        if name not in _WITH_A_VALUE or not re.fullmatch(r"\w+", value if equals else next(words, "")):
            return word
    return None
