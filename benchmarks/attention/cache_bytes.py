"""The bytes that a long decode reads from a quantised cache, counted on the CPU device acting as an H100."""

import argparse
import sys

import numpy as np

from benchmarks.measuring import verdict
from ptxwheel import cpu, load_kernel
from ptxwheel.fattn.check.formats import Format, Row

MOST_OVER_CACHE = 1.1
KEYS = 32768
# Heads, KV heads, and the head sizes of K and V. Where V is smaller, it is a view of K.
MODELS = {
    "Llama 3": (32, 8, 128, 128),
    "gpt-oss": (64, 8, 64, 64),
    "Gemma": (16, 8, 256, 256),
    "Gemma 4": (32, 4, 512, 512),
    "DeepSeek": (16, 1, 576, 512),
}


def decode(fattn, kind, heads, kv_heads, qk_size, v_size):
    """The counts of one call, and the bytes of its cache. Neither depends on the values."""
    k = np.zeros((1, KEYS, kv_heads, Row(kind, qk_size).width), np.uint8)
    v = k[..., : Row(kind, v_size).width] if v_size < qk_size else np.zeros_like(k)
    options = {"kv_format": kind.name}
    if kind is Format.fp8:
        options |= {"k_scale": 1.0, "v_scale": 1.0}
    with cpu.counting() as counts:
        fattn(np.zeros((1, 1, heads, qk_size), np.float16), k, v, **options)
    return counts, k.nbytes + (0 if v_size < qk_size else v.nbytes)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    fattn, worst = load_kernel("fattn", device="cpu", arch="9.0"), 0
    print("| Model | Format | Cache, MB | Bytes read ÷ cache |\n" + "|---" * 4 + "|")
    for model, shape in MODELS.items():
        for kind in list(Format)[1:]:
            counts, cache_bytes = decode(fattn, kind, *shape)
            worst = max(worst, ratio := counts.global_bytes_read / cache_bytes)
            print(f"| {model} | {kind.name} | {cache_bytes / 1e6:.0f} | {ratio:.2f} |", flush=True)
    print(f"Worst ratio {worst:.2f}, at most {MOST_OVER_CACHE}: {verdict(worst <= MOST_OVER_CACHE)}")
    return worst > MOST_OVER_CACHE


if __name__ == "__main__":
    sys.exit(main())
