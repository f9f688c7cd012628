"""The bytes that a decode reads over those of its cache, and the multiprocessors that have work.

Both are counted on the CPU device, acting as a typical GPU of each architecture. A count is not a time.
"""

import argparse
import math
import sys
from typing import NamedTuple

import numpy as np

from benchmarks.measuring import verdict
from ptxwheel import cpu, load_kernel
from ptxwheel.fattn.check.formats import Format, Row


class Case(NamedTuple):
    like: str
    arch: str
    keys: int
    heads: int
    kv_heads: int
    qk_size: int
    v_size: int  # where it is smaller, V is a view of K
    most_over_cache: float | None  # the target
    formats: tuple[Format, ...] = tuple(Format)


class Reading(NamedTuple):
    cache_bytes: int
    over_cache: float
    busy: int  # multiprocessors with a block, if blocks are spread over all of them
    multiprocessors: int
    cluster: int
    launches: int


QUANTISED = tuple(kind for kind in Format if kind)
CASES = (
    Case("Llama 3", "9.0", 32768, 32, 8, 128, 128, 1.1, QUANTISED),
    Case("gpt-oss", "9.0", 32768, 64, 8, 64, 64, 1.1, QUANTISED),
    Case("Gemma", "9.0", 32768, 16, 8, 256, 256, 1.1, QUANTISED),
    Case("Gemma 4", "9.0", 32768, 32, 4, 512, 512, 1.1, QUANTISED),
    Case("DeepSeek", "9.0", 32768, 16, 1, 576, 512, 1.25),
    Case("Qwen2.5", "8.9", 6000, 14, 2, 64, 64, 1.1, (Format.plain,)),
    # With no clusters, a cache this small cannot both fill the GPU and outweigh what its splits read.
    Case("Qwen2.5", "8.9", 6000, 14, 2, 64, 64, None, QUANTISED),
    Case("DeepSeek", "8.9", 32768, 16, 1, 576, 512, None),
)


def decode(case, kind):
    """One call's counts, which do not depend on the values."""
    fattn = load_kernel("fattn", device="cpu", arch=case.arch)
    shape = 1, case.keys, case.kv_heads, Row(kind, case.qk_size).width
    k, v_in_k = np.zeros(shape, np.uint8 if kind else np.float16), case.v_size < case.qk_size
    v = k[..., : Row(kind, case.v_size).width] if v_in_k else np.zeros_like(k)
    options = {"kv_format": kind.name} if kind else {}
    if kind is Format.fp8:
        options |= {"k_scale": 1.0, "v_scale": 1.0}
    with cpu.counting() as counts:
        fattn(np.zeros((1, 1, case.heads, case.qk_size), np.float16), k, v, **options)
    plan, multiprocessors = fattn.plans[-1], fattn.properties.multiprocessors
    cache_bytes = k.nbytes + (0 if v_in_k else v.nbytes)
    # The plan is for a rounded length, so its last splits may have no keys.
    splits_with_keys = min(plan.splits.blocks, math.ceil(case.keys / plan.tile.keys))
    return Reading(
        cache_bytes=cache_bytes,
        over_cache=counts.global_bytes_read / cache_bytes,
        busy=min(plan.unsplit_blocks * splits_with_keys, multiprocessors),
        multiprocessors=multiprocessors,
        cluster=plan.splits.cluster,
        launches=counts.launches,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(dict.fromkeys(case.like for case in CASES))
    parser.add_argument("--like", nargs="+", choices=names, default=names, help="only these models' shapes")
    wanted, all_met = parser.parse_args().like, True
    print("| Like | GPU | Format | Cache, MB | Read ÷ cache | Target | Busy | Cluster | Launches |")
    print("|---" * 9 + "|")
    for case in (case for case in CASES if case.like in wanted):
        for kind in case.formats:
            read, most = decode(case, kind), case.most_over_cache
            all_met &= (met := most is None or read.over_cache <= most)
            cells = (
                *(case.like, case.arch, kind.name if kind else "fp16", f"{read.cache_bytes / 1e6:.1f}"),
                *(f"{read.over_cache:.3f}", f"{most}: {verdict(met)}" if most else ""),
                *(f"{read.busy} of {read.multiprocessors}", read.cluster, read.launches),
            )
            print("".join(f"| {cell} " for cell in cells) + "|", flush=True)
    return not all_met


if __name__ == "__main__":
    sys.exit(main())
