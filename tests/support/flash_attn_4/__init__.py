"""flash-attn-4's kernels on the CPU device.

    case = Case("9.0", head_dim=128, causal=True, length=512)
    results = recorded(case, folder).run(q=q, k=k, v=v)        # out and lse

Recording needs g++ and `pip install --pre flash-attn-4 torch triton`, here or in the Python that
FLASH_ATTN_4_PYTHON names. A recording stays in its folder, and running it needs neither.
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np

from ptxwheel.cpu import CpuDevice, accessible
from ptxwheel.cpu.memory import ALIGNMENT, Grant
from ptxwheel.targets import parse_target

# A recording's buffers have made-up addresses, which no other parameter resembles.
FIRST_ADDRESS, BUFFER_SPACING = 0x7A5A << 32, 1 << 32
_MAP_TYPES = {0: "uint8", 1: "uint16", 2: "uint32", 3: "int32", 6: "float16", 7: "float32", 10: "bfloat16"}


class Case(NamedTuple):
    arch: str
    head_dim: int
    causal: bool = False
    backward: bool = False
    length: int = 1024
    heads: int = 1
    kv_heads: int | None = None
    batch: int = 1
    dtype: str = "bfloat16"

    @property
    def name(self):
        words = self.arch, "backward" if self.backward else "forward", self.head_dim
        shape = f"{self.batch}x{self.length}x{self.heads}_{self.kv_heads or self.heads}"
        return "-".join(map(str, (*words, "causal" if self.causal else "full", shape, self.dtype)))

    def arrays(self):
        """The shape and type of each input and result."""
        rows = (self.batch, self.length, self.heads, self.head_dim), self.dtype
        keys = (self.batch, self.length, self.kv_heads or self.heads, self.head_dim), self.dtype
        lse = (self.batch, self.heads, self.length), "float32"
        gradients = {"d_out": rows, "dq": rows, "dk": keys, "dv": keys} if self.backward else {}
        return {"q": rows, "k": keys, "v": keys, "out": rows, "lse": lse, **gradients}


class Recording:
    """The launches of one call. Each has its `module`.ptx and `module`.cubin in the folder."""

    def __init__(self, case, folder):
        self.case, self.folder = case, folder
        described = json.loads((folder / "launches.json").read_text())
        self.buffers, self.launches = described["buffers"], described["launches"]

    def run(self, **inputs):
        """Takes q, k and v, and for a backward pass also out, lse and d_out. Returns the other arrays."""
        device = CpuDevice.acting_as(parse_target(self.case.arch))
        memory, new = [_allocate(each["size"]) for each in self.buffers], Grant()
        for each, raw in zip(self.buffers, memory, strict=True):
            if not each["zeroed"] and each["name"] not in inputs:
                new.add_undefined(raw.ctypes.data, raw.nbytes, each["name"] or "a workspace", raw)
        named = {each["name"]: raw for each, raw in zip(self.buffers, memory, strict=True)}
        arrays = {
            name: named[name].view(dtype).reshape(shape)
            for name, (shape, dtype) in self.case.arrays().items()
        }
        for name, values in inputs.items():
            arrays.pop(name)[...] = values
        with accessible(*memory):
            for launch in self.launches:
                module = device.load((self.folder / f"{launch['module']}.ptx").read_bytes())
                parameters = _relocated(bytes.fromhex(launch["parameters"]), memory)
                for at in launch["tensor_maps"]:
                    parameters[at : at + 128] = _tensor_map(device, parameters[at : at + 128])
                module.entry(launch["symbol"], (), 0).launch(
                    parameters,
                    launch["grid"],
                    launch["block"],
                    launch["shared"],
                    0,
                    cluster=launch["cluster"],
                )
        return arrays


def _allocate(size):
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size]


def _relocated(parameters, memory):
    moved = bytearray(parameters)
    for at in range(0, len(moved) - 7, 8):
        buffer, offset = divmod(struct.unpack_from("Q", moved, at)[0] - FIRST_ADDRESS, BUFFER_SPACING)
        if 0 <= buffer < len(memory):
            struct.pack_into("Q", moved, at, memory[buffer].ctypes.data + offset)
    return moved


def _tensor_map(device, encoded):
    """The DSL writes the hardware's own format, without the driver. The CPU device has another."""
    address, flags, *words = struct.unpack_from("<Q I 4I 4x 5I 3x 5B", encoded)
    rank, dtype, swizzle = (flags >> 4 & 7) + 1, _MAP_TYPES[flags >> 7 & 15], flags >> 13 & 3
    strides, sizes, box = words[:4], words[4:9], words[9:]
    return device.tensor_map(
        [last + 1 for last in sizes[:rank]],
        [16 * stride for stride in strides[: rank - 1]],
        [last + 1 for last in box[:rank]],
        dtype=dtype,
        swizzle=swizzle and 16 << swizzle,
    ).at(address)


def recorded(case, folder):
    """Compile the case's kernels, unless `folder` has them from before."""
    kept = Path(folder, case.name)
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        root = Path(__file__).parents[3]
        environment = os.environ | {"PYTHONPATH": f"{root}{os.pathsep}{root / 'src'}"}
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:
            (made := Path(unfinished, case.name)).mkdir()
            python = os.environ.get("FLASH_ATTN_4_PYTHON", sys.executable)
            command = [python, "-m", f"{__name__}.record", json.dumps(case._asdict()), made]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)  # it warns a lot
            if done.returncode:
                raise RuntimeError(f"flash-attn-4 did not compile {case.name}:\n{done.stderr[-4000:]}")
            if not kept.exists():
                made.rename(kept)
    return Recording(case, kept)
