"""Decoding and binding the largest module for the CPU device, against ptxas assembling the same text."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.build.worker import report
from benchmarks.load.worker import processor_time
from ptxwheel import load_kernel
from ptxwheel.cpu import CpuDevice, library
from ptxwheel_build.compile.toolchain import find_toolchain


def least_seconds(work):
    def once():
        started = processor_time()
        work()
        return processor_time() - started

    return min(once() for _ in range(5))


def main():
    bundle = load_kernel("fattn", arch="8.0").bundle
    _, target, name = max(
        (info.ptx_bytes, target, name)
        for target in bundle.targets
        for name, info in bundle.modules(target).items()
    )
    ptx, device = bundle.ptx(target, name), CpuDevice.acting_as(target)
    library.core()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_text(ptx)
        command = [find_toolchain().ptxas, f"-arch={target.sm}", "module.ptx"]
        peer = least_seconds(lambda: subprocess.run(command, cwd=folder, check=True))
    own = least_seconds(lambda: device.load(ptx.encode()))
    print(f"{name} for {target}, {len(ptx) // 1000} KB: {own:.3f} s against {peer:.3f} s, {own / peer:.2f}x")
    return report({"decoding takes no longer than ptxas": own <= peer})


if __name__ == "__main__":
    sys.exit(main())
