"""Short ways to load the toy kernel in this process, and to see what that did."""

import json
import logging
from importlib import metadata
from types import SimpleNamespace

import pytest

from ptxwheel import load_kernel
from ptxwheel.cli import main

BINDINGS_MAJOR = int(metadata.version("cuda-bindings").split(".")[0])
needs_cuda_12 = pytest.mark.skipif(BINDINGS_MAJOR != 12, reason="needs cuda-bindings 12 and its assemblers")


def load(module="store", arch="8.0", **constants):
    """A new `Kernel` remembers nothing, so each call goes to the cache."""
    return load_kernel("toy", arch=arch).module(module, **constants)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def command(capsys, *words):
    """Run `ptxwheel` in this process."""
    try:
        status = main([str(word) for word in words])
    except SystemExit as stopped:
        status = stopped.code
    output, errors = capsys.readouterr()
    data = json.loads(output) if "--json" in words else None
    return SimpleNamespace(status=status, output=output, errors=errors, data=data)
