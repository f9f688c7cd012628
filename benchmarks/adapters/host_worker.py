"""Times the adapters around a kernel that does nothing. `host_time.py` runs it, for either commit.

Each line on standard input asks for one round, which is answered with a line of JSON.
"""

import json
import sys
import time
import types

import torch
from transformers import AttentionInterface, AttentionMaskInterface

import ptxwheel.torch
from ptxwheel.torch import scaled_dot_product_attention
from ptxwheel.transformers import NAME, register

HEADS, KV_HEADS, HEAD_SIZE, KEYS = 32, 8, 128, 4096
CALLS = 2000


def cases():
    """Llama 3's decoding step, with the arguments that its layers pass, and a short prefill."""
    q, k = (
        torch.empty(1, *sizes, HEAD_SIZE, dtype=torch.bfloat16) for sizes in [(HEADS, 1), (KV_HEADS, KEYS)]
    )
    prompt = torch.empty(1, 64, HEADS, HEAD_SIZE, dtype=torch.bfloat16).transpose(1, 2)
    operators = sys.modules[ptxwheel.torch.kernel.__module__]
    operators._kernels[q.get_device()] = kernel = lambda q, k, v, **options: q
    register()
    attend = AttentionInterface()[NAME]
    mask = AttentionMaskInterface()[NAME](batch_size=1, q_length=1, kv_length=KEYS, q_offset=KEYS - 1)
    layer, positions = types.SimpleNamespace(is_causal=True), torch.tensor([[KEYS - 1]])
    return {
        "bare": lambda: kernel(q, k, k, causal=True),
        "sdpa, decode": lambda: scaled_dot_product_attention(q, k, k, enable_gqa=True),
        "sdpa, prefill": lambda: scaled_dot_product_attention(prompt, prompt, prompt, is_causal=True),
        "transformers, decode": lambda: attend(
            layer, q, k, k, mask, dropout=0.0, scaling=0.1, position_ids=positions, use_cache=True
        ),
    }


def microseconds(call):
    started = time.thread_time()
    for _ in range(CALLS):
        call()
    return (time.thread_time() - started) / CALLS * 1e6


if __name__ == "__main__":
    with torch.no_grad():
        calls = cases()
        for _ in sys.stdin:
            times = {name: microseconds(call) for name, call in calls.items()}
            bare = times.pop("bare")
            print(json.dumps({name: each - bare for name, each in times.items()}), flush=True)
