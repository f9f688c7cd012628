"""Launches attention's shaders with the parameter blocks and grids of the PTX kernels."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import cast

from ptxwheel.devices import Dimensions
from ptxwheel.devices.vulkan import VulkanDevice
from ptxwheel.devices.vulkan.loading import LoadedShader
from ptxwheel.errors import AssemblyError
from ptxwheel.fattn.check.layout import MAX_COUNT, require_at_most
from ptxwheel.fattn.launch.modules import Functions
from ptxwheel.fattn.planning.overrides import Table
from ptxwheel.fattn.planning.plan import Plan
from ptxwheel.fattn.vulkan.planner import VulkanPlanner
from ptxwheel.fattn.vulkan.tiles import EXPORTS, THREADS, Matrices
from ptxwheel.launch.module import Module
from ptxwheel.loader.kernel import Kernel
from ptxwheel.vulkan.adapters import DISCRETE

# A third of a second, at 1 TFLOP/s on a card and a tenth of that elsewhere.
_FLOPS_IN_A_SUBMISSION = {True: 3e11, False: 3e10}
_FEWEST_COUNTED_ROWS = 16  # with fewer, the time is that of reading K and V


class ShaderFunctions(Functions):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._device = cast(VulkanDevice, kernel.compute_device)
        self.adapter = self._device.adapter
        self.scope_for = functools.partial(self._device.scope, trusts_writable=True)

    def planner(self, table: Table) -> VulkanPlanner:
        return VulkanPlanner(self.adapter, self.kernel.properties, self._probe, table)

    def exports(self, module: str) -> Mapping[str, int]:
        return EXPORTS[module]

    def launcher(self, module: Module, function: str, plan: Plan | None = None) -> Callable[..., None]:
        entry = cast(LoadedShader, module.load()).entry(function)
        at_once = MAX_COUNT if plan is None else self._groups_per_submission(plan)

        def launch(
            block: bytes, grid: Dimensions, _: object, __: int, stream: int, dependent: bool = False
        ) -> None:
            require_at_most(grid[0] * grid[1], MAX_COUNT, "The number of workgroups")
            entry.launch_in_parts(block, grid[0] * grid[1], stream, at_once)

        return launch

    def _probe(self, matrices: Matrices) -> bool:
        """Whether the driver runs subgroups of the size that it granted, and multiplies matrices rightly."""
        try:
            probe = self.kernel.module(matrices.module("probe"), SUBGROUP_SIZE=matrices.subgroup_size)
        except AssemblyError:
            return False
        passed = self._device.array(bytes(4), (1,), "uint32")
        probe.function("probe")(passed, grid=1)
        return self._device.read(passed.view.pointer, 4) == struct.pack("<I", THREADS)

    def _groups_per_submission(self, plan: Plan) -> int:
        tile, kind = plan.tile, plan.kind
        keys = -(-plan.key_tiles // plan.schedule.splits) * tile.keys
        flops = 2 * max(tile.rows, _FEWEST_COUNTED_ROWS) * keys * (kind.qk_size + kind.v_size)
        return max(
            int(_FLOPS_IN_A_SUBMISSION[self.adapter.kind == DISCRETE] / flops), self.adapter.multiprocessors
        )
