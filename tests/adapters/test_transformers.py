"""Small models with random weights: ptxwheel in fp16 against eager attention in fp32."""

import contextlib
from types import SimpleNamespace

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="this adapter needs transformers")

import torch
import transformers

import ptxwheel.transformers
from ptxwheel import ArgumentTypeError, UnsupportedError
from ptxwheel.transformers import batching, mask_options, mask_patterns
from ptxwheel.transformers.attention import attention_forward
from tests.support.adapter_checks import falls_back, no_unexpected_fallback  # noqa: F401
from tests.support.model_pairs import (
    DECODERS,
    IS_RELEASE_4,
    SIZES,
    assert_agree,
    inference,  # noqa: F401
    models,
    prompts,
)
from tests.support.torch_reference import assert_close, attend, int32, random


@pytest.fixture
def preparations(monkeypatch):
    """The shape of each mask that is prepared."""
    shapes, prepare = [], mask_options.prepare_mask
    for module in (mask_options, mask_patterns):
        monkeypatch.setattr(module, "prepare_mask", lambda mask: shapes.append(mask.shape) or prepare(mask))
    return shapes


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_prefill_and_generation(device, kind, cache, padding):
    ours, eager = models(kind)
    tokens, present = prompts(padding)
    generated = ours.generate(
        tokens,
        attention_mask=present,
        max_new_tokens=6,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,
        return_dict_in_generate=True,
        output_logits=True,
    )
    everything = torch.nn.functional.pad(present, (0, 5), value=1)
    positions = (everything.cumsum(1) - 1).clamp(min=0)
    expected = eager(generated.sequences[:, :-1], attention_mask=everything, position_ids=positions).logits
    assert_agree(torch.stack(generated.logits, dim=1), expected[:, 10:])
    prefill = ours(tokens, attention_mask=present, position_ids=positions[:, :11]).logits
    assert_agree(prefill[present.bool()], expected[:, :11][present.bool()])


@pytest.mark.parametrize(
    ("kind", "ignored"), [("gemma2", "softcap"), ("gpt_oss", "s_aux"), ("llama", "mask")]
)
def test_the_comparison_notices_a_lost_option(device, monkeypatch, kind, ignored):
    def careless(module, q, k, v, mask, **options):
        options.pop(ignored, None)
        return attention_forward(module, q, k, v, None if ignored == "mask" else mask, **options)

    ours, eager = models(kind)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "ptxwheel", careless)
    tokens, present = prompts()
    with pytest.raises(AssertionError, match="largest error"):
        assert_agree(*(model(tokens, attention_mask=present).logits[:, 4:] for model in (ours, eager)))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_prefill_in_chunks_with_holes_in_the_mask(device, kind):
    ours, eager = models(kind)
    tokens, present = prompts(0)
    present[0, 2], present[1, 5:7] = 0, 0
    expected = eager(tokens, attention_mask=present).logits
    for cache in (transformers.DynamicCache(config=ours.config), transformers.StaticCache(ours.config, 20)):
        ours(tokens[:, :7], present[:, :7], None, cache)
        assert_agree(ours(tokens[:, 7:], present, None, cache).logits, expected[:, 7:])


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens"])
def test_packed_batches(device, kind, told_by):
    if IS_RELEASE_4 and (kind, told_by) == ("gpt_oss", "position_ids"):
        pytest.skip("this model then made its mask without the position IDs")
    ours, eager = models(kind)
    documents = torch.randint(1, 64, (1, 17)).split([9, 1, 7], dim=1)
    options = {"position_ids": torch.cat([torch.arange(each.shape[1]) for each in documents])[None]}
    if told_by == "position_ids":
        options["use_cache"] = False
    else:
        starts = int32([0, 9, 10, 17])
        options |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 9, "max_length_k": 9}
    expected = torch.cat([eager(each).logits for each in documents], dim=1)
    assert_agree(ours(torch.cat(documents, dim=1), **options).logits, expected)


def test_a_mask_is_prepared_once_per_pass_and_has_one_row(device, preparations):
    ours, _ = models("llama")
    tokens, present = prompts()
    ours(tokens, attention_mask=torch.ones_like(present))
    assert preparations == []
    ours(tokens, attention_mask=present)
    assert preparations == [(2, 1, 1, 11)]


def test_a_users_own_mask_may_change_in_place(device, preparations):
    ours, eager = models("llama")
    tokens, _ = prompts(0)
    with torch.inference_mode():
        mask = torch.zeros(2, 1, 11, 11)
        for hidden in (slice(0, 3), slice(5, 11)):
            mask[..., hidden] = -torch.inf
            assert_agree(ours(tokens, attention_mask=mask).logits, eager(tokens, attention_mask=mask).logits)
    assert len(preparations) == 2


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_compiled_generation_has_no_graph_break(device, kind):
    ours, _ = models(kind)
    tokens, present = prompts()
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    expected = ours.generate(tokens, attention_mask=present, disable_compile=True, **options)
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    assert torch.equal(
        ours.generate(tokens, attention_mask=present, compile_config=config, **options), expected
    )
    # A sliding cache's own counter costs a second graph, with any attention.
    assert [graph.code.count("ptxwheel.attention") for graph in graphs] in ([2], [2, 2])
    assert "masked_fill" not in graphs[0].code, "the mask was written out"
    calls = [node for node in graphs[0].graph.nodes if node.target is torch.ops.ptxwheel.attention.default]
    assert any(call.kwargs.get("kv_lengths") for call in calls), "the cache's empty slots are read"


def test_a_compiled_forward_pass_makes_its_own_masks(device):
    ours, _ = models("gemma2")
    tokens, present = prompts()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert torch.equal(*(model(tokens, attention_mask=present).logits for model in (compiled, ours)))


@pytest.mark.skipif(IS_RELEASE_4, reason="BERT then had attention code of its own")
def test_an_encoder(device):
    sizes = {name: SIZES[name] for name in list(SIZES)[:5]} | {"initializer_range": 0.15}
    ours, eager = models("bert", transformers.AutoModel, **sizes)
    tokens, present = prompts()
    for mask in (None, present):
        assert_agree(*(model(tokens, attention_mask=mask).last_hidden_state for model in (ours, eager)))


@pytest.mark.skipif(IS_RELEASE_4, reason="T5 then had attention code of its own")
def test_cross_attention_and_a_position_bias(device):
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    ours, eager = models("t5", transformers.AutoModelForSeq2SeqLM, **sizes)
    (tokens, present), (answer, _) = prompts(), prompts(0)
    assert_agree(*(model(tokens, present, decoder_input_ids=answer[:, :7]).logits for model in (ours, eager)))


def test_without_a_mask_the_flags_count(device):
    q, k, v = random(3, 1, 9, 2, 16)
    tensors = [x.transpose(1, 2) for x in (q, k, v)]
    for causal in (False, True):
        out, _ = attention_forward(SimpleNamespace(is_causal=causal), *tensors, None, sliding_window=3)
        assert_close(out, attend(q, k, v, causal=causal, window_size=(2, 2))[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_sinks_that_differ_by_token(device, dtype):
    (q, k, v), sinks = random(3, 2, 2, 5, 16, dtype=dtype), random(2, 2, 5, 3, dtype=dtype)
    weights = torch.cat([q.double() @ k.double().mT / 4, sinks], dim=-1).softmax(-1)[..., :5]
    with falls_back("float32") if dtype == torch.float32 else contextlib.nullcontext():
        out, _ = attention_forward(None, q, k, v, None, sinks=sinks)
    assert_close(out, (weights @ v.double()).transpose(1, 2))


def two_keys(dtype, size=16):
    """The scores are 0 and the values 1 and 0, so the output is the first key's weight."""
    v = torch.tensor([1, 0], dtype=dtype)[:, None].repeat(1, 1, 1, size)
    return torch.zeros_like(v[:, :, :1]), torch.zeros_like(v), v


@pytest.mark.parametrize("given_as", ["attention_mask", "position_bias"])
@pytest.mark.parametrize(
    ("values", "dtype", "weight"),
    [
        ([1e5, 7e4], torch.float32, 1),
        ([1e5, 7e4], torch.bfloat16, 1),
        ([3000.9, 3000], torch.float32, 0.711),
        ([1000.2, 1000], torch.float32, 0.55),
        ([1000.2, 1000], torch.float64, 0.55),
        ([-7e4, -7e4 - 1], torch.float32, 0.731),
        ([-1e9, -2e9], torch.bfloat16, 1),
    ],
    ids=str,
)
def test_an_additive_mask_keeps_its_values(device, given_as, values, dtype, weight):
    def attend():
        return attention_forward(layer, *tensors, **{given_as: mask})[0]

    layer = torch.nn.Module()
    tensors, mask = two_keys(torch.float16), torch.tensor([[[values]]], dtype=dtype)
    for out in (attend(), torch.compile(attend, fullgraph=True, backend="eager")()):
        assert_close(out, torch.full((1, 1, 1, 16), weight))


@pytest.mark.parametrize(
    ("values", "prepared_as"),
    [([0, -torch.inf], torch.float16), ([0, -3e38], torch.float16), ([0, 0.1], torch.float32)],
)
def test_a_mask_takes_the_fast_form_where_that_changes_nothing(device, monkeypatch, values, prepared_as):
    types, prepare = [], mask_options.prepare_mask
    monkeypatch.setattr(mask_options, "prepare_mask", lambda mask: types.append(mask.dtype) or prepare(mask))
    attention_forward(None, *two_keys(torch.float16), torch.tensor([[[values]]]))
    assert types == [prepared_as]


def test_a_mask_keeps_its_level_beside_a_sink(device):
    mask, sinks = torch.tensor([[[[3000.9, 0]]]]), torch.tensor([3000.0])
    out, _ = attention_forward(None, *two_keys(torch.float16), mask, s_aux=sinks)
    assert_close(out, torch.full(out.shape, 0.711))


@pytest.mark.parametrize(
    ("mask", "bias", "weight"),
    [(torch.full((2,), 256.0).bfloat16(), [0.5, 0], 0.622), (torch.tensor([-7e4, 0]), [7e4, 0], 0.5)],
)
def test_a_bias_and_a_mask_are_added_in_fp32(device, mask, bias, weight):
    mask, bias = mask.to(device)[None, None, None], torch.tensor([[[bias]]], dtype=mask.dtype)
    out, _ = attention_forward(None, *two_keys(torch.float16), mask, position_bias=bias)
    assert_close(out, torch.full(out.shape, weight))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_fallback_narrows_neither_the_mask_nor_the_scores(device, autocast):
    q, k, v = two_keys(torch.float16, size=640)
    with falls_back("head sizes"), torch.autocast(device, torch.float16, enabled=autocast):
        masked, _ = attention_forward(None, q, k, v, torch.tensor([[[[3000.9, 3000]]]]))
        large, _ = attention_forward(None, q + 16, k + 16, v, None, s_aux=torch.zeros(1))
    assert masked.dtype == large.dtype == torch.float16
    assert_close(masked, torch.full(masked.shape, 0.711))
    assert_close(large, torch.full(large.shape, 0.5))


def test_fp16_and_bf16_are_not_mixed(device):
    q, k, v = two_keys(torch.float16)
    with pytest.raises(ArgumentTypeError, match="neither type holds the other"):
        attention_forward(None, q.bfloat16(), k, v, None)


def test_a_layer_that_does_not_say_is_not_causal(device):
    q, k, v = random(3, 1, 9, 2, 16)
    out, _ = attention_forward(SimpleNamespace(), *[x.transpose(1, 2) for x in (q, k, v)], None)
    assert_close(out, attend(q, k, v)[0])


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_fp32_goes_to_pytorch(device, kind):
    ours, eager = models(kind)
    tokens, present = prompts()
    starts, positions = int32([0, 4, 11]), torch.tensor([[*range(4), *range(7)]])
    with falls_back("dtype=torch.bfloat16"):
        padded = ours.float()(tokens, attention_mask=present).logits
        packed = ours(tokens[:1], position_ids=positions, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits
    expected = eager(tokens, attention_mask=present).logits
    torch.testing.assert_close(padded[present.bool()], expected[present.bool()], atol=1e-4, rtol=0)
    torch.testing.assert_close(packed[:, 4:], eager(tokens[:1, 4:]).logits, atol=1e-4, rtol=0)


def test_refusals(device, monkeypatch):
    ours, _ = models("llama")
    tokens, _ = prompts()
    with pytest.raises(UnsupportedError, match="no `block_indices`"):
        ours(tokens, block_indices=tokens)
    monkeypatch.setenv("PTXWHEEL_FALLBACK", "error")
    with pytest.raises(UnsupportedError, match=r"dtype=torch\.bfloat16"):
        ours.float()(tokens)
    with pytest.raises(UnsupportedError, match="bloom models have attention layers that do not use"):
        models("bloom", **SIZES)


def test_an_older_release_is_refused(monkeypatch):
    monkeypatch.setattr(ptxwheel.transformers.transformers, "__version__", "4.56.2")
    with pytest.raises(UnsupportedError, match="upgrade it"):
        ptxwheel.transformers.register()


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "half"), ("gpt_oss", "half"), ("llama", "float")])
def test_continuous_batching(device, monkeypatch, kind, dtype):
    is_new = hasattr(getattr(transformers, "ContinuousBatchingConfig", None), "page_size")
    # Older releases list the wrong slots once a request outgrows the window, with any attention.
    window = {"sliding_window": 24} if kind == "gpt_oss" and not is_new else {}
    ours, eager = models(kind, **SIZES | DECODERS[kind] | window)
    requests, calls = [torch.randint(1, 64, (length,)).tolist() for length in (3, 13, 7)], []
    attention = batching.attention_of_any_head_size
    monkeypatch.setattr(
        batching,
        "attention_of_any_head_size",
        lambda *a, **options: calls.append(options) or attention(*a, **options),
    )
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes, options = {"num_blocks": 32, "max_batch_tokens": 10}, {}  # so that a prompt is split over steps
    if hasattr(transformers, "ContinuousBatchingConfig"):
        page = "page_size" if is_new else "block_size"
        options["continuous_batching_config"] = transformers.ContinuousBatchingConfig(**sizes, **{page: 8})
    else:
        vars(config).update(sizes, block_size=8)
    if not is_new:
        # Older releases cannot tell how much host memory there is.
        handler = transformers.generation.continuous_batching.cache.PagedAttentionMemoryHandler
        monkeypatch.setattr(handler, "get_available_memory", lambda *_: 2**30)
    with falls_back("float32") if dtype == "float" else contextlib.nullcontext():
        results = getattr(ours, dtype)().generate_batch(requests, config, progress_bar=False, **options)

    assert len(results) == len(requests)
    for result in results.values():
        prompt, generated = requests[int(result.request_id.rpartition("_")[2])], result.generated_tokens
        logits = eager(torch.tensor([prompt + generated])).logits[0, len(prompt) - 1 : -1]
        shortfall = logits.amax(-1) - logits[range(len(generated)), generated]
        assert len(generated) >= 5
        assert shortfall.max() < 0.04 * logits.std(), (
            "a token was not eager attention's choice, or a near tie"
        )
    assert ours.config._attn_implementation.endswith("ptxwheel")
    if (kind, dtype) == ("llama", "half"):
        assert len(calls) >= 4
        assert all(call["block_table"] is not None for call in calls)
