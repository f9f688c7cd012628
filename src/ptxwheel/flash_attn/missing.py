"""The errors for the parts of flash-attn that ptxwheel lacks.

Libraries probe for them with `find_spec` and `hasattr`, which must just answer no. An `import` statement
would replace such an answer with Python's own message, so these functions look at who is asking.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

_CONTENTS = "It has flash-attn's attention, padding, rotary embedding, cross entropy and collectives."


def is_import(caller: FrameType) -> bool:
    """Whether a finder, called from this frame, was asked in order to import the module."""
    return caller.f_back is not None and caller.f_back.f_code.co_name == "_find_and_load_unlocked"


def module_error(name: str) -> ModuleNotFoundError:
    if name.startswith("flash_attn.cute"):
        remedy = "Install flash-attn-4, which ptxwheel leaves as it is"
    elif name.startswith("flash_attn_3"):
        remedy = "Install FlashAttention-3 and use `ptxwheel run --flash-attn 2`, which leaves it as it is"
    else:
        remedy = (
            "Turn off the option that asks for this module, or install the real flash-attn and use "
            "`ptxwheel run`, which takes such modules from there"
        )
    message = f"No module named {name!r}: ptxwheel stands in for flash-attn. {_CONTENTS} {remedy}."
    return ModuleNotFoundError(message, name=name)


def attribute_error(module: str, name: str, caller: FrameType) -> Exception:
    message = (
        f"{module} has no {name!r}: ptxwheel stands in for flash-attn. {_CONTENTS} "
        "Turn off the option that asks for this name, or run the program on the real flash-attn."
    )
    if not name.startswith("__"):
        from opcode import opname

        if opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":
            return ImportError(message, name=module)
    return AttributeError(message)


def attributes_of(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        raise attribute_error(module, name, sys._getframe(1))

    return refuse
