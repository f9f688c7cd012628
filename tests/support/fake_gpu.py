"""Gives the fake driver a GPU: each launch of a cubin runs that cubin's PTX on the CPU device."""

import functools

from ptxwheel.cpu import CpuDevice, memory
from ptxwheel.loader.kernel import Kernel
from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.signatures import block_size, signatures
from ptxwheel.targets import Target
from tests.support.fake_driver import inside

_DEVICE = CpuDevice.acting_as(Target(9, 0))  # the fake driver has checked its own GPU's limits


@functools.cache
def _entry(ptx, symbol):
    parameters = signatures(PtxModule(ptx))[symbol]
    offsets = [each.offset for each in parameters]
    return _DEVICE.load(ptx.encode()).entry(symbol, offsets, block_size(parameters)), parameters


def _with_own_tensor_maps(argument):
    """The fake driver and the CPU device each have their own format."""
    maps = []
    for start in range(0, len(argument), 128):
        descriptor = argument[start : start + 128]
        if any(descriptor):
            layout = inside.read_tensor_map(descriptor)
            own = _DEVICE.tensor_map(layout["shape"], layout["byte_strides"], layout["box"])
            descriptor = own.at(layout["address"])
        maps.append(descriptor)
    return b"".join(maps)


def run_on_cpu(ptx, launch):
    entry, parameters = _entry(ptx, launch.function)
    block = bytearray(block_size(parameters))
    for parameter, argument in zip(parameters, launch.arguments, strict=True):
        holds_maps = parameter.alignment >= 64 and "cp.async.bulk.tensor" in ptx
        block[parameter.offset : parameter.offset + parameter.size] = (
            _with_own_tensor_maps(argument) if holds_maps else argument
        )
    grant = memory.Grant()  # the CPU device's own tests see to bounds
    grant.add(memory.Region(4096, 2**56, True, "the fake driver's memory"), None)
    entry.launch(
        bytes(block), launch.grid, launch.block, launch.shared, 0, launch.cooperative, launch.cluster
    )
    grant.close()


def run_launches(*other_loaders):
    """Returns the list of launches. Call it before any module is loaded.

    `other_loaders` are subclasses of Kernel that have a `module` method of their own.
    """
    sources = {}

    def noting(load):
        def module(kernel, name, /, **constants):
            loaded = load(kernel, name, **constants)
            if loaded.cubin and loaded.cubin not in sources:
                sources[loaded.cubin] = kernel.ptx(name, **constants)
            return loaded

        return module

    for loader in (Kernel, *other_loaders):
        loader.module = noting(loader.module)
    # Where the driver compiles, the image is the PTX itself.
    return inside.watch_launches(
        lambda launch: run_on_cpu(sources.get(launch.image) or launch.image.rstrip(b"\0").decode(), launch)
    )
