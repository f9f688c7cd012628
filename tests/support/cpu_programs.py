"""Small programs for the CPU device, in PTX and in CUDA."""

import ctypes
import functools
from pathlib import Path

import numpy as np

from ptxwheel import cpu, load_ptx
from ptxwheel.targets import Target

KERNELS = Path(__file__).with_name("kernels")
HOPPER = cpu.CpuDevice.acting_as(Target(9, 0))
REGISTERS = ".reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<200>; .reg .b64 %d<20>;"


def ptx_of(body, parameters=("out",), target="sm_90a", before=""):
    """A kernel `k`, with its parameters in registers of their names, and the thread's index in %t."""
    declared = ", ".join(f".param .u64 {name}_" for name in parameters)
    loads = " ".join(f".reg .b64 %{name}; ld.param.u64 %{name}, [{name}_];" for name in parameters)
    return (
        f".version 8.7\n.target {target}\n.address_size 64\n"
        f".extern .shared .align 1024 .b8 smem[]; {before}\n"
        f".visible .entry k({declared}) {{ {REGISTERS} {loads} .reg .b32 %t, %s; "
        f"mov.u32 %t, %tid.x; mov.u32 %s, smem;\n{body}\n}}\n"
    )


def kernel_of(body, parameters=("out",), **options):
    return load_ptx(ptx_of(body, parameters, **options), device="cpu").function("k")


def names(first, count, letter="r"):
    return "{" + ", ".join(f"%{letter}{first + index}" for index in range(count)) + "}"


def load_registers(array, first, count, letter="r"):
    """From an array of [thread, register]."""
    size = {"r": 4, "d": 8}[letter]
    moves = (f"ld.global.b{8 * size} %{letter}{first + n}, [%d19 + {size * n}];" for n in range(count))
    return f"mad.wide.u32 %d19, %t, {size * count}, %{array}; {' '.join(moves)}\n"


def store_registers(array, first, count, letter="r"):
    size = {"r": 4, "d": 8}[letter]
    moves = (f"st.global.b{8 * size} [%d19 + {size * n}], %{letter}{first + n};" for n in range(count))
    return f"mad.wide.u32 %d19, %t, {size * count}, %{array}; {' '.join(moves)}\n"


def copy_words(array, words, into_shared):
    """The whole block copies between an array and the start of shared memory."""
    load, store = "ld.global.b32 %r198, [%d18];", "st.shared.b32 [%r197], %r198;"
    if not into_shared:
        load, store = "bar.sync 0; ld.shared.b32 %r198, [%r197];", "st.global.b32 [%d18], %r198;"
    return f"""{{ mov.u32 %r199, %t; mov.u32 %r196, %ntid.x;
        AGAIN: mad.wide.u32 %d18, %r199, 4, %{array}; mad.lo.u32 %r197, %r199, 4, %s; {load} {store}
        add.u32 %r199, %r199, %r196; setp.lt.u32 %p8, %r199, {words}; @%p8 bra AGAIN;
        fence.proxy.async; bar.sync 0; }}\n"""


def aligned_copy(array):
    raw = np.zeros(array.nbytes + 256, np.uint8)
    copy = raw[-raw.ctypes.data % 256 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_memory(descriptor):
    """A tensor map at an address that TMA takes."""
    return aligned_copy(np.frombuffer(descriptor, np.uint8))


def apply(instruction, result_type, *arrays):
    """Run an instruction on each element. It names its result $0 and its sources $1 and so on."""
    arrays = [np.empty(len(arrays[0]), result_type), *map(np.ascontiguousarray, arrays)]
    body = "mov.u32 %r9, %ctaid.x; mad.lo.u32 %t, %r9, 64, %t; "
    body += f"setp.ge.u32 %p8, %t, {len(arrays[0])}; @%p8 ret;"
    for index, array in reversed(list(enumerate(arrays))):
        register = "%" + {1: "h", 2: "h", 4: "r", 8: "d"}[array.itemsize] + str(index)
        instruction = instruction.replace(f"${index}", register)
        body += f"mad.wide.u32 %d9, %t, {array.itemsize}, %a{index}; "
        bits = 8 * array.itemsize
        body += (
            f"ld.global.b{bits} {register}, [%d9];"
            if index
            else f"{instruction}; st.global.b{bits} [%d9], {register};"
        )
    kernel = kernel_of(body, [f"a{index}" for index in range(len(arrays))], target="sm_100")
    kernel(*arrays, grid=-(-len(arrays[0]) // 64), block=64)
    return arrays[0]


@functools.cache
def compile_cuda(file, arch, *options):
    """PTX from the NVRTC and headers that the backend builds with."""
    from ptxwheel_build.compile.toolchain import find_toolchain

    toolchain = find_toolchain()
    ctypes.CDLL(str(toolchain.compiler), ctypes.RTLD_GLOBAL)
    from cuda.bindings import nvrtc

    options = [f"-arch=compute_{arch}", "-std=c++17", *(f"-I{path}" for path in toolchain.include), *options]
    _, program = nvrtc.nvrtcCreateProgram((KERNELS / file).read_bytes(), file.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
    get_size, get = (
        (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        if status
        else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    )
    text = b" " * get_size(program)[1]
    get(program, text)
    assert not status, text.decode()
    return text.decode()


@functools.cache
def cuda_module(file, arch="80", *options):
    return load_ptx(compile_cuda(file, arch, *options), device="cpu", arch=arch)
