"""A program that loads one module and prints what happened. `processes.py` starts it."""

import hashlib
import json
import logging
import sys
import time

import platformdirs  # noqa: F401  Imports are not timed.

from ptxwheel import Error, load_kernel


class Recorder(logging.Handler):
    def emit(self, record):
        if record.levelno >= logging.WARNING:
            result["warnings"].append(record.getMessage())
        elif hasattr(record, "assembler"):
            result["assembler"] = record.assembler


request = json.loads(sys.argv[1])
result = {"warnings": [], "error": None}
logging.getLogger("ptxwheel").addHandler(Recorder())
logging.getLogger("ptxwheel").setLevel(logging.INFO)
print("ready", flush=True)
sys.stdin.read()
try:
    kernel = load_kernel(request["kernel"], arch=request["arch"])
    started = time.perf_counter()
    module = kernel.module(request["module"])
    result["seconds"] = time.perf_counter() - started
    result["origin"] = module.origin
    result["digest"] = module.cubin and hashlib.sha256(module.cubin).hexdigest()
except Error as error:
    result["error"] = f"{type(error).__name__}: {error}"
result["imported"] = sorted(sys.modules)
print(json.dumps(result))
