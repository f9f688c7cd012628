"""The bundle: one file that holds a kernel's manifest and compressed PTX for every target.

The build backend writes it and the loader reads it. docs/internals/formats.md describes the bytes.
"""

from ptxwheel.bundle.manifest import Constant, Field, FunctionInfo, ModuleInfo, SourceParameter
from ptxwheel.bundle.reader import Bundle, read_bundle, read_wheel

__all__ = [
    "Bundle",
    "Constant",
    "Field",
    "FunctionInfo",
    "ModuleInfo",
    "SourceParameter",
    "read_bundle",
    "read_wheel",
]
