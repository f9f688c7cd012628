"""Keeps `torch.compile`'s disk caches from serving a graph that was traced through other code.

torch keys them by a graph's text, in which an operator is only a name. What it writes, the shapes of its
results and its backward pass are all traced into the cached code, and none of them is in the key.

torch's settings belong to one thread, so these functions are called while the operator is being traced.
"""

import hashlib
import importlib
import inspect
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def _digest(sources: Iterable[bytes]) -> str:
    """Code whose source cannot be read gets a digest that no other process has."""
    text = b"\0".join(sources)
    return hashlib.sha256(text).hexdigest() if text else uuid.uuid4().hex


# All of ours that a compiler traces: the operators, and the layouts that they take from fattn.
_PACKAGE = Path(__file__).parents[2]
_OWN_DIGEST = _digest(
    path.read_bytes() for folder in ("torch", "fattn") for path in sorted((_PACKAGE / folder).rglob("*.py"))
)


def source_digest(function: Callable[..., Any]) -> str:
    """Of the whole file that defines a function."""
    try:
        lines, _ = inspect.findsource(inspect.unwrap(getattr(function, "func", function)))
    except (OSError, TypeError):
        lines = []
    return _digest(line.encode() for line in lines)


def add_to_keys(name: str, definition: str) -> None:
    """Put ptxwheel's own code in the keys, and with it the definition of an operator that is not ours."""
    config: Any = importlib.import_module("torch._inductor.config")
    entries = {**config.unsafe_marked_cacheable_functions, "ptxwheel": _OWN_DIGEST}
    if not name.startswith("ptxwheel::"):
        entries[name] = definition
    config.unsafe_marked_cacheable_functions = entries


def trace_backward_passes_anew() -> None:
    """For an author's backward pass, which may call any code and read any variable, so no digest covers it.

    Inductor's cache still serves, since its key is the graph that the tracing gives.
    """
    config: Any = importlib.import_module("torch._functorch.config")
    config.enable_autograd_cache = config.enable_remote_autograd_cache = False
