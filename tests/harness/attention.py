"""FlashAttention with its modules compiled for the CPU. All else is the product's own."""

import functools
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from ptxwheel.bundle.manifest import ModuleInfo
from ptxwheel.fattn import FlashAttention
from ptxwheel_build.config.kernel_spec import modules_for
from tests.harness import compiler, scope
from tests.harness.program import KernelFault, Program
from tests.harness.tensor_map import HostTensorMap


def program_of(spec, target):
    defines = {**spec.defines, "__CUDA_ARCH__": 100 * target.major + 10 * target.minor}
    return Program(spec.source, defines, spec.constants)


@functools.cache
def programs(target):
    """Each module of a target, as its ModuleInfo and its Program."""

    def build(spec):
        program = program_of(spec, target)
        info = ModuleInfo(spec.name, "", (0, 0), constants=spec.constants, exports=program.exports)
        return spec.name, (info, program)

    compiler.machine()
    with ThreadPoolExecutor(2) as pool:
        return dict(pool.map(build, modules_for(compiler.KERNELS, target)))


class HostAttention(FlashAttention):
    """`launches` lists the name of each module launched, and `loaded` each (name, constants) asked for."""

    block_step = 1  # above 1, blocks are left out

    def __init__(self, target, device):
        super().__init__(None, device.arch, device.index)
        self._programs = programs(target)
        self.name, self.target, self.modules = "fattn", str(target), tuple(self._programs)
        self.properties = device
        self.scope_for = scope.HostScope
        self.compute_device = SimpleNamespace(
            zero=lambda pointer, nbytes, stream: scope.zero(pointer, nbytes, 0, stream),
            tensor_map=functools.partial(HostTensorMap, 0),
        )
        self.launches, self.loaded = [], set()

    def info(self, module):
        return self._programs[module][0]

    def module(self, name, /, **constants):
        info, program = self._programs[name]
        values = info.resolve(constants)
        self.loaded.add((name, *values.items()))

        def launch(kernel, parameters, grid, block, shared, stream):
            if shared > self.properties.shared_per_block:
                raise KernelFault(f"{name} asks for {shared} bytes of shared memory")
            self.launches.append(name)
            # The order of warps differs from launch to launch, and repeats from run to run.
            seed = zlib.crc32(repr((grid, len(self.launches), values)).encode()) >> 1
            regions = scope.current.scope.regions
            program.launch(kernel, parameters, grid, block, shared, regions, values, seed, self.block_step)

        return SimpleNamespace(
            function=lambda kernel: SimpleNamespace(launch=functools.partial(launch, kernel))
        )
