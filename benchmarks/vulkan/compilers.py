"""What a GPU's own compiler makes of attention's shaders. Nothing is launched, so a drm-shim device will do.

It reads the statistics of Mesa's drivers for AMD and Intel. docs/performance.md says how to run those with
no GPU.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.measuring import run_parts
from benchmarks.vulkan import WITHOUT_DRIVER_CACHES
from ptxwheel import load_kernel
from ptxwheel.fattn.check.features import Element, Features, ScoreForm
from ptxwheel.fattn.check.formats import Format, Row
from ptxwheel.fattn.launch.modules import attention_request, merge_request

LEAST_FOR_CACHED = 20
OPTIONS = ("plain", "bf16", "masked", "everything", "q8_0", "q4_0", "fp8")
_CACHED_LOADS = 5

# Each column adds up what RADV or ANV calls these. Scratch memory also holds arrays that were not unrolled.
_COLUMNS = {
    "Registers": ("VGPRs", "Max live registers"),
    "Spills": ("Spilled VGPRs", "Spilled SGPRs", "Spills"),
    "Scratch bytes": ("Scratch size", "Scratch Memory Size"),
    "Shared bytes": ("LDS size", "Workgroup Memory Size"),
    "Instructions": ("Instructions",),
    "Subgroups per SIMD": ("Subgroups per SIMD",),
    "SIMD width": ("Max dispatch width",),
}


def _features(option, size):
    if option in Format.__members__ and option != "plain":
        return Features("float16", quantised=(Row(Format[option], size),) * 2)
    return {
        "plain": Features("float16"),
        "bf16": Features("bfloat16"),
        "masked": Features("float16", mask=Element.prepared),
        "everything": Features(
            "float16", ScoreForm.CAPPED, Element.float16, True, lower_bound=True, paged=True
        ),
    }[option]


def spills(options):
    """Every tile that the planner or the tuner may choose on this device."""
    fattn = load_kernel("fattn", device=options.device)
    adapter, columns, spilling, modules = fattn.compute_device.adapter, None, [], []
    print(f"{adapter.name}, {adapter.driver_label}")
    for size in options.head_size:
        for option in options.option:
            features = _features(option, size)
            for tile in fattn.planner.tiles(features, size, size):
                name, constants = attention_request(tile, features)
                found = fattn.module(name, **constants).function("attention").statistics()
                if not any(statistic in found for statistic in _COLUMNS["Spills"]):
                    sys.exit(f"This driver reports no spills. Its statistics: {', '.join(found) or 'none'}.")
                if columns is None:
                    columns = [column for column, names in _COLUMNS.items() if found.keys() & set(names)]
                    print(
                        f"| Head | Options | Tile | {' | '.join(columns)} |\n{'|---' * (3 + len(columns))}|"
                    )
                row = {column: sum(found.get(each, 0) for each in _COLUMNS[column]) for column in columns}
                label = f"{size} | {option} | {name} {tile.rows} x {tile.keys}"
                print(f"| {label} | {' | '.join(map(str, row.values()))} |", flush=True)
                modules.append(name)
                spilling += [label] if row["Spills"] or row["Scratch bytes"] else []
    targets = {
        f"{len(spilling)} of {len(modules)} shaders spill or use scratch memory, and none may": not spilling
    }
    if adapter.matrix_shapes and set(options.option) != {"bf16"}:
        with_matrices = [name for name in modules if name.startswith("matrix")]
        targets[f"{len(with_matrices)} shaders on cooperative matrices compile"] = bool(with_matrices)
    return targets


def _load(device, size, family):
    """The processor time and origin of a load of that family's largest tile, or None if it has none."""
    fattn, features = load_kernel("fattn", device=device), Features("float16")
    if not (tiles := [tile for tile in fattn.planner.tiles(features, size, size) if tile.family == family]):
        return None
    # Another module first pays for the imports, and for starting the compiler.
    name, constants = merge_request(features.dtype)
    fattn.module(name, **constants)
    name, constants = attention_request(tiles[-1], features)
    started = time.process_time()
    origin = fattn.module(name, **constants).origin
    return time.process_time() - started, origin


def pipelines(options):
    """`module` in a fresh process, with an empty cache and then a full one."""
    targets = {}
    for size in options.head_size:
        for family in ("decode", "prefill", "matrix"):
            with (
                tempfile.TemporaryDirectory() as empty,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
            ):
                os.environ["PTXWHEEL_CACHE_DIR"] = empty
                loads = [fresh.submit(_load, options.device, size, family) for _ in range(1 + _CACHED_LOADS)]
                loads = [load.result() for load in loads]
            os.environ["PTXWHEEL_CACHE_DIR"] = options.scratch
            if loads[0] is None:
                continue
            (first, *later), origins = zip(*loads, strict=True)
            if origins != ("jit", *["cache"] * _CACHED_LOADS):
                sys.exit(f"The loads of {family} came from {', '.join(origins)}.")
            cached = statistics.median(later)
            print(f"{family}, heads of {size}: first {first * 1e3:.0f} ms, cached {cached * 1e3:.2f} ms")
            claim = (
                f"{family}, heads of {size}: {first / cached:.0f} times sooner, at least {LEAST_FOR_CACHED}"
            )
            targets[claim] = first / cached >= LEAST_FOR_CACHED
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="vulkan:0", help="default: vulkan:0")
    parser.add_argument("--head-size", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument(
        "--option", nargs="+", choices=OPTIONS, default=OPTIONS, help="for spills; default: all"
    )
    with tempfile.TemporaryDirectory() as scratch:
        parser.set_defaults(scratch=scratch)
        os.environ.update(WITHOUT_DRIVER_CACHES, PTXWHEEL_CACHE_DIR=scratch)
        return run_parts(parser, {"spills": spills, "pipelines": pipelines})


if __name__ == "__main__":
    sys.exit(main())
