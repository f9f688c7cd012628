"""The kernels in kernels/seeded/: each bug with its mended twin, and correct code that looks suspicious."""

import re
from typing import NamedTuple

import numpy as np

from tests.support.cpu_programs import HOPPER, KERNELS, aligned_copy, cuda_module

FOLDER = KERNELS / "seeded"
X = np.random.default_rng(0).integers(1, 100, 256, dtype=np.int32)
_KERNEL = re.compile(
    r"^// (?P<kinds>[a-z|]+); (?:(?P<launch>.*); )?y = (?P<result>.*)\n"
    r"KERNEL (?P<name>\w+)\((?P<parameters>.*)\) \{\n(?s:.*?)^\}",
    re.MULTILINE,
)


class Seed(NamedTuple):
    name: str
    file: str
    kinds: list[str]
    parameters: list[str]
    launch: dict
    result: np.ndarray
    marked: list[str]
    """The "file:line" of each line that a report may name."""

    def run(self, *, mended=False, **changed):
        """Returns as much of y as the right result has."""
        main = "suspicious.cu" if self.kinds == ["correct"] else "bugs.cu"
        options = ["-lineinfo", f"-I{FOLDER}", *["-DMENDED"] * mended]
        fresh = HOPPER.allocate(X.nbytes)
        arguments = (
            _arguments() | {"fresh": fresh.pointer, "freed": HOPPER.allocate(X.nbytes).pointer} | changed
        )
        function = cuda_module(f"seeded/{main}", "90a", *options).function(self.name)
        function(*(arguments[name] for name in self.parameters), **self.launch)
        return arguments["y"][: self.result.size]


def _arguments():
    x, read_only, rows = aligned_copy(X), aligned_copy(X), np.zeros((2, 64), np.int32)
    read_only.flags.writeable = False
    return {
        "x": x,
        "f": X.astype(np.float32),
        "y": aligned_copy(np.zeros_like(X)),
        "n": len(X),
        "zeros": aligned_copy(np.zeros_like(X)),
        "null": None,
        "read_only": read_only,
        "row0": rows[0],
        "row1": rows[1],
        "end_of_x": x.ctypes.data + x.nbytes,
        "end_of_row0": rows[1].ctypes.data,
    }


def _seeds(path):
    text = path.read_text()
    lines, kernels = text.splitlines(), list(_KERNEL.finditer(text))
    assert len(kernels) == text.count("\nKERNEL "), f"a kernel in {path.name} lacks its first line"
    for found in kernels:
        own = range(text.count("\n", 0, found.start()), text.count("\n", 0, found.end()))
        yield Seed(
            found["name"],
            path.name,
            found["kinds"].split("|"),
            re.findall(r"(\w+)(?:,|$)", found["parameters"]),
            {"grid": 1, "block": 256} | eval(f"dict({found['launch'] or ''})"),
            np.ravel(eval(found["result"], {"np": np, "x": X, "f": X, "t": np.arange(len(X))})),
            [
                f"{path.name}:{index + 1}"
                for index, line in enumerate(lines)
                if line.endswith(f"// ! {found['name']}") or (index in own and line.endswith("// !"))
            ],
        )


SEEDS = {seed.name: seed for path in sorted(FOLDER.iterdir()) for seed in _seeds(path)}
BUGS = [name for name, seed in SEEDS.items() if seed.kinds != ["correct"]]
SUSPICIOUS = [name for name in SEEDS if name not in BUGS]
