"""Seals: a tuning table's record that an add-on module passed, on which GPU and as which code."""

import hashlib
import json

from ptxwheel.errors import Error
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.launch.modules import attention_request
from ptxwheel.fattn.planning.addons import Addons
from ptxwheel.fattn.planning.overrides import Table
from ptxwheel.fattn.planning.tiles import Tile
from ptxwheel.hardware import CPU
from ptxwheel.loader.kernel import Kernel
from ptxwheel.logs import log


def seal_of(kernel: Kernel, tile: Tile, features: Features) -> str:
    """This loads the module, since another assembler makes other code of the same PTX."""
    name, constants = attention_request(tile, features)
    info, gpu = kernel.info(name), kernel.properties
    cubin = kernel.module(name, **constants).cubin or b""  # with none, the driver assembles it
    where = gpu.name, str(gpu.arch), gpu.multiprocessors, kernel.compute_device.driver_version()
    facts = json.dumps([where, info.digest, info.resolve(constants)])
    return hashlib.sha256(facts.encode() + cubin).hexdigest()[:32]


def addons_of(kernel: Kernel, table: Table) -> Addons:
    verdicts: dict[tuple[Tile, Features], bool] = {}

    def admits(tile: Tile, features: Features) -> bool:
        if (tile, features) not in verdicts:
            if objection := _objection(kernel, table, tile, features):
                log.warning("%s is not used, and the usual kernels are, because %s", tile.module, objection)
            verdicts[tile, features] = not objection
        return verdicts[tile, features]

    exports = {name: kernel.info(name).exports for name in kernel.addons}
    return Addons(exports, kernel.properties, admits, are_harmless=kernel.device == CPU)


def _objection(kernel: Kernel, table: Table, tile: Tile, features: Features) -> str | None:
    seals = {winner.seal for winner in table.values() if winner.seal and winner.module == tile.module}
    try:
        if seals and seal_of(kernel, tile, features) in seals:
            return None
    except Error as error:
        return f"it cannot be loaded. {error}"
    return "`ptxwheel tune` has not passed it with this GPU, driver and code. Run that to use it."
