"""Calls flash-attn-4 on torch's fake tensors, and writes down what it would launch.

Each function that it compiles is linked against runtime.cpp and then called, so its own host code makes the
grids, parameters and tensor maps. This is a program of its own, because the DSL reads its target at import.
"""

import ctypes
import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from ptxwheel.hardware import nominal_device
from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.signatures import block_size, signatures
from ptxwheel.targets import parse_target
from tests.support.flash_attn_4 import BUFFER_SPACING, FIRST_ADDRESS, Case

CONFIG = struct.Struct("6I N P P I")  # cudaLaunchConfig_t
ATTRIBUTE = struct.Struct("i 4x 3I 52x")  # cudaLaunchAttribute
CLUSTER_SIZE, DLPACK_CUDA = 4, 2


class Recorder:
    def __init__(self, folder, scratch, device):
        self.folder, self.scratch = folder, scratch
        self.storages, self.zeroed, self.launches, self.functions = [], set(), [], 0
        library = self.link(Path(__file__).with_name("runtime.cpp"))
        self.runtime = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        ctypes.c_int.in_dll(self.runtime, "multiprocessors").value = device.multiprocessors
        ctypes.c_int.in_dll(self.runtime, "shared_per_block").value = device.shared_per_block

    def link(self, source):
        library = str(self.scratch / f"{source.stem}.so")
        subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library], check=True)
        return library

    def buffer_of(self, tensor):
        storage = tensor.untyped_storage()
        if not any(each is storage for each in self.storages):
            self.storages.append(storage)
        return next(index for index, each in enumerate(self.storages) if each is storage)

    def as_argument(self, value):
        """A fake tensor becomes a GPU tensor at a made-up address."""
        import torch
        import tvm_ffi

        if isinstance(value, tuple | list):
            return tuple(map(self.as_argument, value))
        if not isinstance(value, torch.Tensor):
            return value
        address = FIRST_ADDRESS + self.buffer_of(value) * BUFFER_SPACING
        address += value.storage_offset() * value.element_size()
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            capsule = torch.to_dlpack(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype))
        contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        described = contents(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.memmove(described, struct.pack("Qi", address, DLPACK_CUDA), 12)
        return tvm_ffi.from_dlpack(capsule)

    def recording(self, compiled):
        """What takes the place of a compiled function."""
        import tvm_ffi

        module, self.functions = str(self.functions), self.functions + 1
        ptx = compiled.__ptx__.rstrip("\0")
        (self.folder / f"{module}.ptx").write_text(ptx)
        (self.folder / f"{module}.cubin").write_bytes(compiled.__cubin__)
        compiled.export_to_c(object_file_path=str(self.scratch / f"{module}.o"), function_name="call")
        host_code = tvm_ffi.load_module(self.link(self.scratch / f"{module}.o"))
        kernels = signatures(PtxModule(ptx))

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
        def on_launch(config, symbol, arguments):
            parameters = kernels[symbol.decode()]
            packed = bytearray(block_size(parameters))
            for index, each in enumerate(parameters):
                packed[each.offset : each.offset + each.size] = ctypes.string_at(arguments[index], each.size)
            *sizes, shared, _, listed, count = CONFIG.unpack(ctypes.string_at(config, CONFIG.size))
            attributes = ATTRIBUTE.iter_unpack(ctypes.string_at(listed, count * ATTRIBUTE.size))
            self.launches.append({
                "module": module, "symbol": symbol.decode(), "parameters": packed.hex(),
                "tensor_maps": [
                    at for each in parameters if each.alignment >= 64
                    for at in range(each.offset, each.offset + each.size - 127, 128)
                ],
                "grid": sizes[:3], "block": sizes[3:], "shared": shared,
                "cluster": next((size for kind, *size in attributes if kind == CLUSTER_SIZE), None),
            })  # fmt: skip
            return 0

        def call(*arguments):
            hook = ctypes.c_void_p.in_dll(self.runtime, "on_launch")
            hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
            host_code.call(*self.as_argument(arguments))

        return call

    def run(self, case):
        import torch
        from cutlass import cute, utils
        from flash_attn.cute import interface

        compile_function, make_zeros = cute.compile, torch.zeros

        def zeros(*arguments, **keywords):
            self.zeroed.add(self.buffer_of(made := make_zeros(*arguments, **keywords)))
            return made

        with (
            torch._subclasses.FakeTensorMode(),
            mock.patch.object(interface, "is_fake_mode", lambda: False),  # or it would only compile
            mock.patch.object(cute, "compile", lambda *a, **k: self.recording(compile_function(*a, **k))),
            mock.patch.object(torch, "zeros", zeros),
            mock.patch.multiple(  # which would ask the driver
                utils.HardwareInfo,
                __init__=lambda *_: None,
                get_device_multiprocessor_count=lambda _: int(os.environ["FLASH_ATTENTION_NUM_SMS"]),
            ),
        ):
            arrays = {
                name: torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")
                for name, (shape, dtype) in case.arrays().items()
            }
            if case.backward:
                interface._flash_attn_bwd(dout=arrays["d_out"], causal=case.causal, **{
                    name: each for name, each in arrays.items() if name != "d_out"
                })  # fmt: skip
            else:
                interface._flash_attn_fwd(**arrays, causal=case.causal, return_lse=True)
        names = {self.buffer_of(each): name for name, each in arrays.items()}
        buffers = [
            {"name": names.get(index), "size": each.nbytes(), "zeroed": index in self.zeroed}
            for index, each in enumerate(self.storages)
        ]
        (self.folder / "launches.json").write_text(
            json.dumps({"buffers": buffers, "launches": self.launches})
        )


def main():
    case, folder = Case(**json.loads(sys.argv[1])), Path(sys.argv[2])
    device = nominal_device(parse_target(case.arch))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(
            FLASH_ATTENTION_ARCH=device.arch.sm,
            FLASH_ATTENTION_NUM_SMS=str(device.multiprocessors),
            CUTE_DSL_ARCH=device.arch.sm + "a" * (device.arch.major >= 9),
            CUTE_DSL_KEEP="ptx,cubin",
            CUTE_DSL_DUMP_DIR=scratch,
            CUTE_DSL_CACHE_DIR=scratch,
        )
        Recorder(folder, Path(scratch), device).run(case)


if __name__ == "__main__":
    main()
