"""Loads in fresh processes, and a real ptxas that can be watched."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.fake_driver import find_ptxas

_PATIENCE_SECONDS = 120
_PROGRAM = "-P", Path(__file__).with_name("load_once.py")


class Loader:
    """A process that imports ptxwheel, and loads a module at `go`. `arch=None` asks for a GPU.

    The benchmarks bring a `program` of their own, and `more` for its request.
    """

    def __init__(
        self, module="store", *, kernel="toy", arch="8.0", env=None, prefix=(), program=_PROGRAM, **more
    ):
        request = json.dumps({"kernel": kernel, "module": module, "arch": arch, **more})
        command = [*prefix, sys.executable, *program, request]
        self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ready(self):
        assert self.process.stdout.readline().strip() == b"ready"
        return self

    def go(self):
        self.process.stdin.close()
        self.process.stdin = None  # or `communicate` would write to it
        return self

    def result(self):
        with self.process:
            try:
                printed, _ = self.process.communicate(timeout=_PATIENCE_SECONDS)
                assert self.process.returncode == 0
            finally:
                self.process.kill()
            return SimpleNamespace(**json.loads(printed))


def load_afresh(*arguments, **keywords):
    return Loader(*arguments, **keywords).ready().go().result()


def load_at_once(count, *arguments, **keywords):
    loaders = [Loader(*arguments, **keywords) for _ in range(count)]
    for loader in loaders:
        loader.ready()
    for loader in loaders:
        loader.go()
    return [loader.result() for loader in loaders]


def run_python(code, env=None):
    """Run a program to its successful end, and return what it printed."""
    command = [sys.executable, "-c", code]
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    assert child.returncode == 0, child.stderr
    return child.stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class WatchedPtxas:
    """A script around the real ptxas. It counts assemblies, and can stall them or claim another release."""

    def __init__(self, folder, release=None):
        folder.mkdir(parents=True)
        self.path, self._log, self._stall = folder / "ptxas", folder / "log", folder / "stall"
        real, log, stall = (shlex.quote(str(each)) for each in (find_ptxas(), self._log, self._stall))
        version = f"echo 'Cuda compilation tools, release {release}'" if release else f"{real} --version"
        self.path.write_text(
            "#!/bin/sh\n"
            f'if [ "$1" = --version ]; then {version}; exit; fi\n'
            f"echo >> {log}\n"
            f'while [ "$(wc -l < {log})" -le "$(cat {stall})" ]; do sleep 0.02; done\n'
            f'exec {real} "$@"\n'
        )
        self.path.chmod(0o755)
        self._log.touch()
        self.resume()

    @property
    def assemblies(self):
        return len(self._log.read_text())

    def stall_until_more_than(self, assemblies):
        """Keep every assembly waiting until more than so many have started."""
        self._stall.with_suffix(".new").write_text(str(assemblies))
        self._stall.with_suffix(".new").replace(self._stall)

    def resume(self):
        self.stall_until_more_than(0)
