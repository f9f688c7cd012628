"""Checks each family of fattn's kernels against float64, on a GPU or the CPU device.

`supervisor` starts `child` for each family, and `child` runs that family's `checks`. Only the child needs
NumPy. docs/cli.md is the manual.
"""

__all__: list[str] = []

FAMILIES = {
    "simt": "attention on CUDA cores",
    "decode": "attention by mma.sync, for few queries",
    "prefill": "attention by mma.sync, for many queries",
    "wgmma": "attention by wgmma and TMA",
    "merge": "joins the results of split or separate keys",
    "append": "writes to a KV cache, with rotary embedding",
    "prepare_mask": "casts a mask and classifies its tiles",
    "quantised": "writes and reads q8_0, q4_0 and fp8 caches",
    "backward": "the backward pass, and dropout",
}
