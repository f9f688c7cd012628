"""`ptxwheel.torch`'s calls and operators, eager and under torch's compiler."""

import importlib.util
import types
import warnings

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.torch import attention, calls, modes, prepare_mask
from ptxwheel.torch import scaled_dot_product_attention as sdpa
from tests.support.adapter_checks import falls_back, no_unexpected_fallback  # noqa: F401
from tests.support.torch_reference import assert_close, attend, int32, random


def test_host_tensors_are_refused(monkeypatch):
    monkeypatch.delenv("PTXWHEEL_DEVICE", raising=False)
    with pytest.raises(ArgumentError, match="q is in host memory"):
        attention(*random(3, 1, 4, 1, 8))


def test_tensors_without_plain_memory_are_not_read_as_memory(device):
    q, k, v = random(3, 1, 5, 2, 8)
    with pytest.raises(ArgumentTypeError, match="CausalBias holds no values"):
        attention(q, k, v, mask=causal_upper_left(5, 5))
    with pytest.raises(ArgumentTypeError, match="CausalBias holds no values"):
        prepare_mask(causal_upper_left(5, 5))
    with pytest.raises(ArgumentTypeError, match="no nested tensors"):
        attention(q, torch.nested.nested_tensor([k[0]], layout=torch.jagged), v)
    both = attention(q, k, TwoTensor(v.clone(), -v))  # a wrapper, whose own data pointer is 0
    assert torch.equal(both.a, attention(q, k, v))
    assert torch.equal(both.b, -both.a)
    assert torch.equal(torch.vmap(attention)(q[None], k[None], v[None])[0], both.a)


@pytest.fixture(params=["private", "public"])
def fresh_modes(request, monkeypatch):
    """`modes` as it is in this release of torch, and in one that has none of the private names."""
    spec = importlib.util.find_spec(modes.__name__)
    module = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        if request.param == "public":
            for name in (
                "_len_torch_dispatch_stack", "_get_tracing_state",
                "_are_functorch_transforms_active", "_is_any_autocast_enabled",
            ):  # fmt: skip
                patch.delattr(torch._C, name)
        spec.loader.exec_module(module)
    if request.param == "public":
        module.forward_ad = types.SimpleNamespace(unpack_dual=forward_ad.unpack_dual)
    for name, value in vars(module).items():
        if callable(value) and not name.startswith("__"):
            monkeypatch.setattr(modes, name, value)
            if hasattr(calls, name):
                monkeypatch.setattr(calls, name, value)


def test_torchs_private_names_are_optional(device, fresh_modes):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, (q, k, v) = [], random(3, 1, 5, 5, 8)
    assert_close(attention(q, k, v), attend(q, k, v)[0])
    with Recorder():
        assert_close(sdpa(q, k, v), torch.nn.functional.scaled_dot_product_attention(q, k, v))
    assert torch.ops.ptxwheel.attention.default in seen
    with warnings.catch_warnings(action="ignore"):  # torch deprecates its tracer
        assert torch.equal(torch.jit.trace(lambda *x: attention(*x), (q, k, v))(k, v, q), attention(k, v, q))
    with pytest.raises(UnsupportedError, match="forward-mode"), forward_ad.dual_level():
        attention(forward_ad.make_dual(q, torch.ones_like(q)), k, v)
    with falls_back("torch.vmap"):
        assert_close(torch.vmap(sdpa)(q, k, v), sdpa(q, k, v))


def test_the_fake_implementations_match_the_real_ones(device):
    q, k, v, lengths = random(2, 3, 4, 32), random(2, 9, 2, 32), random(2, 9, 2, 16), int32([4, 6])
    heads_second = tuple(x.transpose(1, 2) for x in (q, k, v))
    packed = {"cu_seqlens_q": int32([0, 2, 6]), "return_lse": True}
    rotary = {"q": q, "rotary_cos": random(9, 8), "rotary_sin": random(9, 8)}
    for operator, arguments, options in (
        (torch.ops.ptxwheel.attention, (q, k, v), {"window": (2, 1), "kv_lengths": lengths}),
        (torch.ops.ptxwheel.attention, (q.transpose(0, 1).contiguous().transpose(0, 1), k, v), {}),
        (torch.ops.ptxwheel.attention, (q, k, v), {"return_lse": True}),
        (torch.ops.ptxwheel.attention, heads_second, {"layout": "bhsd", "return_lse": True}),
        (torch.ops.ptxwheel.attention, heads_second, {"layout": "bhsd", "out_layout": "bshd"}),
        (torch.ops.ptxwheel.attention, (q.flatten(0, 1), k, v), packed),
        (torch.ops.ptxwheel.prepare_mask, (torch.ones(2, 1, 3, 70, dtype=torch.bool),), {}),
        (torch.ops.ptxwheel.prepare_mask, (torch.ones(2, 1, 3, 70),), {}),
        (torch.ops.ptxwheel.prepare_mask, (torch.ones(2, 1, 3, 70, dtype=torch.bfloat16),), {}),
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
