"""The host time of a launch from an extension, beside the same source built by nvcc alone. It needs nvcc.

Both run on the tests' fake driver, with its log off. NVIDIA's libcudart does not start there, since it needs
private parts of the driver. So the peer is linked with least_runtime.cpp, which does less than libcudart
must. Each figure is the least of the rounds, since other processes can only add to it.
"""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import report
from ptxwheel_build.compile.toolchain import find_nvcc_toolchain
from tests.support.fake_driver import FakeDriver

HERE = Path(__file__).parent
ROUNDS, LAUNCHES, MOST = 300, 500, 1.2
PYPROJECT = """
[project]
name = "launches"
version = "1"
[[tool.ptxwheel.extension]]
name = "launches"
sources = ["launches.cu"]
"""


def build(folder, environment):
    source = shutil.copy(HERE / "launches.cu", folder)
    (folder / "pyproject.toml").write_text(PYPROJECT)
    nvcc = [find_nvcc_toolchain().compiler, "-O2", "-arch=sm_80", source]
    driver = environment["LD_LIBRARY_PATH"].partition(os.pathsep)[0]
    for command in (
        [sys.executable, "-m", "ptxwheel_build", folder, "--archs", "8.0", "--output", folder / "site"],
        [*nvcc, "-cubin", "-o", folder / "peer.cubin"],
        [
            *(*nvcc, HERE / "least_runtime.cpp", "-shared", "-cudart=none", "-cudadevrt=none"),
            *("--no-device-link", "-Xcompiler=-fPIC", "-Xlinker=-Bsymbolic"),
            *(f"-L{driver}", "-l:libcuda.so.1", "-o", folder / "peer.so"),
        ],
    ):
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(done.stdout + done.stderr)


def measure(folder):
    """Nanoseconds for each launch, ours and the peer's, by how many launches one call from Python makes."""
    import ptxwheel
    from tests.support.fake_driver import inside

    sys.path.insert(0, str(folder / "site"))
    inside.set_device(0)
    peer = ctypes.CDLL(str(folder / "peer.so"))
    assert peer.load_cubin((folder / "peer.cubin").read_bytes()) == 0
    functions = ptxwheel.load_library("launches").launch, peer.launch
    for function in functions:
        function.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_float, *[ctypes.c_void_p] * 3
        assert function(1, 1000, 2.0, 256, 512, None) == 0
    assert len(inside.calls("cuLaunchKernel")) == len(functions)
    inside.set_quiet(True)

    def nanoseconds(function, times):
        calls = range(LAUNCHES // times)
        started = time.thread_time_ns()
        for _ in calls:
            function(times, 1000, 2.0, 256, 512, None)
        return (time.thread_time_ns() - started) / LAUNCHES

    rounds = {n: [[nanoseconds(f, n) for f in functions] for _ in range(ROUNDS)] for n in (1, LAUNCHES)}
    return {times: list(map(min, zip(*each, strict=True))) for times, each in rounds.items()}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    from benchmarks.extensions import launch_time  # by the name under which the child imports it

    with tempfile.TemporaryDirectory(prefix="launch-time-") as name:
        folder = Path(name)
        os.environ.update(PTXWHEEL_CACHE_DIR=str(folder / "cache"), PTXWHEEL_DEVICE="cuda")
        fake = FakeDriver(folder)
        build(folder, fake.environ())
        results = fake.run(launch_time.measure, folder)
    targets = {}
    for times, (ours, peer) in results.items():
        case = "A call from Python with one launch" if times == 1 else "A launch in a C++ loop"
        print(f"{case}: {ours:.0f} ns, and the peer {peer:.0f} ns: {ours / peer:.2f} times")
        targets[f"{case} takes at most {MOST} times the peer's time"] = ours <= MOST * peer
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
