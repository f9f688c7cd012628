"""The installed bundle's modules, for tests that launch nothing."""

import functools
from pathlib import Path

from ptxwheel.devices import nominal_device
from ptxwheel.fattn.planning.planner import Planner
from ptxwheel.loader.discovery import find_bundle
from ptxwheel.targets import parse_target

KERNELS = Path(__file__).parents[2] / "kernels" / "fattn"


@functools.cache
def bundle():
    return find_bundle("fattn", "ptxwheel")


def exports(target):
    return {name: info.exports for name, info in bundle().modules(target).items()}


def modules_that_begin_at(target):
    """Those whose PTX no earlier target has."""
    records = {each: bundle().modules(each).records for each in bundle().ptx_targets}
    earlier = [
        record["parts"]
        for each in records
        if each < parse_target(target)
        for record in records[each].values()
    ]
    return [name for name, record in records[parse_target(target)].items() if record["parts"] not in earlier]


def planner(target, arch=None):
    return Planner(exports(target), nominal_device(parse_target(arch or target.rstrip("a"))))
