"""Makes cache keys. Each device says what goes into its own, through `ModuleSource.slot`."""

import functools
import hashlib
import json
import os
import sys
from types import ModuleType

from ptxwheel.cache.entry import FORMAT_VERSION


def make_key(**content: object) -> bytes:
    """Digest everything that decides a cubin's code."""
    return hashlib.sha256(json.dumps([FORMAT_VERSION, content], sort_keys=True).encode()).digest()


@functools.cache
def code_digest(package: ModuleType) -> str:
    """For a key: it changes with the code of one of our packages, which took part in making the entry."""
    if getattr(sys, "frozen", False):  # the code is inside the program
        status = os.stat(sys.executable)
        return f"{status.st_size}-{status.st_mtime_ns}"
    digest = hashlib.sha256()
    for entry in sorted(os.scandir(package.__path__[0]), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            with open(entry, "rb", buffering=0) as file:
                digest.update(file.readall())
    return digest.hexdigest()
