"""A wheel's size, against the same modules shipped as compressed cubin + PTX for every target.

The peer compresses each cubin and each PTX by itself, as a fatbin does, with the wheel's own xz. It gets one
cubin a module, for the default constants; a real one would need a cubin for each combination in use.
"""

import argparse
import lzma
import os
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import report
from ptxwheel.bundle import read_wheel
from ptxwheel.bundle.wheel_paths import SUFFIX
from ptxwheel_build.compile.toolchain import find_toolchain

MOST_BYTES, LEAST_RATIO = 2_000_000, 3


def packed_sizes(bundle, target, name):
    ptx = bundle.ptx(target, name).encode()
    options = [f"-arch={target.sm}", *bundle.info(target, name).assembler_options]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.ptx").write_bytes(ptx)
        command = [find_toolchain().ptxas, *options, "m.ptx", "-o", "m.cubin"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return len(lzma.compress(Path(folder, "m.cubin").read_bytes())), len(lzma.compress(ptx))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    modules = [
        (b, target, name) for b in read_wheel(wheel) for target in b.ptx_targets for name in b.modules(target)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins, ptx = map(sum, zip(*pool.map(lambda module: packed_sizes(*module), modules), strict=True))
    with zipfile.ZipFile(wheel) as archive:
        bundles = sum(info.compress_size for info in archive.infolist() if info.filename.endswith(SUFFIX))
    size = wheel.stat().st_size
    peer = size - bundles + cubins + ptx
    print(f"wheel: {size:,} bytes, of which {bundles:,} hold the PTX of {len(modules)} modules and targets")
    print(
        f"as cubin + PTX: {peer:,} bytes (cubins {cubins:,}, PTX {ptx:,}), {peer / size:.1f} times as large"
    )
    print(f"this wheel with only the cubins added: {(size + cubins) / size:.1f} times as large")
    return report(
        {
            f"wheel within {MOST_BYTES:,} bytes": size <= MOST_BYTES,
            f"at least {LEAST_RATIO} times smaller than cubin + PTX": peer >= LEAST_RATIO * size,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
