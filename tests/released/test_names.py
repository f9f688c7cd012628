"""Every name, parameter and option of the release still works, from where the release had it."""

import ast
import importlib
import inspect
import subprocess
import sys
from collections import defaultdict

import pytest

import ptxwheel
from ptxwheel import _moved, cli
from tests.released.record import HERE, command_options, operator_arguments, parameters_of

_NEEDS = {"ptxwheel.flash_attn": "torch", "ptxwheel.torch": "torch", "ptxwheel.transformers": "transformers"}
_LINES = defaultdict(list)
for line in (HERE / "names.txt").read_text().splitlines():
    _LINES[line.partition(":")[0]].append(line.partition(":")[2])


def _parse(parameters):
    """The positional names, the keyword names, and the source of each default."""
    arguments = ast.parse(f"def f{parameters}: ...").body[0].args
    positional = [each.arg for each in arguments.posonlyargs + arguments.args]
    keywords = [each.arg for each in arguments.args + arguments.kwonlyargs]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {
        each.arg: value for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    }
    defaults = {name: ast.unparse(value) for name, value in defaults.items() if value}
    return positional, keywords, defaults, {"*": arguments.vararg, "**": arguments.kwarg}


def breaks(released, present):
    """The ways in which a call that suited the released parameters may not suit the present ones."""
    (old_order, old_names, old_defaults, old_rest), (order, names, defaults, rest) = map(
        _parse, (released, present)
    )
    found = [f"it lost {star}" for star in rest if old_rest[star] and not rest[star]]
    if order[: len(old_order)] != old_order:
        found.append("its positional parameters changed")
    found += [f"{name} is no keyword" for name in old_names if name not in names and not rest["**"]]
    found += [
        f"{name} has another default"
        for name, value in old_defaults.items()
        if name in names and defaults.get(name) != value
    ]
    known = {*old_order, *old_names, *defaults}
    return found + [
        f"{name} is new and required" for name in dict.fromkeys(order + names) if name not in known
    ]


@pytest.mark.parametrize(
    ("present", "reason"),
    [
        ("(a, b=1, d=0, *, c=2, e=0)", None),
        ("(b, a=1, *, c=2)", "its positional parameters changed"),
        ("(a, b=1)", "c is no keyword"),
        ("(a, b=1, /, *, c=2)", "a is no keyword"),
        ("(a, b=1, *, c=3)", "c has another default"),
        ("(a, b=1, *, c=2, d)", "d is new and required"),
    ],
)
def test_what_counts_as_a_break(present, reason):
    assert breaks("(a, b=1, *, c=2)", present)[:1] == ([reason] if reason else [])


@pytest.mark.parametrize("module_name", _LINES)
def test_names_and_parameters(module_name):
    if module_name in _NEEDS:
        pytest.importorskip(_NEEDS[module_name])
    module, problems = importlib.import_module(module_name), []
    for line in _LINES[module_name]:
        name, bracket, parameters = line.partition("(")
        value = module
        for part in name.split("."):
            value = getattr(value, part, inspect.Parameter.empty)
        if value is inspect.Parameter.empty:
            problems.append(f"{name} is gone")
        elif bracket:
            problems += [f"{name}: {each}" for each in breaks(bracket + parameters, parameters_of(value))]
        if "." not in name and name not in getattr(module, "__all__", [name]):
            problems.append(f"{name} has left __all__")
    assert problems == []


@pytest.mark.parametrize("old", _moved.MOVED)
def test_an_old_path_gives_the_very_module(old):
    assert importlib.import_module(old) is importlib.import_module(_moved.MOVED[old])


def test_submodules_are_attributes_of_the_package():
    program = """
import ptxwheel
assert ptxwheel.kernel.load_kernel is ptxwheel.load_kernel
assert ptxwheel.module.Module and ptxwheel.function.Function and ptxwheel.warming.Warming
assert ptxwheel.arrays.scope_for and ptxwheel.driver.zero and ptxwheel.bundle.read_bundle
assert ptxwheel.errors.Error and ptxwheel.cache.Settings and ptxwheel.targets.Target
assert not hasattr(ptxwheel, "kernels")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_errors_keep_their_base_classes():
    for name, base in {
        "ArgumentError": ValueError,
        "ArgumentTypeError": TypeError,
        "KernelNotFoundError": LookupError,
        "NoDeviceError": ptxwheel.DriverError,
        "TargetError": ValueError,
        "UnsupportedError": NotImplementedError,
    }.items():
        assert issubclass(getattr(ptxwheel, name), base) and issubclass(
            getattr(ptxwheel, name), ptxwheel.Error
        )


def test_options_of_the_command():
    assert set((HERE / "options.txt").read_text().splitlines()) - set(command_options(cli._parser())) == set()


def test_torch_operators():
    pytest.importorskip("torch")
    importlib.import_module("ptxwheel.torch")
    for name, *released in map(str.split, (HERE / "operators.txt").read_text().splitlines()):
        assert operator_arguments(name)[: len(released)] == released
