"""What an entry holds, where it lies, and what becomes of a damaged one."""

import hashlib
import os
import re
import shutil
import struct

import pytest

from ptxwheel.cache import Entry, entry
from tests.support import toys
from tests.support.loading import files_in, load, warnings_in
from tests.support.processes import load_afresh

# An entry of format 1, with a stand-in for its cubin. tests/released has whole ones.
FROZEN_BYTES = bytes.fromhex(
    "505458574355424e010000007969848aa46e1e29f5adf34c4b4c18975e082bf8035f540258e2b64a2e0ace3ebaade2a7"
    "946dc9581d6ab453cdc9a6862154767bcf5f164ddfaa36de12f2ce57270000007b22617373656d626c6572223a202270"
    "74786173222c202263756461223a205b31322c20395d7d66726f7a656e20637562696e"
)


def test_an_entry_is_laid_out_as_documented(cache):
    cubin = load().cubin
    (path,) = files_in(cache)
    data = path.read_bytes()
    magic, version, checksum, key, record_size = struct.unpack_from("<8sI32s32sI", data)
    assert (magic, version, checksum) == (b"PTXWCUBN", 1, hashlib.sha256(data[44:]).digest())
    assert path.name == f"store-sm_80-{key[:16].hex()}.ptxcubin"
    assert re.fullmatch(rb'{"assembler": "nvjitlink", "cuda": \[1\d, \d]}', data[80 : 80 + record_size])
    assert data[80 + record_size :] == cubin


def _flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGE = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:50],
    "cut short": lambda data: data[:-1],
    "zeroed": lambda data: bytes(len(data)),
    "zeroed at the end": lambda data: data[:200].ljust(len(data), b"\0"),
    "one byte off": lambda data: _flipped(data, len(data) // 2),
    "one byte more": lambda data: data + b"\0",
    "a later format": lambda data: data[:8] + struct.pack("<I", 2) + data[12:],
    "another key": lambda data: entry.encode(bytes(32), Entry(b"wrong", "ptxas", (12, 9))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache, caplog, damage):
    sound = load().cubin
    (path,) = files_in(cache)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [(each.origin, each.cubin) for each in (load(), load())] == [("jit", sound), ("cache", sound)]
    assert (files_in(cache), warnings_in(caplog)) == ([path], [])


def test_no_byte_of_an_entry_goes_unchecked():
    key = FROZEN_BYTES[44:76]
    assert entry.decode(key, FROZEN_BYTES) == (b"frozen cubin", "ptxas", (12, 9))
    for at in range(len(FROZEN_BYTES)):
        for damaged in (FROZEN_BYTES[:at], _flipped(FROZEN_BYTES, at)):
            with pytest.raises(entry.DamagedEntryError):
                entry.decode(key, damaged)


@pytest.mark.parametrize(
    ("cuda", "cubin"),
    [(b"[1e521, 1]", b"code"), (b"[" * 5000, b"code"), (b"[12, 9]", b"")],
    ids=["an infinite release", "deep nesting", "no code"],
)
def test_nonsense_under_a_right_checksum_is_damage_too(cuda, cubin):
    record, key = b'{"assembler": "ptxas", "cuda": %s}' % cuda, bytes(32)
    body = key + struct.pack("<I", len(record)) + record + cubin
    with pytest.raises(entry.DamagedEntryError):
        entry.decode(key, FROZEN_BYTES[:12] + hashlib.sha256(body).digest() + body)


def _huge(path):
    path.touch()
    os.truncate(path, 1 << 36)


@pytest.mark.parametrize(
    "make",
    [os.mkfifo, os.mkdir, _huge, lambda path: os.symlink(path, path), lambda path: os.symlink("gone", path)],
)
def test_something_else_in_an_entrys_place_does_not_stop_a_load(cache, make):
    sound = load().cubin
    (path,) = files_in(cache)
    path.unlink()
    make(path)
    assert load().cubin == sound


def test_odd_names_work_and_stay_legal_on_windows(tmp_path, monkeypatch, site):
    root = tmp_path / "é 缓存"
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", f"{root}/")
    names = ["m" * 299 + "a", "m" * 299 + "b", "../NUL.x:<é>?"]
    modules = [toys.module(name, toys.storing(index)) for index, name in enumerate(names)]
    toys.install(site, modules, release="1!2.0+cu12")
    assert [load(name).origin for name in names * 2] == ["jit"] * 3 + ["cache"] * 3
    for path in files_in(root):
        assert re.fullmatch(
            r"[\w.-]{1,54}/[\w-]{1,82}\.ptxcubin", path.relative_to(root).as_posix(), re.ASCII
        )


def test_two_releases_keep_apart(site, cache):
    origins = []
    for release in ["1.0+a", "1.0_a", "1.0+a", "1.0_a"]:
        toys.install(site, release=release)
        origins.append(load().origin)
    assert origins == ["jit", "jit", "cache", "cache"]
    assert len({path.parent for path in files_in(cache)}) == 2


def test_changed_ptx_under_the_same_release_is_a_miss(site):
    before = load("other")
    toys.install(site, [toys.module("other", toys.storing(4321))])
    assert load("other").cubin != before.cubin


def test_the_key_has_no_path_or_time_in_it(tmp_path, monkeypatch, site, cache):
    load()
    monkeypatch.syspath_prepend(shutil.move(site, tmp_path / "moved site"))
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(shutil.move(cache, tmp_path / "moved cache")))
    os.utime(files_in(tmp_path / "moved cache")[0], (0, 0))
    assert load().origin == "cache"


def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PTXWHEEL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert load_afresh().origin == "jit"
    (path,) = files_in(tmp_path / "xdg")
    assert path.parent.parent == tmp_path / "xdg" / "ptxwheel"
    assert path.parent.name.startswith("toys-1.0-")


def test_read_only_layers_hit_and_are_never_written(tmp_path, monkeypatch, cache):
    load(), load("other")
    layer = cache.rename(tmp_path / "layer")
    other, store = files_in(layer)
    other.write_bytes(b"damaged")
    os.utime(store, (0, 0))
    monkeypatch.setenv("PTXWHEEL_CACHE_PATH", os.pathsep.join([str(tmp_path / "absent"), "", str(layer)]))
    assert load().origin == "cache"
    assert not cache.exists()
    assert [load("other").origin, load("other").origin] == ["jit", "cache"]
    assert (files_in(layer), other.read_bytes(), store.stat().st_mtime) == ([other, store], b"damaged", 0)
