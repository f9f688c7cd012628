"""Checks who may have written a file. A cubin is code, so only this user's and root's are loaded.

On Windows nothing is checked: the default root inherits the profile's private access list.
"""

import os
import stat
import sys
from pathlib import Path


class SharedPlaceError(OSError):
    """Another user can write to a cache file or folder."""


def _is_personal_group(group_id: int, user_id: int) -> bool:
    """Whether this is the one-member group that many systems give each user, along with umask 002."""
    if sys.platform == "win32":
        return False
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(user_id), grp.getgrgid(group_id)
    except KeyError:
        return False
    # Containers commonly run ordinary users in root's group.
    personal = group_id != 0 and group_id == user.pw_gid and group.gr_name == user.pw_name
    return personal and set(group.gr_mem) <= {user.pw_name}


def require_private(path: Path, status: os.stat_result, *, allow_sticky: bool = False) -> None:
    if sys.platform == "win32":
        return
    if status.st_uid not in (0, os.geteuid()):
        raise SharedPlaceError(f"{path} belongs to another user (uid {status.st_uid})")
    if allow_sticky and status.st_mode & stat.S_ISVTX:  # like /tmp, where nobody can replace our folders
        return
    if status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_personal_group(status.st_gid, status.st_uid)
    ):
        raise SharedPlaceError(f"other users can write to {path} (`chmod go-w` stops that)")


def user_id() -> int:
    return 0 if sys.platform == "win32" else os.geteuid()


def is_another_users(folder: Path, status: os.stat_result) -> bool:
    """Whether this is another user's folder in a root that users share, such as /tmp."""
    return status.st_uid != user_id() and bool(folder.parent.stat().st_mode & stat.S_ISVTX)


def require_private_root(root: Path) -> None:
    require_private(root, root.stat(), allow_sticky=True)


def require_private_folder(folder: Path) -> None:
    """Check a release's folder and the root above it."""
    require_private(folder, folder.stat())
    require_private_root(folder.parent)


def make_private_folder(folder: Path) -> None:
    """Make a release's folder, and the root above it, for this user alone."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    require_private_root(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    require_private(folder, folder.stat())
