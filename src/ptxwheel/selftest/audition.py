"""The process in which `ptxwheel tune` tries an add-on module. Its arguments are two files: see `hold`."""

import functools
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from ptxwheel.errors import AssemblyError
from ptxwheel.fattn import FlashAttention
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.launch.seals import seal_of
from ptxwheel.fattn.planning.tiles import Tile
from ptxwheel.fattn.tuning import inputs
from ptxwheel.fattn.tuning.audition import Audition, Verdict, answer
from ptxwheel.fattn.tuning.bench import Bench
from ptxwheel.fattn.tuning.search import Search
from ptxwheel.loader.discovery import find_bundle
from ptxwheel.selftest.reference import WrongResultError
from ptxwheel.selftest.tcgen05 import checks_of_code
from ptxwheel.selftest.trial import Trial, run_check
from ptxwheel.supervision import stop_after
from ptxwheel.targets import parse_target


def _judge(audition: Audition, begin: Callable[[str], None]) -> Verdict:
    arch, target, shape = parse_target(audition.arch), parse_target(audition.target), audition.shape
    kernel = FlashAttention(find_bundle("fattn", "ptxwheel"), arch, audition.device, target)
    kernel.planner = kernel.planner.trusting()
    bench = Bench(kernel)
    search = Search(bench, inputs.make_calls(bench, audition.model, shape), shape)
    rival = search.start(audition.rival)
    features = rival.plan.features
    tiles = kernel.planner.addon_tiles(features, shape.qk_size, shape.v_size)
    (tile,) = (each for each in tiles if each.module == audition.module)

    begin("assembling it")
    try:
        seal = seal_of(kernel, tile, features)
    except AssemblyError as error:
        return Verdict(tile.module, "unavailable", f"It needs CUDA 12.9. {error}")
    if seal not in audition.passed_seals:
        _check(kernel, tile, features, begin)

    begin(f"timing {shape.queries} queries and {shape.keys} keys")
    if (rivals := search.challenge(rival, tile)) is None:
        raise WrongResultError("Its result differs from that of the usual kernels.")
    rival, own = rivals
    outcome = "faster" if own.beats(rival) else "slower"
    return Verdict(tile.module, outcome, plan=own.plan, cost=own.cost, rival_cost=rival.cost, seal=seal)


def _check(kernel: FlashAttention, tile: Tile, features: Features, begin: Callable[[str], None]) -> None:
    for check in checks_of_code(tile.qk_size, features.lower_bound):
        begin(f"checking {check.name}")
        try:
            run_check(check, Trial(kernel, features.dtype), tile.module)
        except WrongResultError as error:
            raise WrongResultError(f"In the check of {check.name}: {error}") from None


def main(audition: Audition, answers: Path) -> None:
    stop_after(audition.seconds)
    try:
        verdict = _judge(audition, functools.partial(answer, answers))
    except WrongResultError as error:
        verdict = Verdict(audition.module, "wrong", str(error))
    except Exception as error:
        verdict = Verdict(audition.module, "error", f"{type(error).__name__}: {error}")
    answer(answers, verdict)


if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2]))
