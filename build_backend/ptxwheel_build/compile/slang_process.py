"""A script that compiles one shader with the library in Slang's wheel, which has no slangc.

Its arguments are that library, the file to write, and slangc's. It prints JSON. Each compile has a process of
its own, since the library is not for threads, may crash, and must not remember the shader before.
"""

import ctypes
import json
import sys
from pathlib import Path
from typing import Any

_BLOB_POINTER, _BLOB_SIZE = 3, 4  # places in ISlangBlob's table of methods


def _contents(blob: ctypes.c_void_p) -> bytes:
    methods = ctypes.cast(blob, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    method = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)
    return ctypes.string_at(method(methods[_BLOB_POINTER])(blob), method(methods[_BLOB_SIZE])(blob))


def _compile(library: str, output: str, arguments: list[str]) -> dict[str, Any]:
    # Slang asks for its optimiser by name alone, and Windows does not look for that beside the library.
    for optimiser in Path(library).parent.glob("slang-glslang.dll"):
        ctypes.CDLL(str(optimiser))
    slang = ctypes.CDLL(library)
    slang.spCreateSession.restype = slang.spCreateCompileRequest.restype = ctypes.c_void_p
    slang.spGetDiagnosticOutput.restype = slang.spGetDependencyFilePath.restype = ctypes.c_char_p
    session = ctypes.c_void_p(slang.spCreateSession(None))
    request = ctypes.c_void_p(slang.spCreateCompileRequest(session))
    words = (ctypes.c_char_p * len(arguments))(*(word.encode() for word in arguments))
    blob = ctypes.c_void_p()
    failed = (
        slang.spProcessCommandLineArguments(request, words, len(words)) < 0
        or slang.spCompile(request) < 0
        or slang.spGetTargetCodeBlob(request, 0, ctypes.byref(blob)) < 0
    )
    files = []
    if not failed:
        with open(output, "wb") as file:
            file.write(_contents(blob))
        for index in range(slang.spGetDependencyFileCount(request)):
            files.append(slang.spGetDependencyFilePath(request, index).decode())
    log = (slang.spGetDiagnosticOutput(request) or b"").decode(errors="replace")
    return {"failed": failed, "log": log, "files": files}


if __name__ == "__main__":
    print("\n" + json.dumps(_compile(sys.argv[1], sys.argv[2], sys.argv[3:])), flush=True)
