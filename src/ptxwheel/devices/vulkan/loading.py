"""Turns a shader into pipelines, keeps the driver's work in the cache, and launches them."""

import json
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Self

from ptxwheel.cache import Entry, Slot
from ptxwheel.devices.programs import ModuleSource, Program
from ptxwheel.errors import ArgumentError, AssemblyError, DriverError, UnsupportedError
from ptxwheel.hardware import Dimensions
from ptxwheel.targets import VULKAN
from ptxwheel.vulkan import api, features
from ptxwheel.vulkan.batch import Streams
from ptxwheel.vulkan.context import Context
from ptxwheel.vulkan.pipelines import Compiler, Pipeline, Shader

_MADE_BY = "vulkan"
_SUBGROUP_SIZE = "SUBGROUP_SIZE"  # a constant of this name is also required of the driver
_SIZES = struct.Struct("<II")
_BLOCK_AND_FIRST_GROUP = struct.Struct("<QI")


class _Image(NamedTuple):
    """A cache entry holds the SPIR-V too, since a driver needs it even with a saved pipeline."""

    shader: Shader
    entries: list[str]
    saved: bytes = b""

    def to_bytes(self) -> bytes:
        code, constants, subgroup_size = self.shader
        record = json.dumps([self.entries, list(constants.items()), subgroup_size]).encode()
        return _SIZES.pack(len(record), len(code)) + record + code + self.saved

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        record_size, code_size = _SIZES.unpack_from(data)
        start = _SIZES.size + record_size
        entries, constants, subgroup_size = json.loads(data[_SIZES.size : start])
        return cls(
            Shader(data[start : start + code_size], dict(constants), subgroup_size),
            entries,
            data[start + code_size :],
        )


class Loader:
    """Pipelines are never destroyed, so each is made once."""

    def __init__(self, context: Context, streams: Streams, device: str) -> None:
        self.adapter, self.streams, self.device = context.adapter, streams, device
        self.compiler = Compiler(context)
        self._loaded: dict[bytes, LoadedShader] = {}  # by an image with nothing saved

    def is_cached(self, source: ModuleSource) -> bool:
        return any(self._slot(source).entries())

    def program(self, source: ModuleSource) -> Program:
        self._require_features(source)
        slot = self._slot(source)
        if (entry := next(slot.entries(), None)) is None:
            with slot.turn():
                if (entry := next(slot.entries(), None)) is None:
                    image = self._image(source)
                    return self._program(source, image, slot)
        return self._program(source, _Image.from_bytes(entry.cubin))

    def load(self, image: bytes) -> "LoadedShader":
        if image not in self._loaded:
            raise UnsupportedError("A Vulkan device runs the shaders of a bundle, and no PTX.")
        return self._loaded[image]

    def _program(self, source: ModuleSource, image: _Image, store_in: Slot | None = None) -> Program:
        bare = image._replace(saved=b"").to_bytes()
        if bare not in self._loaded:
            try:
                pipelines, saved = self.compiler.compile(image.shader, image.entries, image.saved)
            except DriverError as error:
                if error.name == api.DEVICE_LOST or not error.name:
                    raise
                raise AssemblyError(
                    f"The driver of {self.adapter} cannot compile {source}: {error}"
                ) from None
            self._loaded.setdefault(bare, LoadedShader(self, image.shader, pipelines, saved))
        if store_in:
            store_in.store(Entry(bare + self._loaded[bare].saved, _MADE_BY, api.VERSION))
        return Program(bare, "jit" if store_in else "cache", _MADE_BY, self, is_cubin=False)

    def _slot(self, source: ModuleSource) -> Slot:
        adapter = self.adapter
        driver = (
            adapter.vendor_id,
            adapter.device_id,
            adapter.name,
            adapter.driver_version,
            adapter.driver_label,
        )
        # The limit is there because a hit is not checked against it again.
        return source.slot(VULKAN, {"driver": [*driver, adapter.cache_uuid.hex(), adapter.shared_bytes]})

    def _require_features(self, source: ModuleSource) -> None:
        adapter = self.adapter
        if missing := [
            name for name in features.needed_for(source.info.capabilities) if name not in adapter.features
        ]:
            raise UnsupportedError(
                f"{source} needs the Vulkan feature {' and '.join(missing)}, which {adapter} lacks. "
                f"A newer driver may have it. {api.INSTALL_ADVICE}"
            )
        size = source.constants.get(_SUBGROUP_SIZE)
        if size and size not in adapter.granted_subgroup_sizes:
            granted = " or ".join(map(str, adapter.granted_subgroup_sizes)) or "no size"
            raise UnsupportedError(
                f"{source} needs subgroups of {size}, and {adapter} grants {granted}. "
                f"Choose another {_SUBGROUP_SIZE}."
            )
        for name, function in source.info.functions.items():
            sides = function.workgroup
            too_wide = any(side > most for side, most in zip(sides, adapter.largest_workgroup, strict=True))
            most = min(adapter.most_threads, size * adapter.most_subgroups) if size else adapter.most_threads
            if too_wide or math.prod(sides) > most or (size and sides[0] % size):
                raise UnsupportedError(
                    f"{name} of {source} has workgroups of {sides}, and {adapter} takes up to {most} "
                    f"invocations{f' in whole subgroups of {size}' if size else ''}. Change its numthreads."
                )

    def _image(self, source: ModuleSource) -> _Image:
        from ptxwheel.spirv import SpirvModule  # a cache hit need not import it

        code, info = source.spirv(), source.info
        if (needed := SpirvModule(code).workgroup_bytes(source.constants)) > self.adapter.shared_bytes:
            raise UnsupportedError(
                f"{source} needs {needed:,} bytes of shared memory, and {self.adapter} has "
                f"{self.adapter.shared_bytes:,}. Choose a smaller tile."
            )
        constants = {info.constant_ids[name]: value for name, value in source.constants.items()}
        shader = Shader(code, constants, source.constants.get(_SUBGROUP_SIZE, 0))
        return _Image(shader, [each.symbol for each in info.functions.values()])


class LoadedShader:
    def __init__(self, loader: Loader, shader: Shader, pipelines: dict[str, Pipeline], saved: bytes) -> None:
        self.device, self.saved = loader.device, saved
        self._loader, self._shader, self._pipelines = loader, shader, pipelines

    def entry(self, symbol: str, offsets: Sequence[int] = (), size: int = 0) -> "EntryPoint":
        return EntryPoint(self._loader, self._shader, symbol, self._pipelines[symbol])

    def write(self, symbol: str, data: bytes, stream: int) -> NoReturn:
        raise UnsupportedError("A shader has no variables to write: pass a pointer, or use a constant.")


class EntryPoint:
    def __init__(self, loader: Loader, shader: Shader, name: str, pipeline: Pipeline) -> None:
        self._loader, self._shader, self._name, self._pipeline = loader, shader, name, pipeline

    def launch(
        self,
        parameters: bytes,
        grid: Dimensions,
        block: Dimensions,
        shared: int,
        stream: int,
        cooperative: bool = False,
        cluster: Dimensions | None = None,
        dependent: bool = False,
    ) -> None:
        adapter = self._loader.adapter
        if shared or cooperative or cluster:
            raise UnsupportedError(
                "Vulkan has no dynamic shared memory, cooperative launch or clusters: leave out shared=, "
                "cooperative= and cluster=. A constant can give the size of a groupshared array."
            )
        if any(count > most for count, most in zip(grid, adapter.largest_grid, strict=True)):
            raise ArgumentError(
                f"grid={grid} is more than the {adapter.largest_grid} workgroups that {adapter} takes: "
                "use another axis, or several launches."
            )
        with self._loader.streams.batch(stream) as batch:
            batch.dispatch(self._pipeline, parameters, grid)

    def launch_in_parts(self, block: bytes, groups: int, stream: int, groups_per_submission: int) -> None:
        """For a shader that takes `(Block* block, uint first_group)`, with a block and a grid of any size.

        Drivers reset a GPU that one submission keeps busy for about two seconds.
        """
        step = min(self._loader.adapter.largest_grid[0], groups_per_submission)
        with self._loader.streams.batch(stream) as batch:
            place = batch.scratch(len(block))
            batch.scatter(place, [0], block, len(block))
            for first in range(0, groups, step):
                if first:
                    batch.run()
                pushed = _BLOCK_AND_FIRST_GROUP.pack(place.address, first)
                batch.dispatch(self._pipeline, pushed, (min(step, groups - first), 1, 1))

    def resident_blocks(self, threads: int, shared: int) -> NoReturn:
        raise UnsupportedError("Vulkan does not say how many workgroups run at once: see `statistics`.")

    def statistics(self) -> dict[str, float]:
        return self._loader.compiler.statistics(self._shader, self._name)
