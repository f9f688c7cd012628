"""`ptxwheel.torch` against PyTorch's own attention, and under its compiler."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.torch import attention, prepare_mask
from ptxwheel.torch import scaled_dot_product_attention as sdpa
from tests.adapters.reference import assert_close, attend, int32, random


def assert_like_torch(q, k, v, attn_mask=None, **options):
    out = sdpa(q, k, v, attn_mask, **options)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_close(out, torch_sdpa(q.double(), k.double(), v.double(), attn_mask, **options))
    assert out.dtype == q.dtype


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


def test_refusals(device):
    q, k = random(2, 4, 5, 32), random(2, 2, 5, 32)
    with pytest.raises(ArgumentError, match="enable_gqa=True"):
        sdpa(q, k, k)
    with pytest.raises(ArgumentError, match="do not broadcast"):
        sdpa(q, q, random(3, 4, 5, 32))
    with pytest.raises(ArgumentTypeError, match="float32 and must be float16 or bfloat16"):
        sdpa(q.float(), q.float(), q.float())
    with pytest.raises(UnsupportedError, match="no dropout"):
        sdpa(q, q, q, dropout_p=0.5)
    with pytest.raises(UnsupportedError, match="forward-mode"), forward_ad.dual_level():
        sdpa(forward_ad.make_dual(q, torch.ones_like(q)), q, q)


def test_host_tensors_are_refused():
    with pytest.raises(ArgumentError, match="q is in host memory"):
        sdpa(*random(3, 1, 1, 4, 8))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("learned", range(4))
def test_no_gradient_is_dropped_silently(device, learned, compiled):
    inputs = [*(x.clone() for x in random(3, 1, 2, 5, 32)), random(5, 5)]
    expected = sdpa(*inputs)
    inputs[learned].requires_grad_()
    out = (torch.compile(sdpa, fullgraph=True, backend="aot_eager") if compiled else sdpa)(*inputs)
    assert torch.equal(out, expected)
    with pytest.raises(UnsupportedError, match="no backward pass"):
        out.sum().backward()


def test_the_fake_implementations_match_the_real_ones(device):
    q, k, v, lengths = random(2, 3, 4, 32), random(2, 9, 2, 32), random(2, 9, 2, 16), int32([4, 6])
    packed = {"cu_seqlens_q": int32([0, 2, 6]), "return_lse": True}
    rotary = {"q": q, "rotary_cos": random(9, 8), "rotary_sin": random(9, 8)}
    for operator, arguments, options in (
        (torch.ops.ptxwheel.attention, (q, k, v), {"window": (2, 1), "kv_lengths": lengths}),
        (torch.ops.ptxwheel.attention, (q.transpose(0, 1).contiguous().transpose(0, 1), k, v), {}),
        (torch.ops.ptxwheel.attention, (q, k, v), {"return_lse": True}),
        (torch.ops.ptxwheel.attention, (q.flatten(0, 1), k, v), packed),
        (torch.ops.ptxwheel.prepare_mask, (torch.ones(2, 1, 3, 70, dtype=torch.bool),), {}),
        (torch.ops.ptxwheel.append, (k, v, k[:, :3].clone(), v[:, :3].clone(), lengths), {}),
        (torch.ops.ptxwheel.append, (k, v, k[:, :3].clone(), v[:, :3].clone(), lengths), rotary),
    ):
        report = torch.library.opcheck(
            operator, arguments, options, test_utils=("test_schema", "test_faketensor")
        )
        assert set(report.values()) == {"SUCCESS"}


def layer(x, lengths):
    q, k, v = (2 * x).unbind(0)
    visible = torch.arange(k.shape[2]) < lengths[:, None, None, None]
    mask = prepare_mask(visible.expand(-1, 1, q.shape[2], -1))
    return sdpa(q, k[:, :1], v[:, :1], mask, enable_gqa=True) + sdpa(q[:, :, 2:], k, v, is_causal=True).sum()


def test_one_compiled_graph_serves_every_length(device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (7, 12, 70):
            x, lengths = random(3, 2, 4, length, 32), int32([length, 3])
            assert torch.equal(compiled(x, lengths), layer(x, lengths))


def test_export(device):
    class Block(torch.nn.Module):
        def forward(self, q, k):
            return attention(q, k, k, causal=True, softcap=3.0)

    q, k = random(1, 4, 2, 32), random(1, 6, 1, 32)
    program = torch.export.export(Block(), (q, k))
    assert torch.ops.ptxwheel.attention.default in [node.target for node in program.graph.nodes]
    assert_close(program.module()(q, k), attend(q, k, k, causal=True, softcap=3.0)[0])


def test_inductor(device):
    def block(q, k):
        return attention(q.transpose(1, 2), k, k, window=(3, 0)).transpose(1, 2)

    q, k = random(1, 2, 9, 32), random(1, 9, 1, 32)
    assert torch.equal(torch.compile(block, fullgraph=True)(q, k), block(q, k))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["graph", "reduce-overhead"])
def test_cuda_graphs_follow_a_growing_cache(mode):
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    with torch.device("cuda"):
        q, (k, v), lengths = random(1, 1, 8, 128), random(2, 1, 4096, 2, 128), int32([1])

    def step():
        return attention(q, k, v, kv_lengths=lengths)

    if mode == "graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step()

        def replay():
            graph.replay()
            return captured
    else:
        replay = torch.compile(step, fullgraph=True, mode=mode)
    for length in (5, 300, 1025, 4096):
        lengths.fill_(length)
        v.normal_()
        out = replay()
        with torch.device("cuda"):
            assert_close(out, attend(q, k[:, :length], v[:, :length])[0])
