"""A tiny module for launch tests. It needs ptxas alone, so the tests run with any cuda-bindings."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path

from ptxwheel import arrays, driver
from ptxwheel.bundle import FunctionInfo, ModuleInfo
from ptxwheel.devices.opening import device_at
from ptxwheel.devices.programs import Program
from ptxwheel.launch.module import Module
from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.signatures import signatures
from ptxwheel.targets import Target
from tests.support.fake_driver import find_ptxas
from tests.support.fake_gpu import run_on_cpu

# saxpy: y[i] += a * x[i]. stage: *out = value, by way of the last word of dynamic shared memory.
# echo: out = the first word of each struct, then the 32-bit integer. weigh: *out = weights[1].
# The others do nothing.
PTX = """
.version 7.8
.target sm_50
.address_size 64
.extern .shared .align 4 .b8 dynamic[];

.visible .entry saxpy(.param .u32 n, .param .f32 a, .param .u64 x, .param .u64 y) .maxntid 256, 1, 1
{
    .reg .pred %p; .reg .b32 %r<4>; .reg .f32 %f<3>; .reg .b64 %d<3>;
    mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mad.lo.u32 %r0, %r0, %r1, %r2;
    ld.param.u32 %r3, [n]; setp.ge.u32 %p, %r0, %r3; @%p ret;
    ld.param.f32 %f0, [a]; ld.param.u64 %d0, [x]; ld.param.u64 %d1, [y];
    mad.wide.u32 %d0, %r0, 4, %d0; mad.wide.u32 %d1, %r0, 4, %d1;
    ld.f32 %f1, [%d0]; ld.f32 %f2, [%d1]; fma.rn.f32 %f2, %f0, %f1, %f2; st.f32 [%d1], %f2;
    ret;
}

.visible .entry stage(.param .u64 out, .param .u32 value)
{
    .reg .b32 %r<3>; .reg .b64 %d;
    .shared .align 4 .b8 fixed[400];
    mov.u32 %r0, dynamic; mov.u32 %r1, %dynamic_smem_size; add.u32 %r0, %r0, %r1;
    ld.param.u32 %r2, [value]; st.volatile.shared.u32 [fixed], %r2; st.volatile.shared.u32 [%r0 + -4], %r2;
    ld.volatile.shared.u32 %r2, [%r0 + -4]; ld.param.u64 %d, [out]; st.u32 [%d], %r2;
    ret;
}

.visible .entry echo(
    .param .u32 n, .param .align 64 .b8 wide[128], .param .align 8 .b8 pair[16], .param .u64 out)
{
    .reg .b32 %r; .reg .b64 %d;
    ld.param.u64 %d, [out];
    ld.param.u32 %r, [wide]; st.u32 [%d], %r;
    ld.param.u32 %r, [pair]; st.u32 [%d + 4], %r;
    ld.param.u32 %r, [n]; st.u32 [%d + 8], %r;
    ret;
}

.const .align 4 .b8 weights[8];
.visible .entry weigh(.param .u64 out)
{
    .reg .f32 %f; .reg .b64 %d;
    ld.param.u64 %d, [out]; ld.const.f32 %f, [weights + 4]; st.f32 [%d], %f;
    ret;
}

.visible .entry scalars(
    .param .u8 a, .param .u64 b, .param .u16 c, .param .f64 d, .param .align 2 .b8 e[2]) { ret; }
.visible .entry nothing() { ret; }
"""

INFO = ModuleInfo(
    name="tiny",
    digest="",
    ptx_version=(7, 8),
    functions={
        name: FunctionInfo(name, parameters) for name, parameters in signatures(PtxModule(PTX)).items()
    },
)


@functools.cache
def cubin(arch, target=50):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tiny.ptx").write_text(PTX.replace("sm_50", f"sm_{target}"))
        subprocess.run([find_ptxas(), f"-arch=sm_{arch}", "tiny.ptx", "-o", "cubin"], cwd=folder, check=True)
        return Path(folder, "cubin").read_bytes()


def tiny_module(device=0, arch=80, target=50):
    return module_of(cubin(arch, target), device)


def module_of(image, device=0, info=INFO):
    return Module(info, Program(image, "jit"), device_at(device, Target(8, 0)))


def run_saxpy(launch):
    """What a GPU would do, for the fake driver."""
    run_on_cpu(PTX, launch)


def doubled(saxpy, x, stream=None):
    """2 * x as x's kind of array, written as a kernel's interface class would."""
    with arrays.scope_for(x, "x", stream) as scope:
        return _double(saxpy, x, scope)


def doubled_as_released(saxpy, x, stream=None):
    """The same, as programs did before scopes could be closed."""
    return _double(saxpy, x, arrays.scope_for(x, "x", stream))


def _double(saxpy, x, scope):
    source = scope.view(x, "x")
    target, count = scope.empty(source.shape, "float32"), source.shape[0]
    driver.zero(target.pointer, 4 * count, scope.device, scope.stream)
    parameters = struct.pack("IfQQ", count, 2.0, source.pointer, target.pointer)
    saxpy.launch(parameters, (-(-count // 256), 1, 1), (256, 1, 1), 0, scope.stream)
    return scope.result(target)
