"""Sorts a module's options, which may be spelt as for nvcc, between the compiler and the assembler."""

import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ptxwheel.bundle.assembler_options import first_unknown_option

_TAKE_A_VALUE = (
    r"-[DU]|--?((un)?define-macro|Xptxas|ptxas-options|Xcompiler|compiler-options|Xcudafe|maxrregcount|std|diag-suppress"
    r"|ftz|fmad|prec-div|prec-sqrt)"
)
# The build does these anyway, and a compiler refuses to be told twice.
_IMPLIED = r"-O[23]|--?(expt-)?extended-lambda|--?expt-relaxed-constexpr|--?device-int128|--?ptx"
_REFUSED = {
    r"--?(arch|gpu-architecture|gencode|generate-code|code)\b.*": "Targets come from arch_matrix.toml",
    r"-I.*|--?(include-path|isystem)\b.*": "List folders under `include`, so that their files are tracked",
    r"--?(include|pre-include)\b.*": "Write an #include in the source, so that the file is tracked",
    r"--?(rdc|relocatable-device-code)(=true)?|-dc|--device-c|-dlto|--dlink-time-opt|--?optix-ir": (
        'List the files to be linked in the module\'s `source`, as in source = ["a.cu", "b.cu"]'
    ),
    r"-G|--device-debug": "Use -lineinfo",
    r"--?(ccbin|compiler-bindir)\b.*": "Name the host compiler with the variable NVCC_CCBIN",
    r"-[cEo]|-M[DMFPT]*|--?(compile|preprocess|cubin|fatbin|cuda|lib|link|run|dlink|shared|dryrun|version)": (
        "The build asks for PTX, and nothing else"
    ),
    r"-[lL](?!ineinfo$).*|--?(library|Xlinker|Xnvlink)\b.*": "A PTX wheel links no library",
    r"--?(pch|create-pch|use-pch|time|fdevice-time-trace|optf|options-file|keep|output-file|o=).*": (
        "It would read or write untracked files"
    ),
}
_SLANG_TAKE_A_VALUE = r"-(D|fp-mode|denorm-mode-fp(16|32|64)|capability|warnings-(as-errors|disable)|std)"
_SLANG_FLAGS = r"-O[0-3]|-[DW].+|-matrix-layout-(row|column)-major|-experimental-feature"


class Options(NamedTuple):
    compiler: tuple[str, ...] = ()
    assembler: tuple[str, ...] = ()
    """Recorded in the bundle, and used again on the user's machine."""


def sort_options(items: Iterable[str], compiler_name: str = "nvrtc") -> Options:
    """Raises ValueError, with the remedy, for an option that a PTX wheel cannot honour."""
    compiler, assembler = [], []
    for option in _joined(word for item in items for word in _words(item)):
        for pattern, remedy in _REFUSED.items():
            if re.fullmatch(pattern, option):
                raise ValueError(f"{option} cannot be used. {remedy}.")
        if match := re.fullmatch(r"--?(?:Xcompiler|compiler-options)=(.*)", option):
            _check_host_options(option, match[1], compiler_name)
        if match := re.fullmatch(r"--?(?:Xptxas|ptxas-options)=(.*)", option):
            assembler += [part for part in match[1].split(",") if part not in ("", "-v", "--verbose")]
        elif match := re.fullmatch(r"--?maxrregcount=(.*)", option):
            assembler.append(f"--maxrregcount={match[1]}")
        elif match := re.fullmatch(r"(?:-([DU])=?|--?(un)?define-macro=)(.*)", option):
            flag = "-U" if match[1] == "U" or match[2] else "-D"
            compiler += [flag + macro for macro in _macros(match[3])]
        elif option in ("-lineinfo", "--generate-line-info"):
            compiler.append("-lineinfo")
            assembler.append("-lineinfo")
        elif not re.fullmatch(_IMPLIED, option):
            compiler.append(option)
    if (unknown := first_unknown_option(assembler)) is not None:
        raise ValueError(
            f"-Xptxas={unknown} cannot be used. The assembler runs on the user's machine, and takes "
            "only options that tune code or warnings, such as -O2, -dlcm=cg or --maxrregcount=64."
        )
    return Options(tuple(compiler), tuple(assembler))


def slang_options(items: Iterable[str]) -> Options:
    """Raises ValueError for an option that is not known to leave the target, layout and files alone."""
    options = []
    words = (word for item in items for word in _words(item))
    for word in words:
        option = f"{word} {next(words, '')}" if re.fullmatch(_SLANG_TAKE_A_VALUE, word) else word
        if not re.fullmatch(rf"(?:{_SLANG_TAKE_A_VALUE}) \S+|{_SLANG_FLAGS}", option):
            raise ValueError(
                f"{option.strip()} cannot be used. A shader takes slangc's -O0 to -O3, -D, -W, -fp-mode, "
                "-denorm-mode-*, -matrix-layout-*, -capability, -warnings-*, -std and -experimental-feature."
            )
        options += option.split(" ", 1) if option != word else [word]
    return Options(tuple(options))


def _words(item: str) -> list[str]:
    """As a shell would split them, except that a comma stays escaped."""
    return shlex.split(item.replace("\\,", "\\\\,"))


def _macros(value: str) -> list[str]:
    """nvcc reads `A=1,B=2` as two macros. What cannot be such a list, as `T=pair<int,int>` cannot, is one."""
    parts = re.split(r"(?<!\\),", value)
    if not all(re.fullmatch(r"[A-Za-z_]\w*(=.*)?", part) for part in parts):
        parts = [value]
    return [re.sub(r"\\+,", ",", part) for part in parts]


def _check_host_options(option: str, value: str, compiler_name: str) -> None:
    if compiler_name != "nvcc":
        raise ValueError(f'{option} cannot be used. There is no host compiler without `compiler = "nvcc"`.')
    if re.search(r"(^|[, ])(-[IiMo]|@|--sysroot|--include)", value):
        raise ValueError(f"{option} cannot be used. Name headers with `include`, `headers` or an #include.")


def _joined(words: Iterator[str]) -> Iterator[str]:
    """NVRTC wants an option and its value in one word."""
    for word in words:
        if not re.fullmatch(_TAKE_A_VALUE, word):
            yield word
        elif (value := next(words, None)) is None:
            raise ValueError(f"{word} needs a value after it.")
        else:
            yield f"{word}{value}" if word in ("-D", "-U") else f"{word}={value}"
