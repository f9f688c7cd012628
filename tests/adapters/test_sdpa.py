"""`scaled_dot_product_attention` against PyTorch's own."""

import contextlib
import itertools

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.torch import prepare_mask
from ptxwheel.torch import scaled_dot_product_attention as sdpa
from tests.support.adapter_checks import falls_back, no_unexpected_fallback  # noqa: F401
from tests.support.torch_reference import assert_close, random


def assert_like_torch(q, k, v, attn_mask=None, **options):
    out = sdpa(q, k, v, attn_mask, **options)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_close(out, torch_sdpa(q.double(), k.double(), v.double(), attn_mask, **options))
    assert out.dtype == q.dtype
    return out


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (3, 70), (70, 3), (1, 5)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_causality_aligns_to_the_top_left(device, queries, keys, is_causal):
    assert_like_torch(random(2, 3, queries, 64), *random(2, 2, 3, keys, 64), is_causal=is_causal, scale=0.2)


@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((2, 6, 5, 32), (2, 2, 7, 32), (2, 2, 7, 32), True),
        ((2, 6, 5, 32), (2, 2, 7, 32), (2, 3, 7, 32), True),
        ((2, 6, 5, 32), (2, 1, 7, 32), (2, 1, 7, 16), False),
        ((1, 1, 5, 32), (2, 3, 7, 32), (2, 3, 7, 32), False),
        ((2, 3, 5, 32), (1, 3, 7, 32), (7, 32), False),
        ((5, 20), (7, 20), (7, 3), False),
        ((4, 5, 32), (2, 7, 32), (2, 7, 32), True),
        ((2, 3, 2, 5, 32), (2, 1, 2, 7, 32), (3, 2, 7, 32), False),
        ((0, 2, 5, 32), (0, 2, 7, 32), (0, 2, 7, 32), False),
    ],
    ids=str,
)
def test_shapes_and_broadcasting(device, q, k, v, enable_gqa):
    assert_like_torch(random(*q), random(*k), random(*v), enable_gqa=enable_gqa)


@pytest.mark.parametrize("shape", [(5, 7), (3, 1, 7), (2, 1, 5, 7), (2, 3, 5, 7)])
def test_masks(device, shape):
    q, (k, v) = random(2, 3, 5, 32, dtype=torch.bfloat16), random(2, 2, 3, 7, 32, dtype=torch.bfloat16)
    visible = torch.rand(shape) < 0.6
    visible[..., 0] = True
    for mask in (visible, torch.randn(shape), torch.where(visible, 0, -torch.inf).bfloat16()):
        assert_like_torch(q, k, v, mask)
    assert_like_torch(q.expand(4, *q.shape), k, v, visible)
    assert_close(sdpa(q, k, v, prepare_mask(visible)), sdpa(q, k, v, visible))
    assert_close(sdpa(q, k, v, visible, is_causal=True), sdpa(q, k, v, visible.expand(2, 3, 5, 7).tril()))


def test_autocast(device):
    q, k, v = torch.randn(3, 1, 2, 5, 32)
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(q, k, v)
    assert torch.equal(out, sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_autocast_leaves_float64_alone(device):
    q = torch.randn(1, 2, 5, 32, dtype=torch.float64)
    with torch.autocast(device, torch.bfloat16), falls_back("torch.float64"):
        assert torch.equal(sdpa(q, q, q), torch_sdpa(q, q, q))


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("bias", "expected"), [(causal_upper_left, [1, 1.5]), (causal_lower_right, [2.5, 3])]
)
def test_causal_bias_objects(device, monkeypatch, bias, expected, dtype, patched):
    if patched:  # the bias then no longer recognises PyTorch's own function
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    q, k = torch.zeros(1, 1, 2, 8, dtype=dtype), random(1, 1, 5, 8, dtype=dtype)
    v = torch.arange(1, 6, dtype=dtype)[:, None].expand(1, 1, 5, 8)
    with falls_back("float32") if dtype == torch.float32 else contextlib.nullcontext():
        assert_close(sdpa(q, k, v, bias(2, 5))[0, 0, :, 0], torch.tensor(expected))


def test_a_causal_bias_must_fit(device):
    q, k = random(1, 1, 2, 8), random(1, 1, 5, 8)
    with pytest.raises(ArgumentError, match="for 2 queries and 4 keys, but there are 2 and 5"):
        sdpa(q, k, k, causal_lower_right(2, 4))
    with pytest.raises(ArgumentError, match="is_causal must be False"):
        sdpa(q, k, k, causal_upper_left(2, 5), is_causal=True)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize(("size", "mask"), [(8, None), (8, "additive"), (5, None)])
def test_the_layout_follows_the_query(device, order, size, mask):
    q, k, v = random(3, 2, 4, 3, size)
    q = q.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)
    out = assert_like_torch(q, k, v, mask and random(3, 3))
    assert out.stride() == q.stride()


def test_the_layout_for_a_query_inside_a_packed_tensor(device):
    q, k, v = random(2, 3, 3, 4, 8).permute(2, 0, 3, 1, 4)
    assert assert_like_torch(q, k, v).transpose(1, 2).is_contiguous()
    assert sdpa(*random(3, 2, 2, 3, 8)).view(4, 3, 8).shape == (4, 3, 8)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "low"),
    [(torch.float16, -65504), (torch.float32, -1e5), (torch.float32, -1e12), (torch.float32, -3.4e38)],
)
def test_only_minus_infinity_hides_a_whole_row(device, dtype, low, is_causal):
    q, k, v = random(3, 2, 2, 5, 16)
    mask = torch.zeros(2, 1, 1, 5, dtype=dtype)
    mask[0], mask[1, ..., :2] = low, low
    mask[0, ..., 4] = -torch.inf
    whole = mask.float().expand(2, 1, 5, 5)
    whole = whole.masked_fill(torch.ones(5, 5, dtype=torch.bool).triu(1), -torch.inf) if is_causal else whole
    expected = torch_sdpa(q.float(), k.float(), v.float(), whole)
    # fp32 keeps only two decimals of a score that is added to -1e5.
    torch.testing.assert_close(sdpa(q, k, v, mask, is_causal=is_causal).float(), expected, atol=0.02, rtol=0)
    assert not sdpa(q, k, v, torch.full((5, 5), -torch.inf)).any()


def test_tensors_as_numbers_and_other_kinds_of_tensor(device):
    q, k, v = random(3, 1, 2, 5, 32)
    expected = sdpa(q, k, v, scale=0.5)
    assert torch.equal(sdpa(q, k, v, dropout_p=torch.tensor(0.0), scale=torch.tensor(0.5)), expected)
    assert torch.equal(sdpa(q, torch.nn.Parameter(k, requires_grad=False), v, scale=0.5), expected)
    assert not sdpa(q, k[:, :, :0], v[:, :, :0]).any()


def test_a_lazily_negated_view(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    q, k, v = random(3, 1, 2, 5, 32)
    assert torch.equal(sdpa(q, torch._neg_view(-k), v), sdpa(q, k, v))


def test_refusals(device):
    q, k = random(2, 4, 5, 32), random(2, 2, 5, 32)
    with pytest.raises(ArgumentError, match="enable_gqa=True"):
        sdpa(q, k, k)
    with pytest.raises(ArgumentError, match="do not broadcast"):
        sdpa(q, q, random(3, 4, 5, 32))
    with pytest.raises(ArgumentError, match="does not broadcast"):
        sdpa(q[:, :1], q[:, :1], q[:, :1], random(3, 5, 5))
    with pytest.raises(ArgumentTypeError, match="must have one type"):
        sdpa(q, q.float(), q)
    with pytest.raises(ArgumentTypeError, match="attn_mask must be a torch tensor"):
        sdpa(q, q, q, [[True]])


class Logged(torch.Tensor):
    """A subclass whose attention ends in `torch.nn.functional`, as many do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not torch_sdpa:
            return super().__torch_function__(func, types, args, kwargs)
        plain = [each.as_subclass(torch.Tensor) for each in args[:3]]
        return 2 * torch.nn.functional.scaled_dot_product_attention(*plain)


def _jagged(attend, q):
    nested = torch.nested.nested_tensor(
        [q[0, :, :3].transpose(0, 1), q[1].transpose(0, 1)], layout=torch.jagged
    )
    return attend(*[nested.transpose(1, 2)] * 3).values()


def _tangent(attend, q):
    with forward_ad.dual_level(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(q, torch.ones_like(q)), q, q)).tangent


NOT_COVERED = {
    "torch.float32": lambda attend, q: attend(*[q.float()] * 3, is_causal=True),
    "nested": _jagged,
    "torch.vmap": lambda attend, q: torch.vmap(attend)(q, q, q),
    "Logged, a subclass": lambda attend, q: attend(q, q.as_subclass(Logged), q),
    "dropout": lambda attend, q: attend(*[q.tile(9)] * 3, dropout_p=0.5),
    "forward-mode": _tangent,
    "head sizes": lambda attend, q: attend(*[q.tile(20)] * 3),
}


@pytest.mark.parametrize("reason", NOT_COVERED)
def test_what_is_not_covered_goes_to_pytorch_with_one_warning(device, monkeypatch, reason):
    def call(attend):
        torch.manual_seed(1)
        return NOT_COVERED[reason](attend, q)

    q = random(2, 2, 5, 32)
    expected = call(torch_sdpa)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    with falls_back(reason):
        assert_close(call(sdpa), expected)
        assert_close(call(sdpa), expected)
    monkeypatch.setenv("PTXWHEEL_FALLBACK", "error")
    with pytest.raises(UnsupportedError, match=f"PTXWHEEL_FALLBACK=error .*{reason}"):
        call(sdpa)


def test_pytorch_gets_prepared_masks_and_causality_as_one_tensor(device):
    q, visible = torch.randn(2, 2, 70, 8), torch.rand(2, 1, 70, 70) < 0.7
    with falls_back("float32"):
        out = sdpa(q, q, q, prepare_mask(visible), is_causal=True)
    assert_close(out, torch_sdpa(q, q, q, visible.tril()))


def test_host_tensors_never_reach_the_kernels_unasked(monkeypatch):
    monkeypatch.delenv("PTXWHEEL_DEVICE", raising=False)
    q = random(1, 1, 4, 8)
    with falls_back("PTXWHEEL_DEVICE=cpu"):
        assert torch.equal(sdpa(q, q, q), torch_sdpa(q, q, q))
    with falls_back("on meta"):
        assert sdpa(*[q.to("meta")] * 3).shape == q.shape
    monkeypatch.setenv("PTXWHEEL_FALLBACK", "raise")
    with pytest.raises(ArgumentError, match=r"PTXWHEEL_FALLBACK: .*choose from: warn, error"):
        sdpa(q, q, q)


def test_a_compiled_call_keeps_the_layout_and_takes_a_causal_bias(device):
    def layer(q, k):
        return sdpa(q, k, k, bias).view(4, 3, 8)

    q, k, bias = random(2, 2, 3, 8), random(2, 2, 5, 8), causal_lower_right(3, 5)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(q, k), layer(q, k))
