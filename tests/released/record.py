"""Records what the released commit offers and writes, for the tests beside this file.

The records change only when there is a new release. Run this with torch and transformers installed:

    python -m tests.released.record
"""

import argparse
import importlib
import inspect
import json
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import zlib
from pathlib import Path

HERE = Path(__file__).parent

_WITH_ALL = (
    "ptxwheel ptxwheel.arrays ptxwheel.assemblers ptxwheel.bundle ptxwheel.cache ptxwheel.driver "
    "ptxwheel.fattn ptxwheel.flash_attn ptxwheel.torch ptxwheel.transformers ptxwheel_build"
)
# Named by the docs, by pickles or by the package's metadata.
_BESIDES = {
    "ptxwheel.cli": ["main"],
    "ptxwheel.errors": ["Error", "ArgumentError", "DriverError"],
    "ptxwheel.function": ["Function"],
    "ptxwheel.kernel": ["Kernel", "load_kernel"],
    "ptxwheel.module": ["Module"],
    "ptxwheel.warming": ["Warming"],
}


def parameters_of(function):
    """Each parameter as `name`, `name=default`, `*` or `/`, as in a `def`."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def _describe(name, value, with_members=True):
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        yield name + (parameters_of(value) if hasattr(value, "__wrapped__") else "")
        return
    is_plain = inspect.isclass(value) and (issubclass(value, Exception) or getattr(value, "_is_protocol", 0))
    yield name + ("" if is_plain else parameters_of(value))
    if inspect.isclass(value) and with_members:
        for member, found in vars(value).items():
            if member == "__call__" or not member.startswith("_"):
                yield from _describe(f"{name}.{member}", getattr(value, member, found), False)


def _names():
    listed = {module: importlib.import_module(module).__all__ for module in _WITH_ALL.split()}
    for module, names in (listed | _BESIDES).items():
        for name in names:
            value = getattr(importlib.import_module(module), name)
            yield from _describe(f"{module}:{name}", value, module in listed)


def command_options(parser, command="ptxwheel"):
    """Each option of each subcommand, such as `ptxwheel cache prune --max-size`."""
    for action in parser._actions:
        yield from (f"{command} {option}" for option in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from command_options(subparser, f"{command} {name}")


def operator_arguments(name):
    import torch

    return [argument.name for argument in getattr(torch.ops.ptxwheel, name).default._schema.arguments]


def _written_files(folder):
    """An installed toy kernel, its cache after one load, and a pickle of it."""
    from ptxwheel import load_kernel
    from tests.loader import toys

    site = folder / "site"
    toys.install(site, toys.MODULES[:2], "8.0")
    with_interface = toys.bundle_bytes(toys.MODULES[:1], "8.0", interface="ptxwheel.fattn:FlashAttention")
    (site / "toys" / "_ptx" / "attention.ptxb").write_bytes(with_interface)
    sys.path.append(str(site))
    os.environ |= {"PTXWHEEL_CACHE_DIR": str(folder / "cache"), "PTXWHEEL_ASSEMBLER": "ptxas"}
    kernel = load_kernel("toy", arch="8.0")
    kernel.module("store", VALUE=42)
    (folder / "kernel.pickle").write_bytes(pickle.dumps(kernel))
    return {
        path.relative_to(folder).as_posix(): textwrap.wrap(zlib.compress(path.read_bytes(), 9).hex(), 100)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def _record():
    from ptxwheel.cli import _parser

    (HERE / "names.txt").write_text("\n".join(_names()) + "\n")
    (HERE / "options.txt").write_text("\n".join(command_options(_parser())) + "\n")
    operators = (
        f"{name} {' '.join(operator_arguments(name))}\n" for name in ("attention", "prepare_mask", "append")
    )
    (HERE / "operators.txt").write_text("".join(operators))
    with tempfile.TemporaryDirectory() as folder:
        (HERE / "files.json").write_text(json.dumps(_written_files(Path(folder)), indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["--in-release"]:
        sys.path.insert(0, str(Path(os.environ["PYTHONPATH"].split(os.pathsep)[0]).parent))  # for its toys
        _record()
    else:
        from benchmarks import released

        with released.checkout() as environment:
            subprocess.run([sys.executable, "-P", __file__, "--in-release"], env=environment, check=True)
