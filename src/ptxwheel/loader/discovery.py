"""Finds the bundles of installed packages, without importing those packages.

Each wheel puts a small registration file beside its package, so listing the folders of `sys.path` finds them
all. Entry points would cost a file read for every installed distribution.
"""

import errno
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ptxwheel.bundle import Bundle, read_bundle
from ptxwheel.bundle.staleness import check_fresh
from ptxwheel.bundle.wheel_paths import FOLDER, REGISTRATION_SUFFIX, SUFFIX, normalize_name
from ptxwheel.errors import ArgumentTypeError, BundleError, KernelNotFoundError

# With one of these, no listing can be trusted: a package that hides another could be the one that is missed.
_EXHAUSTION = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MOST_NAMES_SHOWN = 5


class InstalledKernel(NamedTuple):
    name: str
    package: str
    path: str


class _KernelPackage(NamedTuple):
    """An import package that has bundles."""

    package: str
    distribution: str
    folder: str

    def kernels(self, unreadable: list[str]) -> list[InstalledKernel]:
        return [
            InstalledKernel(filename.removesuffix(SUFFIX), self.package, os.path.join(self.folder, filename))
            for filename in _files_ending(self.folder, SUFFIX, unreadable)
        ]


_OWN = _KernelPackage(
    "ptxwheel", "ptxwheel", os.path.join(os.path.dirname(os.path.dirname(__file__)), FOLDER)
)


def find_bundle(name: str, package: str | None = None) -> Bundle:
    """The bundle of kernel `name`. `package` is an import package or a distribution, and settles a clash."""
    if not isinstance(name, str) or not isinstance(package, str | None):
        raise ArgumentTypeError(f"A kernel and its package are named by str, not {name!r} and {package!r}.")
    unreadable: list[str] = []
    packages = _registered_packages(unreadable) if package is None else _packages_named(package, unreadable)
    kernels = [kernel for each in packages for kernel in each.kernels(unreadable)]
    matches = [kernel for kernel in kernels if kernel.name == name]
    if len(matches) > 1:
        choices = " or ".join(f"package={kernel.package!r}" for kernel in matches)
        raise KernelNotFoundError(f"Several installed packages have a kernel {name!r}. Pass {choices}.")
    if not matches:
        raise _not_found(name, package, kernels, unreadable)
    bundle = read_bundle(matches[0].path)
    if not getattr(sys, "frozen", False):  # a frozen program has left its sources behind
        check_fresh(bundle)
    return bundle


def installed_kernels() -> list[InstalledKernel]:
    """Every registered kernel. No bundle is opened, so a damaged one is listed like the others."""
    return [kernel for each in _registered_packages([]) for kernel in each.kernels([])]


def installed_bundles() -> list[Bundle]:
    """The bundle of every registered kernel, stale or not."""
    return [read_bundle(kernel.path) for kernel in installed_kernels()]


def _registered_packages(unreadable: list[str]) -> Iterator[_KernelPackage]:
    """As with imports, the first copy of a package on `sys.path` hides the others."""
    yield _OWN
    seen = {_OWN.package}
    for folder in dict.fromkeys(sys.path):
        for filename in _files_ending(folder or ".", REGISTRATION_SUFFIX, unreadable):
            path = os.path.abspath(os.path.join(folder, filename))
            try:
                with open(path, "rb") as file:
                    record = json.load(file)
                package = str(record["package"])
                bundles = os.path.join(os.path.dirname(path), record["bundles"])
            # One package's broken install must not hide the kernels of the others.
            except OSError as error:
                _note(error, path, unreadable)
                continue
            except (ValueError, LookupError, TypeError, RecursionError):
                unreadable.append(f"Cannot read {path}: reinstall that package.")
                continue
            if package not in seen:
                seen.add(package)
                yield _KernelPackage(package, filename.removesuffix(REGISTRATION_SUFFIX), bundles)


def _packages_named(package: str, unreadable: list[str]) -> Iterator[_KernelPackage]:
    for each in _registered_packages(unreadable):
        if package == each.package or normalize_name(package) == each.distribution:
            yield each
            return
    # A package that was vendored, or built in place and put on the path, has no registration.
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return
    for folder in (spec and spec.submodule_search_locations) or ():
        yield _KernelPackage(package, package, os.path.join(folder, FOLDER))


def _note(error: OSError, path: str, unreadable: list[str]) -> None:
    if error.errno in _EXHAUSTION:
        remedy = (
            "Free some memory" if error.errno == errno.ENOMEM else "Close some files or raise `ulimit -n`"
        )
        raise BundleError(f"Cannot look for kernels in {path}: {error.strerror}. {remedy}.") from error
    unreadable.append(f"Cannot read {path}: {error.strerror}.")


def _files_ending(folder: str, suffix: str, unreadable: list[str]) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(suffix))
    except (FileNotFoundError, NotADirectoryError, TypeError, ValueError):
        return []  # sys.path may name anything
    except OSError as error:
        _note(error, folder, unreadable)
        return []


def _not_found(
    name: str, package: str | None, kernels: list[InstalledKernel], unreadable: list[str]
) -> KernelNotFoundError:
    message = f"No installed package has a kernel {name!r}."
    if package is not None:
        message = f"Package {package!r} is not installed, or has no kernel {name!r}."
    if kernels:
        import difflib

        nearest = sorted(kernels, key=lambda each: -difflib.SequenceMatcher(None, name, each.name).ratio())
        shown = ", ".join(f"{each.name} (in {each.package})" for each in nearest[:_MOST_NAMES_SHOWN])
        rest = len(nearest) - _MOST_NAMES_SHOWN
        message += f" Found: {shown}{f' and {rest} more' if rest > 0 else ''}."
    if unreadable:
        message += f" {' '.join(unreadable)}"
    return KernelNotFoundError(f"{message} In a source checkout, `pip install -e .` builds the kernels.")
