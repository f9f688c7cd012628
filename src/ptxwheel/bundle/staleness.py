"""Tells whether a bundle built in place, for an editable install, still matches its sources."""

import hashlib
import os
import warnings

from ptxwheel import environment
from ptxwheel.bundle.reader import Bundle
from ptxwheel.errors import BundleError

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError)  # the last: a NUL in a name


def file_digest(path: str | os.PathLike[str]) -> str | None:
    """None for an absent file. A bundle records those that would change the build if they appeared."""
    try:
        with open(path, "rb", buffering=0) as file:
            return hashlib.sha256(file.readall()).hexdigest()
    except _ABSENT:
        return None
    except OSError as error:
        if os.path.isdir(path):  # Windows denies access to it
            return None
        raise _unreadable(path, error) from None


def module_files(folder: str | os.PathLike[str]) -> list[str]:
    """The names of the `.cu` and `.slang` files in a folder, without hidden files."""
    try:
        return sorted(n for n in os.listdir(folder) if n.endswith((".cu", ".slang")) and n[0] != ".")
    except _ABSENT:
        return []
    except OSError as error:
        raise _unreadable(folder, error) from None


def check_fresh(bundle: Bundle) -> None:
    """Compare contents and not modification times, which a checkout or a copy changes."""
    if bundle.sources is None:
        return
    root = os.path.normpath(
        os.path.join(os.path.dirname(os.path.realpath(bundle.path)), bundle.sources["root"])
    )
    changed = [
        *(
            name
            for name, digest in bundle.sources["files"].items()
            if file_digest(f"{root}/{name}") != digest
        ),
        *(
            name
            for name, names in bundle.sources["folders"].items()
            if module_files(f"{root}/{name}") != names
        ),
    ]
    if not changed:
        return
    message = (
        f"The PTX of kernel {bundle.kernel!r} is stale: {_some_of(changed)} changed since it was built. "
        f"Repeat the `pip install -e` that built it, or more quickly run "
        f'`python -m ptxwheel_build "{root}"` from a separate environment that has ptxwheel[build].'
    )
    if not environment.ALLOW_STALE.read():
        raise BundleError(f"{message} PTXWHEEL_ALLOW_STALE=1 loads it as it is.")
    warnings.warn(message, stacklevel=4)


def _unreadable(path: str | os.PathLike[str], error: OSError) -> BundleError:
    return BundleError(f"Cannot read {os.fspath(path)}, a source of a kernel: {error.strerror}.")


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
