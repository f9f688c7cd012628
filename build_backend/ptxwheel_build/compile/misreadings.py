"""Refuses a source that would compile without complaint, but not to what its author meant."""

import re
from collections.abc import Mapping

from ptxwheel_build.compile.compiler import Compiler, Rejected, Request, written_bytes
from ptxwheel_build.config.text import UNKNOWN_LETTER, not_unicode
from ptxwheel_build.errors import BuildError

_MARK = "ptxwheel_after_a_constant"


def refuse_unknown_letters(preprocessed: str, files: Mapping[str, str]) -> None:
    """The preprocessor has dropped the comments, in which such letters do no harm."""
    if UNKNOWN_LETTER.encode() in written_bytes(preprocessed):
        raise not_unicode([name for name, text in files.items() if UNKNOWN_LETTER in text])


def refuse_tested_constant(name: str, preprocessed: str, compiler: Compiler, request: Request) -> None:
    """To the preprocessor a constant's name is undefined, and so 0.

    It runs again with the name defined as itself and a second word. `#if` then fails, and `#ifdef` gives
    other code. That is allowed where it only chooses between a define and PTXWHEEL_CONSTANT.
    """
    try:
        marked = compiler.preprocess(request._replace(options=(*request.options, f"-D{name}={name} {_MARK}")))
    except Rejected:
        pass
    else:
        plain, other, use = _bare(preprocessed), _bare(marked), f'PTXWHEEL_CONSTANT_""{name}"'
        if plain == other or plain.count(use) > other.count(use):
            return
    raise BuildError(
        f"An #if or #ifdef tests {name}, which is under [constants] and so has no value until the module is "
        f"loaded. Write `if (PTXWHEEL_CONSTANT({name}))`, or move {name} to `defines` or `variants`."
    )


def _bare(preprocessed: str) -> str:
    """Without line markers, spaces and the second word, which may also be inside a string."""
    return "".join(re.sub(r"\n#(?:line)? \d.*", "", preprocessed).replace(_MARK, "").split())
