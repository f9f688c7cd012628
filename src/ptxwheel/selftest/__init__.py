"""Checks each family of fattn's kernels against float64, on any device.

`supervisor` starts `child` for each family, and `child` runs that family's `checks`. Only the child needs
NumPy. docs/cli.md is the manual.
"""

from ptxwheel.targets import VULKAN, Target

__all__: list[str] = []

FAMILIES = {
    "simt": "attention on CUDA cores",
    "decode": "attention for few queries",
    "prefill": "attention for many queries",
    "wgmma": "attention by wgmma and TMA",
    "tcgen05": "attention by tcgen05 and TMA",
    "matrix": "attention by Vulkan's cooperative matrices",
    "merge": "joins the results of split or separate keys",
    "append": "writes to a KV cache, with rotary embedding",
    "prepare_mask": "casts a mask and classifies its tiles",
    "quantised": "writes and reads q8_0, q4_0 and fp8 caches",
    "backward": "the backward pass, and dropout",
}


def families_for(arch: Target) -> list[str]:
    absent = ["simt", "wgmma", "backward"] if arch == VULKAN else ["matrix"]
    absent += [] if Target(10, 0, "f").runs_on(arch) else ["tcgen05"]
    return [family for family in FAMILIES if family not in absent]
