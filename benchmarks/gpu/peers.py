"""PyTorch's attention kernels. Like fattn, each takes and gives [batch, length, heads, head size]."""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

CUDNN, FLASH, EFFICIENT, FLEX = "cuDNN", "FlashAttention-2", "memory-efficient", "FlexAttention"
MATMUL, FLASH_4 = "matmul + softmax", "flash-attn-4"
_BACKENDS = {
    CUDNN: SDPBackend.CUDNN_ATTENTION,
    FLASH: SDPBackend.FLASH_ATTENTION,
    EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
}


def _heads_second(function, q, k, v, **options):
    grouped = {"enable_gqa": True} if q.shape[2] != k.shape[2] else {}
    return function(*(x.transpose(1, 2) for x in (q, k, v)), **grouped, **options).transpose(1, 2)


def pinned(name):
    """A context in which PyTorch's attention uses this backend or raises."""
    return sdpa_kernel(_BACKENDS[name])


def sdpa(name, q, k, v, **options):
    with pinned(name):
        return _heads_second(torch.nn.functional.scaled_dot_product_attention, q, k, v, **options)


def flex(rig, visible, length):
    """FlexAttention for `visible(query, key)`, with its block mask built once."""

    def rule(batch, head, query, key):
        return visible(query, key)

    @functools.cache
    def build():  # at the first call, so that a failure here is this peer's alone
        blocks = visible and create_block_mask(rule, None, None, length, length, device=rig.device)
        return functools.partial(_heads_second, rig.compile(flex_attention), block_mask=blocks)

    return lambda q, k, v: build()(q, k, v)


def flash_attn_4(q, k, v, causal):
    from flash_attn.cute import flash_attn_func

    if flash_attn_func.__module__.startswith("ptxwheel"):
        raise ImportError("flash_attn.cute is ptxwheel's stand-in")
    return flash_attn_func(q, k, v, causal=causal)[0]


def matmul(q, k, v):
    scores = (q * q.shape[-1] ** -0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)


def folded(function, q, k, v):
    """Run with each KV head's group of query heads as more query rows, so that K and V are read once."""
    queries, kv_heads = q.shape[1], k.shape[2]
    rows = q.unflatten(2, (kv_heads, -1)).transpose(2, 3).flatten(1, 2)
    return function(rows, k, v).unflatten(1, (queries, -1)).transpose(2, 3).flatten(2, 3)
