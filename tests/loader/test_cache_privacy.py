"""A cubin is code: it is never taken from a place that other users can write."""

import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from ptxwheel.cache import Entry, Settings, Slot, upkeep
from tests.support.loading import files_in, load, warnings_in

STRANGER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
levels = pytest.mark.parametrize("level", ["entry", "release", "root"])


def warmed(cache, level):
    load()
    (entry,) = files_in(cache)
    return {"entry": entry, "release": entry.parent, "root": cache}[level]


def test_new_files_are_private_whatever_the_umask(cache):
    os.umask(0)
    entry = warmed(cache, "entry")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (cache, entry.parent, entry)] == [
        0o700,
        0o700,
        0o600,
    ]


@levels
@pytest.mark.parametrize("as_layer", [False, True])
def test_what_anyone_can_write_is_not_loaded(tmp_path, monkeypatch, cache, caplog, level, as_layer):
    path = warmed(cache, level)
    path.chmod(0o777)
    if as_layer:
        monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path / "own"))
        monkeypatch.setenv("PTXWHEEL_CACHE_PATH", str(cache))
    assert load().origin == "jit"
    (warning,) = warnings_in(caplog)
    assert f"other users can write to {path} " in warning


def test_nothing_is_stored_where_anyone_can_write(cache):
    cache.mkdir()
    cache.chmod(0o777)
    assert load().origin == "jit"
    assert list(cache.iterdir()) == []


def test_a_sticky_root_like_tmp_is_safe(cache):
    warmed(cache, "root").chmod(0o1777)
    assert load().origin == "cache"


@needs_root
@levels
def test_what_another_user_owns_is_not_loaded(cache, caplog, level):
    os.chown(warmed(cache, level), STRANGER, -1)
    assert load().origin == "jit"
    assert f"belongs to another user (uid {STRANGER})" in warnings_in(caplog)[0]


@needs_root
@pytest.mark.parametrize("group", [0, STRANGER])
def test_what_a_shared_group_can_write_is_not_loaded(cache, group):
    folder = warmed(cache, "release")
    os.chown(folder, -1, group)
    folder.chmod(0o770)
    assert load().origin == "jit"


@needs_root
def test_a_cache_that_root_baked_serves_other_users(cache, monkeypatch):
    load()
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER)
    assert load().origin == "cache"


@pytest.fixture
def shared_root(monkeypatch):
    """A sticky root that every user can reach, which pytest's own folders are not."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.setenv("PTXWHEEL_CACHE_DIR", folder)
        yield Path(folder)


@contextmanager
def as_user(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


ENTRY = Entry(b"code", "ptxas", (12, 9))


def slot():
    names = {"distribution": "toys", "release": "1.0", "module": "store", "machine": "sm_80"}
    return Slot(Settings.from_environment(), **names, key=bytes(32))


@needs_root
@pytest.mark.parametrize("first", [0, STRANGER + 1])
def test_each_user_of_a_sticky_root_has_a_cache_of_their_own(shared_root, caplog, first):
    with as_user(first):
        assert slot().store(ENTRY._replace(cubin=b"theirs"))
    with as_user(STRANGER):
        assert list(slot().entries()) == []
        assert slot().store(ENTRY)
        assert list(slot().entries()) == [ENTRY]
        assert upkeep.clear(shared_root)[::2] == (1, [])
        assert slot().store(ENTRY)
    theirs = next(path for path in files_in(shared_root) if path.stat().st_uid == first)
    theirs.unlink()
    theirs.parent.rmdir()
    with as_user(STRANGER):
        assert list(slot().entries()) == [ENTRY], "it stays a hit once the other user has left"
    assert warnings_in(caplog) == []


@needs_root
def test_what_root_baked_into_a_sticky_root_serves_other_users(shared_root):
    slot().store(ENTRY)
    for path in shared_root.rglob("*"):
        path.chmod(0o755)
    with as_user(STRANGER):
        assert list(slot().entries()) == [ENTRY]
