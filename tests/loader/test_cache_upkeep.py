"""The size bound, and what clean-up may touch."""

import os
import time

import pytest

import ptxwheel
from ptxwheel.cache import Settings, names, upkeep
from ptxwheel.sizes import parse_size
from tests.support import toys
from tests.support.loading import files_in, load

HOUR = 3600


def age(path, hours):
    os.utime(path, (time.time() - hours * HOUR,) * 2)


def stored(cache, hours_ago, **constants):
    before = set(files_in(cache))
    load(**constants)
    (path,) = set(files_in(cache)) - before
    age(path, hours_ago)
    return path


def test_the_least_recently_used_go_first_in_any_release(site, cache, monkeypatch):
    toys.install(site, release="0.9")
    old_release = stored(cache, 3)
    toys.install(site, release="1.0")
    oldest_but_used, unused, recent = (stored(cache, hours, VALUE=hours) for hours in (9, 5, 1))
    assert load(VALUE=9).origin == "cache"
    monkeypatch.setenv("PTXWHEEL_CACHE_SIZE", str(int(3.5 * recent.stat().st_size)))
    newest = stored(cache, 0, VALUE=100)
    assert files_in(cache) == sorted([oldest_but_used, recent, newest])
    assert not unused.exists() and not old_release.parent.exists()


def test_a_hit_evicts_nothing(cache, monkeypatch):
    kept = [stored(cache, 5, VALUE=value) for value in (1, 2)]
    monkeypatch.setenv("PTXWHEEL_CACHE_SIZE", "1")
    assert load(VALUE=1).origin == "cache"
    assert files_in(cache) == sorted(kept)


def test_a_limit_of_zero_keeps_nothing_and_still_loads(cache, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_CACHE_SIZE", "0")
    assert [load().origin, load().origin, files_in(cache)] == ["jit", "jit", []]


def test_what_killed_processes_left_goes_once_it_is_old(cache):
    entry = stored(cache, 0)
    old_lock, old, in_use = names.lock_path(entry), names.temporary_path(entry), names.temporary_path(entry)
    for path, hours in ((old_lock, 2), (old, 2), (in_use, 0)):
        path.touch()
        age(path, hours)
    other = stored(cache, 0, VALUE=1)
    assert files_in(cache) == sorted([entry, other, in_use])


@pytest.mark.parametrize("clean", [upkeep.clear, lambda root: upkeep.prune(root, 0)])
def test_a_cache_pointed_at_a_home_folder_loses_only_our_entries(tmp_path, cache, clean):
    entry = stored(cache, 5)
    elsewhere = tmp_path / "elsewhere" / entry.name
    theirs = [
        cache / "thesis.tex",
        cache / entry.name,
        cache / "backup" / entry.name,
        cache / "backup" / entry.parent.name / entry.name,
        cache / "photos-2024-deadbeef" / "kernel.cubin",
        entry.parent / "notes.tmp",
        entry.parent / "uv.lock",
        elsewhere,
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("theirs")
        age(path, 1000)
    (cache / "linked-1.0-00000000").symlink_to(elsewhere.parent)
    (cache / "empty-1.0-00000000").mkdir()
    assert clean(cache).files == 1
    assert not entry.exists()
    assert all(path.exists() for path in [*theirs, cache / "empty-1.0-00000000"])


def test_a_misspelt_variable_is_reported(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_CACHE_MAXSIZE", "1G")
    (problem,) = Settings.from_environment().problems
    assert "PTXWHEEL_CACHE_MAXSIZE is ignored" in problem and "PTXWHEEL_CACHE_SIZE" in problem


def test_a_folder_may_be_set_as_cmd_does(monkeypatch, tmp_path):
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", f'"{tmp_path}" ')
    assert Settings.from_environment().root == tmp_path


def test_the_default_bound_is_one_gibibyte():
    assert Settings.from_environment().size_limit == 2**30


@pytest.mark.parametrize(
    ("text", "size"), [("1000", 1000), ("512M", 512 << 20), (" 2.5 GiB ", 5 << 29), ("1kb", 1000)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1e9", "G", "1,5G", "inf", "2.5"])
def test_what_is_no_size(text):
    with pytest.raises(ptxwheel.ArgumentError, match="write it like"):
        parse_size(text)


@pytest.mark.parametrize("linked", ["folder", "entry"])
def test_nothing_is_kept_behind_a_link_where_clean_up_would_miss_it(tmp_path, cache, linked):
    entry = stored(cache, 0)
    link, elsewhere = entry.parent if linked == "folder" else entry, tmp_path / "elsewhere"
    link.rename(elsewhere)
    link.symlink_to(elsewhere)
    assert [load().origin, load().origin] == ["jit", "cache"]
    assert upkeep.clear(cache).files == 1
    assert load().origin == "jit"
    assert elsewhere.is_file() or len(files_in(elsewhere)) == 1


def test_a_layer_may_be_made_of_links(tmp_path, cache, monkeypatch):
    folder = stored(cache, 0).parent
    (layer := tmp_path / "layer").mkdir()
    (layer / folder.name).symlink_to(folder.rename(tmp_path / "elsewhere"))
    monkeypatch.setenv("PTXWHEEL_CACHE_PATH", str(layer))
    assert load().origin == "cache"
