"""Gradients and dropout through `ptxwheel.torch`, eager and compiled."""

import functools
import itertools

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch.utils.checkpoint import checkpoint

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.fattn import FlashAttention
from ptxwheel.torch import append, attention, merge, prepare_mask
from tests.support.torch_reference import (
    assert_close,
    assert_same_gradients,
    attend,
    gradients,
    int32,
    kept_by,
    learned,
    random,
)


def inputs(queries=9, keys=13):
    return learned(2, queries, 4, 32), learned(2, keys, 2, 32), learned(2, keys, 2, 16)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options) if backend else function


def all_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("used", [slice(1), slice(1, 2), slice(2)], ids=["out", "lse", "both"])
def test_gradients_flow_through_both_results(device, used):
    (q, k, v), sinks = inputs(), learned(4)
    found = attention(q, k, v, sinks=sinks, causal=True, softcap=5.0, return_lse=True)
    expected = attend(q, k, v, sinks=sinks, causal=True, softcap=5.0)
    assert_same_gradients(found[used], expected[used], (q, k, sinks) if used.start else (q, k, v, sinks))


def test_layouts_prepared_masks_and_rows_that_see_nothing(device):
    q, k, v = inputs(queries=13, keys=9)
    mask = prepare_mask(torch.ones(13, 9, dtype=torch.bool).tril(-4))
    heads_second = [x.transpose(1, 2) for x in (q, k, v)]
    found = attention(*heads_second, mask=mask, layout="bhsd", out_layout="bshd", return_lse=True)
    assert_same_gradients(found, attend(q, k, v, causal=True), (q, k, v))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_heads_of_512(device, backend):
    tensors = learned(1, 9, 2, 512), learned(1, 13, 1, 512), learned(1, 13, 1, 512)
    found = compiled(attention, backend)(*tensors, causal=True)
    assert_same_gradients(found, attend(*tensors, causal=True)[0], tensors)


def test_one_tensor_in_all_three_places(device):
    x = learned(1, 9, 2, 32)
    assert_same_gradients(attention(x, x, x[..., :16]), attend(x, x, x[..., :16])[0], (x,))


def test_a_program_exported_for_inference_has_gradients(device):
    class Block(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v)

    q, k, v = inputs()
    program = torch.export.export(Block(), (q.detach(), k.detach(), v.detach())).module()
    assert_same_gradients(program(q, k, v), attend(q, k, v)[0], (q, k, v))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_traced_function_has_gradients(device):
    tensors = inputs()
    traced = torch.jit.trace(lambda *x: attention(*x), tensors)
    assert_same_gradients(traced(*tensors), attend(*tensors)[0], tensors)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_autocast(device, backend):
    q, k, v = (learned(1, 9, 2, 32, dtype=torch.float32) for _ in range(3))
    with torch.autocast(device, torch.bfloat16):
        out = compiled(attention, backend)(q, k, v.half(), deterministic=True)
        assert attention(q.half(), k.half(), v.half()).dtype == torch.float16
    expected = attention(q.bfloat16(), k.bfloat16(), v.half().bfloat16(), deterministic=True)
    assert all_equal((out, *gradients(out, (q, k, v))), (expected, *gradients(expected, (q, k, v))))


def test_deterministic_follows_the_option_and_torchs_switch(device, monkeypatch, request):
    def spy(*arguments, **options):
        asked.append(options["deterministic"])
        return backward(*arguments, **options)

    asked, backward, (q, k, v) = [], FlashAttention.backward, inputs()
    monkeypatch.setattr(FlashAttention, "backward", spy)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    for option, switch in ((False, False), (True, False), (False, True)):
        torch.use_deterministic_algorithms(switch)
        assert gradients(attention(q, k, v, deterministic=option), q)[0].isfinite().all()
    assert asked == [False, True, True]


@pytest.mark.parametrize("seed", [7, -3, 2**64 - 3, "tensor"])
def test_dropout_has_the_documented_pattern_in_both_passes(device, seed):
    (q, k, v), seed = inputs(), torch.tensor([11]) if seed == "tensor" else seed
    out = attention(q, k, v, dropout=0.3, seed=seed)
    expected, _ = attend(q, k, v, kept=kept_by(0.3, seed, 2, 4, 9, 13))
    assert_close(out, expected)
    assert_same_gradients(out, expected, (q, k, v))
    with torch.no_grad():
        assert torch.equal(attention(q, k, v, dropout=0.3, seed=seed), out)


def weights_twice(q, k, identity):
    """With the identity for v, an output is the weights after dropout."""
    return [attention(q, k, identity, dropout=0.5) for _ in range(2)]


@pytest.mark.parametrize(
    ("backend", "recomputes"),
    [(None, "reentrant"), *itertools.product([None, "aot_eager"], [False, True]), ("inductor", True)],
)
def test_dropout_draws_from_torchs_generator(device, backend, recomputes):
    def layer(*tensors):
        if not recomputes:
            return torch.cat(weights_twice(*tensors))
        return checkpoint(
            lambda *x: torch.cat(weights_twice(*x)), *tensors, use_reentrant=recomputes == "reentrant"
        )

    q, k, v = random(1, 16, 1, 32), random(1, 32, 1, 32), torch.eye(32).half()[None, :, None].requires_grad_()
    call = compiled(layer, backend)
    torch.manual_seed(1)
    first, second = call(q, k, v), call(q, k, v)
    torch.manual_seed(1)
    assert torch.equal(call(q, k, v), first)
    patterns = [each == 0 for each in (*first, *second)]
    assert all(0.4 < (a != b).float().mean() < 0.6 for i, a in enumerate(patterns) for b in patterns[:i])
    first.sum().backward()  # the gradient of a value is the sum of the weights that it got
    assert_close(v.grad[0, :, 0, 0], first.double().sum((0, 1, 2)))


@pytest.mark.parametrize("scope", ["everywhere", "region"])
@pytest.mark.parametrize(("budget", "backend"), [(0.0, "aot_eager"), (0.3, "inductor")])
def test_a_compiler_that_recomputes_to_save_memory_keeps_the_pattern(device, scope, budget, backend):
    if scope == "region" and not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this torch has no memory budget for a region")

    def in_region(q, k, v):
        with torch.autograd.graph.region_activation_memory_budget(budget):
            return weights_twice(q, k, v)

    q, k, v = random(1, 16, 1, 32), random(1, 32, 1, 32), torch.eye(32).half()[None, :, None].requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=1.0 if scope == "region" else budget):
        weights = torch.cat(compiled(in_region if scope == "region" else weights_twice, backend)(q, k, v))
        weights.sum().backward()
    assert not torch.equal(*weights)
    assert_close(v.grad[0, :, 0, 0], weights.double().sum((0, 1, 2)))


def test_no_seed_is_drawn_without_dropout(device):
    tensors = inputs()
    torch.manual_seed(1)
    expected = torch.rand(3)
    torch.manual_seed(1)
    attention(*tensors, dropout=0.0)
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_training_step_serves_every_length_and_seed(device, backend):
    def layer(q, k, v, sinks, seed):
        options = {"causal": True, "dropout": 0.2, "seed": seed, "deterministic": True, "return_lse": True}
        return attention(q, k, v, sinks=sinks, **options)

    call = compiled(layer, backend, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys, seed in ((7, 11, 5), (20, 70, 2**40)):
            tensors = *inputs(queries, keys), learned(4)
            found, expected = call(*tensors, seed), layer(*tensors, seed)
            assert all_equal((*found, *gradients(found, tensors)), (*expected, *gradients(expected, tensors)))


def test_opcheck(device):
    (q, k, v), operators = inputs(), torch.ops.ptxwheel
    options = {"sinks": learned(4), "dropout": 0.1, "seed": torch.tensor([3]), "return_lse": True}
    with torch.no_grad():
        out, lse = attention(q, k, v, return_lse=True)
    turned = [x.detach().transpose(1, 2) for x in (q, k, v)]
    for operator, arguments, keywords in (
        (operators.attention, (q, k, v), {**options, "deterministic": True}),
        (
            operators.attention_backward,
            (out, lse, out, lse, *turned),
            {"layout": "bhsd", "out_layout": "bshd"},
        ),
        (operators.merge, ([out.clone().requires_grad_(), -out], [lse.clone().requires_grad_(), -lse]), {}),
    ):
        assert set(torch.library.opcheck(operator, arguments, keywords).values()) == {"SUCCESS"}


def untrainable(name):
    """Tensors and options whose forward pass runs, and whose backward pass cannot."""
    q, k, v = inputs()
    if name == "head size":
        return (learned(1, 2, 1, 520), random(1, 3, 1, 520), random(1, 3, 1, 8)), {}
    if name == "kv_format":
        return (q, torch.zeros(2, 5, 2, 34, dtype=torch.uint8), v[:, :5]), {"kv_format": ("q8_0", None)}
    if name == "k_scale":
        scale = torch.ones(1, requires_grad=True)
        return (q.detach(), k.detach().to(torch.float8_e4m3fn), v.detach()), {"k_scale": scale}
    option = {
        "mask": learned(9, 13),
        "alibi_slopes": learned(4, dtype=torch.float32),
        "block_table": int32([[1], [0]]),
        "kv_batch_index": int32([1, 0]),
    }[name]
    return (q, k, v), {name: option}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, None) for name in ("mask", "alibi_slopes", "k_scale", "head size", "kv_batch_index")),
        *((name, "aot_eager") for name in ("mask", "block_table", "kv_format")),
    ],
)
def test_what_has_no_gradient_runs_forward_and_is_refused_by_name(device, name, backend):
    tensors, options = untrainable(name)
    out = compiled(attention, backend)(*tensors, **options)
    with torch.no_grad():
        assert torch.equal(out, attention(*tensors, **options))
    with pytest.raises(UnsupportedError, match=name):
        out.sum().backward()


def test_other_refusals(device):
    q, k, v = inputs()
    (dq,) = torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(UnsupportedError, match="no second derivatives"):
        (dq.sum() + q.sum()).backward()
    with torch.inference_mode():
        lengths = int32([3, 4])
    out = attention(q, k, v, kv_lengths=lengths)
    with pytest.raises(UnsupportedError, match=r"kv_lengths was made under torch\.inference_mode"):
        out.sum().backward()
    with pytest.raises(UnsupportedError, match="scale requires a gradient"):
        attention(q, k, v, scale=learned(1))
    with pytest.raises(ArgumentTypeError, match="seed must be an int"):
        attention(q, k, v, dropout=0.1, seed=0.5)
    with pytest.raises(ArgumentError, match="seed must fit in 64 bits"):
        attention(q, k, v, dropout=0.1, seed=2**64)


def test_appending_loses_no_gradient(device):
    (q, k, v), (k_cache, v_cache) = inputs(keys=2), (random(2, 9, 2, size) for size in (32, 16))
    with pytest.raises(UnsupportedError, match="append writes in place"):
        append(k_cache, v_cache, k, v, int32([0, 0]))
    out = attention(q, k_cache, v_cache)
    append(k_cache, v_cache, k.detach(), v.detach(), int32([0, 0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(("form", "backend"), [("bshd", None), ("bhsd", "aot_eager"), ("packed", None)])
def test_merged_parts_have_the_gradients_of_the_whole(device, form, backend):
    def in_parts(q, k, v):
        # The first two queries see nothing at all, and the next five see nothing of the second part.
        visible = torch.ones(15, 13, dtype=torch.bool).tril(-2)
        outs, lses = [], []
        for keys in (slice(5), slice(5, 13), slice(0)):
            out, lse = attention(q, k[:, keys], v[:, keys], mask=visible[:, keys], return_lse=True)
            out = out.masked_fill(lse.isinf().transpose(1, 2)[..., None], torch.nan)
            outs.append({"bshd": out, "bhsd": out.transpose(1, 2), "packed": out[1]}[form])
            lses.append(lse[1] if form == "packed" else lse)
        out, lse = merge(outs, lses, layout="bhsd" if form == "bhsd" else "bshd")
        return out.transpose(1, 2) if form == "bhsd" else out, lse

    tensors = inputs(queries=15)
    found, expected = compiled(in_parts, backend)(*tensors), attend(*tensors, causal=True)
    if form == "packed":
        expected = [each[1] for each in expected]
    for result, wanted in zip(found, expected, strict=True):
        assert_close(result, wanted)
    assert_same_gradients(found, expected, tensors)


def test_merge_refuses_what_is_not_lists_of_tensors(device):
    out, lse = random(1, 2, 3, 8), torch.zeros(1, 3, 2)
    with pytest.raises(ArgumentTypeError, match=r"pass list\(outs\)"):
        merge(out[None], [lse])
    with pytest.raises(ArgumentTypeError, match=r"lses\[1\] must be a torch tensor"):
        merge([out, out], [lse, None])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["graphed", "reduce-overhead"])
def test_each_replay_of_a_cuda_graph_drops_other_weights(mode):
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    with torch.device("cuda"):
        q, k, v = random(1, 16, 1, 32), random(1, 32, 1, 32), torch.eye(32).half()[None, :, None]
    layer, v = functools.partial(attention, dropout=0.5), v.requires_grad_()
    if mode == "graphed":
        call = torch.cuda.make_graphed_callables(layer, (q, k, v))
    else:
        call = torch.compile(layer, fullgraph=True, mode=mode)
    patterns = set()
    for _ in range(4):
        out = call(q, k, v)
        weights, (dv,) = out.detach().double(), torch.autograd.grad(out.sum(), v)
        assert_close(dv[0, :, 0, 0], weights.sum((0, 1, 2)))
        patterns.add(tuple(weights.flatten().eq(0).tolist()))
    assert len(patterns) == 4
