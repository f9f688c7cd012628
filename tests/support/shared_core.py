"""Lets tests that start with an empty cache, and their child processes, find the CPU device's core."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

from ptxwheel.cpu import library


@functools.cache
def share_core():
    """Copy the core, and nothing else, into a read-only cache of its own."""
    library.core()
    entry, layer = library.core_slot().path, tempfile.TemporaryDirectory(prefix="ptxwheel-core-")
    if entry and entry.exists():
        folder = Path(layer.name, entry.parent.name)
        folder.mkdir(mode=0o700)
        shutil.copy(entry, folder)
        os.environ["PTXWHEEL_CACHE_PATH"] = layer.name
    return layer
