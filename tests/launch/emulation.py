"""Gives the fake driver a GPU: each launch of an fattn cubin runs that module's source on the CPU harness."""

import functools

from ptxwheel.loader.kernel import Kernel
from ptxwheel.targets import parse_target
from ptxwheel_build.config.kernel_spec import modules_for
from tests.fake_driver import inside
from tests.harness import compiler
from tests.harness.attention import program_of
from tests.harness.tensor_map import HostTensorMap

_ALL_MEMORY = [(0, 2**63, True)]  # the harness's own tests see to bounds


@functools.cache
def _program(target, name):
    target = parse_target(target)
    spec = next(spec for spec in modules_for(compiler.KERNELS, target) if spec.name == name)
    return program_of(spec, target)


def _for_harness(descriptor):
    if not any(descriptor):
        return descriptor
    layout = inside.read_tensor_map(descriptor)
    return HostTensorMap(0, layout["shape"], layout["byte_strides"], layout["box"]).at(layout["address"])


def run_launches(*other_loaders):
    """Returns the list of launches. Call it before any module is loaded.

    `other_loaders` are subclasses of Kernel that have a `module` method of their own.
    """
    sources = {}

    def noting(load):
        def module(kernel, name, /, **constants):
            loaded = load(kernel, name, **constants)
            image = loaded.cubin or kernel.ptx(name, **constants).encode()
            sources[image] = kernel.target, name, loaded.info.resolve(constants)
            return loaded

        return module

    def run(launch):
        target, name, constants = sources[launch.image]
        parameters = b"".join(launch.arguments)
        if name.startswith("wgmma"):
            maps = [_for_harness(parameters[start : start + 128]) for start in range(0, 512, 128)]
            parameters = b"".join(maps) + parameters[512:]
        sizes = launch.grid, launch.block, launch.shared
        _program(target, name).launch(launch.function, parameters, *sizes, _ALL_MEMORY, constants)

    for loader in (Kernel, *other_loaders):
        loader.module = noting(loader.module)
    return inside.watch_launches(run)
