"""Arguments mean what they mean in flash-attn 2 and 3, and errors name them as the caller wrote them."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch

from ptxwheel import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from ptxwheel import flash_attn_interface as fa3
from ptxwheel.flash_attn import flash_attn_interface as fa2
from ptxwheel.torch import scaled_dot_product_attention as sdpa
from tests.support.torch_reference import assert_close, assert_same_gradients, attend, int32, learned, random


def by_fa2(q, k, v, starts_q, starts_k, used, table=None, padding=None):
    options = {"block_table": table, "seqused_k": used, "leftpad_k": padding}
    return fa2._flash_attn_varlen_forward(q, k, v, starts_q, starts_k, 2, 8, 0.0, 0.3, True, **options)[0]


def by_fa3(q, k, v, starts_q, starts_k, used, table=None, padding=None):
    return fa3._flash_attn_forward(
        q, k, v, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, seqused_k=used, page_table=table,
        leftpad_k=padding, softmax_scale=0.3, causal=True,
    )[0]  # fmt: skip


@pytest.mark.parametrize("forward", [by_fa2, by_fa3])
def test_seqused_k_decides_in_a_paged_cache(device, forward):
    q, (k, v) = random(2, 2, 16), random(2, 2, 4, 2, 16)
    out = forward(q, k, v, int32([0, 2]), int32([0, 0]), int32([5]), table=int32([[1, 0]]))
    assert_close(out, attend(q, *(x.flip(0).flatten(0, 1)[:5] for x in (k, v)), 0.3, True)[0])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("forward", [by_fa2, by_fa3])
def test_seqused_k_decides_in_packed_keys_which_sequences_may_then_share(device, forward, compiled):
    q, (k, v) = random(4, 2, 16), random(2, 12, 2, 16)
    call = torch.compile(forward, fullgraph=True, backend="aot_eager") if compiled else forward
    for padding, ranges in ((None, [slice(3, 8), slice(1, 9)]), (int32([1, 2]), [slice(4, 8), slice(3, 9)])):
        out = call(q, k, v, int32([0, 2, 4]), int32([3, 1, 0]), int32([5, 8]), padding=padding)
        expected = [
            attend(x, k[keys], v[keys], 0.3, True)[0] for x, keys in zip(q.chunk(2), ranges, strict=True)
        ]
        assert_close(out, torch.cat(expected))


def test_gradients_stop_at_seqused_k(device):
    q, k, v = learned(2, 2, 16), learned(6, 2, 16), learned(6, 2, 16)
    out = fa3.flash_attn_varlen_func(q, k, v, int32([0, 2]), int32([0, 6]), 2, 6, seqused_k=int32([4]))
    assert_same_gradients(out, attend(q, k[:4], v[:4])[0], (q, k, v))


def test_only_the_public_functions_count_qv_in_the_default_scale(device):
    q, k, (qv, v) = random(1, 4, 2, 16), random(1, 4, 2, 16), random(2, 1, 4, 2, 48)
    joined = torch.cat([q, qv], -1), torch.cat([k, v], -1), v
    assert_close(fa3._flash_attn_forward(q, k, v, qv=qv)[0], attend(*joined, 16**-0.5)[0])
    assert_close(fa3.flash_attn_with_kvcache(q, k, v, qv=qv), attend(*joined, 64**-0.5)[0])


def test_a_result_is_not_rounded_or_repeated_to_fit_its_place(device):
    x = random(1, 4, 2, 16, dtype=torch.bfloat16)
    out, lse, *_ = fa3._flash_attn_forward(x, x, x)
    with pytest.raises(ArgumentTypeError, match=r"^out_ is torch\.float16"):
        fa3._flash_attn_forward(x, x, x, out_=x.half())
    with pytest.raises(ArgumentTypeError, match=r"^dk is torch\.float16"):
        fa3._flash_attn_backward(x, x, x, x, out, lse, dk=x.half())
    with pytest.raises(ArgumentError, match=r"^out has shape \[3, 4, 2, 16\]"):
        fa3.flash_attn_combine(out[None], lse.mT[None], out=x.repeat(3, 1, 1, 1))


def test_one_length_for_all_sequences_is_not_truncated(device):
    x = random(1, 4, 2, 16)
    with pytest.raises(ArgumentTypeError, match=r"^cache_seqlens is float32"):
        fa2.flash_attn_with_kvcache(x, x, x, cache_seqlens=torch.tensor(2.7))
    two, wrapped = [
        fa2.flash_attn_with_kvcache(x, x, x, cache_seqlens=torch.tensor(n)) for n in (2, 2**32 + 2)
    ]
    assert_close(two, attend(x, x[:, :2], x[:, :2])[0])
    assert not torch.equal(wrapped, two)


def mistakes():
    """Each call, by the start of its error."""
    x, wide, ends = random(1, 4, 2, 16), torch.tensor([1]), int32([0, 4])
    new, cache, zero = x[:, :1], x.clone(), int32([0])
    for name in ("cache_seqlens", "cache_leftpad", "cache_batch_idx"):
        for module in (fa2, fa3):
            yield f"{name} is int64", module.flash_attn_with_kvcache, (x, x, x), {name: wide}
            appending = {"cache_seqlens": zero, name: wide}
            yield f"{name} is int64", module.flash_attn_with_kvcache, (x, cache, x + 1, new, new), appending
    for name in ("seqused_k", "leftpad_k"):
        packed = x[0], x[0], x[0], ends, ends, 4, 4, 0.0, 1.0, False
        yield f"{name} is int64", fa2._flash_attn_varlen_forward, packed, {name: wide}
    for name in ("seqused_k", "leftpad_k", "kv_batch_idx"):
        yield f"{name} is int64", fa3._flash_attn_forward, (x, x, x), {name: wide}
    yield "page_table is int64", fa3.flash_attn_with_kvcache, (x, x, x), {"page_table": wide[None]}
    yield "cache_seqlens has shape", fa2.flash_attn_with_kvcache, (x, x, x), {"cache_seqlens": ends}
    yield "v_cache is bfloat16", fa2.flash_attn_with_kvcache, (x, x, x.bfloat16()), {}
    yield (
        "k_new is float32",
        fa3._flash_attn_forward,
        (x, cache, x + 1, new.float(), new),
        {"seqused_k": zero},
    )
    yield "seqused_k is 9", fa3._flash_attn_forward, (x, x, x), {"seqused_k": 9}
    yield (
        "seqused_k is int64",
        fa3.flash_attn_varlen_func,
        (x[0], x[0], x[0], ends, ends, 4, 4, None, wide),
        {},
    )
    yield (
        "cu_seqlens is int64",
        fa2.flash_attn_varlen_qkvpacked_func,
        (random(4, 3, 2, 16), ends.long(), 4),
        {},
    )
    yield "softmax_scale must be finite", fa2.flash_attn_func, (x, x, x), {"softmax_scale": 1e31}
    yield "dropout_p is a probability", fa2.flash_attn_func, (x, x, x, 1.5), {}
    yield "window_size must be two integers", fa2.flash_attn_func, (x, x, x), {"window_size": (1.5, 0)}
    yield "qv is torch.float32", fa3.flash_attn_func, (x, x, x), {"qv": x.float()}
    yield "k_descale is int64", fa3.flash_attn_func, (x, x.to(torch.float8_e4m3fn), x), {"k_descale": wide}
    lse = torch.zeros(1, 2, 4)
    yield "sequed_k is int64", fa3._flash_attn_backward, (x, x, x, x, x, lse), {"sequed_k": wide}
    yield "softmax_lse is float16", fa3._flash_attn_backward, (x, x, x, x, x, lse.half()), {}
    yield "attn_mask is int64", sdpa, (x, x, x, wide), {}
    yield "attn_mask has shape", sdpa, (x, x, x, torch.ones(3, 3, dtype=torch.bool)), {}
    yield "key has shape", sdpa, (x, x[..., :8], x), {}
    yield "dropout_p is a probability", sdpa, (x, x, x, None, 1.5), {}


def test_errors_name_the_callers_argument(device):
    for start, function, arguments, options in mistakes():
        with pytest.raises(Error) as caught:
            function(*arguments, **options)
        assert str(caught.value).startswith(start)


def test_so_do_the_errors_of_a_compiled_call_and_of_a_backward_pass(device):
    x = random(1, 4, 2, 16)
    compiled = torch.compile(fa2.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    for new in ((), (x, x)):
        with pytest.raises(ArgumentTypeError, match=r"^cache_seqlens is int64"):
            compiled(x, x + 1, x + 2, *new, cache_seqlens=torch.tensor([0]))
    out = fa3.flash_attn_with_kvcache(learned(1, 4, 2, 16), x, x, page_table=int32([[0]]))
    with pytest.raises(UnsupportedError, match="does not take page_table"):
        out.sum().backward()
