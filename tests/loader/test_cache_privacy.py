"""A cubin is code: it is never taken from a place that other users can write."""

import os
import stat

import pytest

from tests.loader.helpers import files_in, load, warnings_in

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
