"""A cache that cannot be read or written never fails a load."""

import errno
import fcntl
import functools
import os
import shlex
import subprocess

import pytest

from ptxwheel.cache import locks, slot
from tests.support.loading import files_in, load, warnings_in
from tests.support.processes import load_afresh

STEPS = [
    *((os, name) for name in ("stat", "fstat", "open", "mkdir", "replace", "unlink", "scandir", "utime")),
    (fcntl, "flock"),
]
ERRORS = [errno.ESTALE, errno.EBUSY, errno.EACCES, errno.EROFS, errno.ENOSPC]


class Faults:
    """Counts the calls on a cache's files, and fails those for which `when(index, name)` holds."""

    def __init__(self, patch, root, code, when):
        self.steps = []
        self._root, self._code, self._when = str(root), code, when
        for owner, name in STEPS:
            patch.setattr(owner, name, functools.partial(self._step, name, getattr(owner, name)))

    def _step(self, name, real, subject, *arguments, **keywords):
        path = os.readlink(f"/proc/self/fd/{subject}") if isinstance(subject, int) else str(subject)
        if path.startswith(self._root):
            self.steps.append(name)
            if self._when(len(self.steps) - 1, name):
                raise OSError(self._code, os.strerror(self._code), path)
        return real(subject, *arguments, **keywords)


def load_with_faults(root, caplog, code=0, when=lambda index, name: False):
    caplog.clear()
    slot._warnings.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PTXWHEEL_CACHE_DIR", str(root))
        patch.setattr(locks.time, "sleep", lambda _: pytest.fail("a fault was mistaken for a held lock"))
        faults = Faults(patch, root, code, when)
        return load(), faults.steps


@pytest.mark.parametrize("code", ERRORS, ids=errno.errorcode.get)
def test_a_fault_at_any_one_step_of_a_first_load(tmp_path, caplog, code):
    sound, steps = load_with_faults(tmp_path / "sound", caplog)
    assert {"mkdir", "open", "flock", "replace", "scandir"} <= set(steps)
    for failing in range(len(steps)):
        root = tmp_path / f"root {failing}"
        module, _ = load_with_faults(root, caplog, code, lambda index, _, failing=failing: index == failing)
        assert module.cubin == sound.cubin
        left = [path for path in files_in(root) if path.suffix != ".lock"]
        assert len(warnings_in(caplog)) in ((0, 1) if left else (1,))
        assert [path.name for path in left] in ([], [files_in(tmp_path / "sound")[0].name])


@pytest.mark.parametrize("failing", [name for _, name in STEPS])
@pytest.mark.parametrize("code", ERRORS[:3], ids=errno.errorcode.get)
def test_a_call_that_always_fails(cache, caplog, code, failing):
    for _ in ("cold", "warm, where the first load could store"):
        module, _ = load_with_faults(cache, caplog, code, lambda _, name: name == failing)
        assert module.cubin.startswith(b"\x7fELF")
        assert len(warnings_in(caplog)) <= 1
        assert not list(cache.rglob("*.tmp"))


def test_a_fault_at_any_one_step_of_a_hit(cache, caplog):
    sound = load().cubin
    os.utime(files_in(cache)[0], (0, 0))
    _, steps = load_with_faults(cache, caplog)
    assert steps == ["stat"] * 4 + ["open", "fstat", "utime"], "a hit takes no lock and lists no folder"
    for failing in range(len(steps)):
        os.utime(files_in(cache)[0], (0, 0))
        module, _ = load_with_faults(cache, caplog, errno.ESTALE, lambda index, _, at=failing: index == at)
        assert module.cubin == sound


def test_a_file_system_without_locks_still_caches(cache, caplog):
    load_with_faults(cache, caplog, errno.ENOLCK, lambda _, name: name == "flock")
    assert (load().origin, len(files_in(cache)), warnings_in(caplog)) == ("cache", 1, [])


def test_a_folder_cleared_away_during_a_store_is_made_again(cache, caplog):
    def clear_once(_, name):
        if name == "replace" and not cleared:
            cleared.extend(files_in(cache))
            for path in cleared:
                path.unlink()

    cleared = []
    load_with_faults(cache, caplog, when=clear_once)
    assert cleared and load().origin == "cache" and warnings_in(caplog) == []


def test_many_modules_share_one_warning(cache, caplog):
    cache.write_text("a file where the folder should be")
    assert [load().origin, load("other").origin] == ["jit", "jit"]
    (warning,) = warnings_in(caplog)
    assert str(cache) in warning and "PTXWHEEL_CACHE_DIR" in warning


@pytest.mark.parametrize(
    ("name", "value"), [("PTXWHEEL_CACHE_SIZE", "big"), ("PTXWHEEL_LOCK_TIMEOUT", "nan")]
)
def test_a_bad_setting_gives_way_to_its_default(monkeypatch, caplog, name, value):
    monkeypatch.setenv(name, value)
    assert [load().origin, load().origin] == ["jit", "cache"]
    (warning,) = warnings_in(caplog)
    assert name in warning and repr(value) in warning


def in_namespace(*options, setup="true", finally_="true"):
    """A command prefix that gives a process its own mounts or user, with no privilege."""
    prefix = ["unshare", *options, "sh", "-c"]
    try:
        subprocess.run([*prefix, setup], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this system gives no user namespaces")
    return [*prefix, f'{setup} && "$@" && {finally_}', "sh"]


def test_no_home_and_no_passwd_entry(tmp_path, monkeypatch):
    for name in ("PTXWHEEL_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.iterdir())
    result = load_afresh(prefix=in_namespace("--map-user=54321"))
    (warning,) = result.warnings
    assert result.origin == "jit" and "set PTXWHEEL_CACHE_DIR" in warning
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("assembler", ["nvjitlink", "ptxas"])
def test_a_full_disk(cache, monkeypatch, assembler):
    cache.mkdir()
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", assembler)
    monkeypatch.setenv("TMPDIR", str(cache))
    root = shlex.quote(str(cache))
    fill = f"mount -t tmpfs -o size=4k,mode=700 none {root} && echo > {root}/filler"
    nothing_is_left = f'[ -z "$(find {root} -type f ! -name filler)" ]'
    result = load_afresh(prefix=in_namespace("-rm", setup=fill, finally_=nothing_is_left))
    (warning,) = result.warnings
    assert result.origin == "jit" and "No space left" in warning


def test_a_read_only_disk_hits_where_it_is_warm(cache):
    load()
    os.utime(files_in(cache)[0], (0, 0))
    root = shlex.quote(str(cache))
    prefix = in_namespace("-rm", setup=f"mount -o bind,ro {root} {root}")
    warm, cold = load_afresh(prefix=prefix), load_afresh("other", prefix=prefix)
    assert (warm.origin, warm.warnings) == ("cache", [])
    (warning,) = cold.warnings
    assert cold.origin == "jit" and "Read-only" in warning
