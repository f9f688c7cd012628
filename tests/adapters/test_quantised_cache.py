"""`QuantisedCache` in small models, against eager attention in fp32 over the same rounded keys and values."""

import copy
import pickle

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="this adapter needs transformers")

import torch
import transformers

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.torch import append
from ptxwheel.transformers import QuantisedCache
from ptxwheel.transformers.attention import attention_forward
from tests.support.adapter_checks import no_unexpected_fallback  # noqa: F401
from tests.support.model_pairs import (  # noqa: F401
    DECODERS,
    GEMMA4_TEXT,
    IS_RELEASE_4,
    PER_LAYER_INPUTS,
    SIZES,
    assert_agree,
    inference,
    models,
    prompts,
)

SMALL = SIZES | {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
LATENT = {
    "q_lora_rank": 16, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32,
    "num_key_value_heads": 2, "first_k_dense_replace": 2,
}  # fmt: skip
SETTINGS = {kind: SMALL | settings for kind, settings in DECODERS.items()} | {
    "llama": SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "gemma4_text": GEMMA4_TEXT | PER_LAYER_INPUTS | {"head_dim": 32, "global_head_dim": 64},
    "deepseek_v3": SMALL | LATENT,
    "lfm2": SMALL | {"layer_types": ["conv", "full_attention"]},
}
both_kinds = pytest.mark.parametrize("max_cache_len", [None, 400], ids=["growing", "fixed"])


def rounded(x, name, transform):
    """What a format gives back for a tensor, through the cache's own transform."""
    if name is None:
        return x.float()
    restored = transform.restored(quantised(transform.encode(x, None), name))
    return restored if transform.centre is None else restored + transform.centre


def quantised(x, name):
    if name == "fp8":
        return x.to(torch.float8_e4m3fn).float()
    blocks = x.float().unflatten(-1, (-1, 32))
    peak = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    step, highest = (peak.abs() / 127, 127) if name == "q8_0" else (peak / -8, 7)
    steps = (blocks * step.reciprocal() + 0.5).floor().clamp(max=highest).nan_to_num()
    return (steps * step.half()).flatten(-2)


class Lockstep:
    """Runs our model on a quantised cache, and eager attention on a plain one that gets the same values."""

    def __init__(self, kind, kv_format="q8_0", max_cache_len=None):
        self.ours, self.eager = models(kind, **SETTINGS[kind])
        if kind == "gemma4_text":  # it does not scale its scores, and large ones magnify fp16's rounding
            for layer in (*self.ours.model.layers, *self.eager.model.layers):
                layer.self_attn.q_norm.weight.fill_(0.25)
        formats = kv_format if isinstance(kv_format, tuple) else (kv_format, kv_format)
        stored = {}

        class Recording(QuantisedCache):
            def update(self, k, v, layer, *args, **kwargs):
                keys, values = super().update(k, v, layer, *args, **kwargs)
                stored[layer] = (
                    rounded(k, formats[0], keys.transform),
                    rounded(v, formats[1], values.transform),
                )
                return keys, values

        class Replaying(transformers.DynamicCache):
            def update(self, k, v, layer, *args, **kwargs):
                return super().update(*stored[layer], layer, *args, **kwargs)

        self.cache = Recording(self.ours.config, kv_format, max_cache_len=max_cache_len)
        # Without a config it keeps every token, and only the mask applies a window.
        self.plain = Replaying(config=self.eager.config if kind == "lfm2" else None)

    def feed(self, *counts, padding=0, batch=2):
        for count in counts:
            start = self.plain.get_seq_length(1)
            tokens, present = torch.randint(1, 64, (batch, count)), torch.ones(batch, start + count).long()
            present[-1, :padding] = 0
            actual = self.ours(tokens, attention_mask=present, past_key_values=self.cache).logits
            expected = self.eager(tokens, attention_mask=present, past_key_values=self.plain).logits
            assert_agree(actual[present[:, start:].bool()], expected[present[:, start:].bool()])
            assert self.cache.get_seq_length(1) == start + count

    def on_both(self, method, argument):
        for cache in (self.cache, self.plain):
            getattr(cache, method)(argument)


@both_kinds
@pytest.mark.parametrize(
    ("kind", "kv_format"),
    [
        ("llama", "q4_0"),
        ("llama", ("fp8", None)),
        ("gemma2", "fp8"),
        ("gemma3_text", "q8_0"),
        ("gpt_oss", ("q8_0", "q4_0")),
        ("deepseek_v3", "q8_0") if IS_RELEASE_4 else ("gemma4_text", "q8_0"),
        ("mistral", "q8_0") if IS_RELEASE_4 else ("lfm2", "q8_0"),
    ],
    ids=str,
)
def test_prefill_in_chunks_and_decoding_with_padding(device, kind, kv_format, max_cache_len):
    Lockstep(kind, kv_format, max_cache_len).feed(9, 7, 1, 1, padding=4)


def test_the_comparison_notices_another_format(device):
    pair = Lockstep("llama", "q8_0")
    for layer, other in zip(pair.cache.layers, QuantisedCache(pair.ours.config, "q4_0").layers, strict=True):
        layer.codec = other.codec
    with pytest.raises(AssertionError, match="largest error"):
        pair.feed(9)


@both_kinds
def test_a_sliding_layer_keeps_little_more_than_its_window(device, max_cache_len):
    pair = Lockstep("gemma2", "q8_0", max_cache_len)
    pair.feed(150, 1, 60, 44, 1, 1, 70, 1, batch=1)  # chunks that go round the ring, and some too long for it
    sliding, full = [layer.buffers[0].nbytes // 34 for layer in pair.cache.layers]
    assert sliding <= 6 + 128
    assert 328 <= full <= 400
    assert pair.cache.nbytes == 2 * 34 * (sliding + full)

    pair.on_both("crop", -40)
    pair.feed(1, 3, batch=1)
    with pytest.raises(UnsupportedError, match="cannot go back to 192 tokens"):
        pair.cache.crop(-100)
    pair.feed(1, batch=1)


def test_growth_is_rare(device):
    cache = QuantisedCache(transformers.LlamaConfig(num_hidden_layers=1), "q4_0")
    new, moves, before = torch.randn(1, 1, 10, 32).half(), 0, None
    for _ in range(400):
        keys, _ = cache.update(new, new, 0)
        moves, before = moves + (cache.layers[0].buffers is not before), cache.layers[0].buffers
    assert keys.shape == (1, 1, 4000, 32)
    assert moves < 25
    assert cache.nbytes <= 2 * 18 * 4500


@both_kinds
def test_sequences_can_be_reordered_repeated_and_dropped(device, max_cache_len):
    pair = Lockstep("gemma2", "fp8", max_cache_len)
    pair.feed(8)
    with pytest.raises(ArgumentError, match="holds 2 sequences, and is given 4"):
        pair.feed(1, batch=4)
    for method, argument, batch in [
        ("reorder_cache", torch.tensor([1, 0]), 2),
        ("batch_repeat_interleave", 2, 4),
        ("batch_select_indices", torch.tensor([3]), 1),
    ]:
        pair.on_both(method, argument)
        pair.feed(1, batch=batch)


def generate(model, tokens, **options):
    options = {"max_new_tokens": 4, "do_sample": False, "disable_compile": True} | options
    return model.generate(tokens, return_dict_in_generate=True, output_logits=True, **options)


@both_kinds
def test_turns_copies_and_reset(device, max_cache_len):
    ours, eager = models("gemma2", **SETTINGS["gemma2"])
    cache, tokens = QuantisedCache(ours.config, max_cache_len=max_cache_len), prompts(0)[0]
    assert not cache.is_initialized
    first = generate(ours, tokens, past_key_values=cache)
    assert cache.is_initialized  # multimodal models ask this to tell a prompt from later steps
    both = torch.cat([first.sequences, tokens[:, :3]], dim=1)
    second, again = [generate(ours, both, past_key_values=each) for each in (copy.deepcopy(cache), cache)]
    assert_agree(torch.stack(second.logits, 1), eager(second.sequences).logits[:, 17:-1])
    assert torch.equal(again.logits[-1], second.logits[-1])
    cache.reset()
    assert torch.equal(generate(ours, tokens[:1], past_key_values=cache).sequences, first.sequences[:1])


@both_kinds
def test_beam_search(device, max_cache_len):
    ours, eager = models("gemma2", **SETTINGS["gemma2"])
    cache = QuantisedCache(ours.config, max_cache_len=max_cache_len)
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True, "max_new_tokens": 6}
    found = generate(ours, prompts(0)[0][:1], past_key_values=cache, **options)
    assert len(found.beam_indices[0].unique()) > 1, "the beams never changed places"
    steps = eager(found.sequences).logits[:, 10:-1].log_softmax(-1).gather(2, found.sequences[:, 11:, None])
    torch.testing.assert_close(found.sequences_scores, steps.mean((1, 2)), atol=0.01, rtol=0)


@both_kinds
def test_assisted_decoding_past_a_window(device, max_cache_len):
    if IS_RELEASE_4 and max_cache_len:
        pytest.skip("this release refuses every fixed cache there")
    (ours, eager), (_, assistant) = models("gemma2", **SETTINGS["gemma2"]), models("llama")
    cache = QuantisedCache(ours.config, max_cache_len=max_cache_len)
    found = generate(ours, prompts(0)[0][:1], past_key_values=cache, assistant_model=assistant)
    assert_agree(torch.stack(found.logits, 1), eager(found.sequences).logits[:, 10:-1])
    assert cache.get_seq_length() == 14


def test_compiled_generation_is_one_graph(device):
    ours, _ = models("gemma2", **SETTINGS["gemma2"])
    (tokens, present), graphs = prompts(), []
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    caches = [QuantisedCache(ours.config, ("fp8", "q8_0"), max_cache_len=200) for _ in range(2)]
    expected = generate(ours, tokens, attention_mask=present, past_key_values=caches[0])
    options = {"compile_config": config, "disable_compile": False}
    found = generate(ours, tokens, attention_mask=present, past_key_values=caches[1], **options)
    assert_agree(found.logits[-1], expected.logits[-1])
    assert [graph.code.count("ptxwheel.append") for graph in graphs] == [2]


def test_a_growing_cache_can_be_compiled_too(device):
    def attend(cache, x):
        return attention_forward(None, x, *cache.update(x, x, 0), None, is_causal=True)[0]

    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=6)
    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    first, second = [QuantisedCache(config, ("fp8", "q4_0")) for _ in range(2)]
    for count in (7, 1):
        new = torch.randn(1, 2, count, 32).half()
        torch.testing.assert_close(compiled(first, new), attend(second, new), atol=0.004, rtol=0)


def test_a_cache_that_the_first_release_pickled_continues(device):
    cache = QuantisedCache(transformers.LlamaConfig(num_hidden_layers=1), ("q8_0", "fp8"))
    (q, k, v), layer = torch.randn(3, 1, 2, 6, 32).half(), cache.layers[0]
    cache.update(k[:, :, :5], v[:, :, :5], 0)
    options = {"kv_format": ("q8_0", "fp8"), "v_scale": torch.tensor([0.125, 0.5])}
    append(*layer.buffers, k.transpose(1, 2), v.transpose(1, 2), torch.zeros(1).int(), **options)
    layer.codec.__dict__ = {
        "_block_widths": [34, 32], "_given_scales": (None, None), "_options": options, "is_calibrated": True
    }  # fmt: skip
    loaded = pickle.loads(pickle.dumps(cache))
    out, _ = attention_forward(None, q[:, :, 5:], *loaded.update(k[:, :, 5:], v[:, :, 5:], 0), None)
    expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, 5:], k, v).transpose(1, 2)
    torch.testing.assert_close(out, expected, atol=0.1, rtol=0)


def test_a_full_cache_is_an_error(device):
    ours, _ = models("llama", **SETTINGS["llama"])
    cache, tokens = QuantisedCache(ours.config, max_cache_len=12), prompts(0)[0]
    with pytest.raises(ArgumentError, match="raise max_cache_len from 12"):
        generate(ours, tokens, past_key_values=cache)
    assert cache.get_seq_length() == 12
    if device == "cpu":  # on a GPU, a failed assertion would end the process's use of it
        new = torch.randn(2, 2, 1, 32).half()
        with pytest.raises(RuntimeError, match="raise max_cache_len from 12"):
            torch.compile(lambda: cache.update(new, new, 0)[0].stored, fullgraph=True, backend="aot_eager")()


@pytest.mark.parametrize(
    ("config", "options", "error", "message"),
    [
        ("llama", {"kv_format": "q5_0"}, ArgumentError, "kv_format must be"),
        ("llama", {"kv_format": None}, ArgumentError, "quantises nothing"),
        ("llama", {"max_cache_len": 0}, ArgumentError, "max_cache_len"),
        ("llama", {"k_scale": 1.0}, ArgumentError, "k_scale is for fp8"),
        ("llama", {"kv_format": "fp8", "v_scale": 0}, ArgumentError, "positive and finite"),
        ("llama", {"kv_format": "fp8", "v_scale": "1"}, ArgumentTypeError, "must hold numbers"),
        ("llama", {"kv_format": "fp8", "v_scale": [1, 2]}, ArgumentError, "has 32 layers"),
        ("t5", {}, UnsupportedError, "t5 models, which have an encoder"),
        (
            "qwen3_next" if IS_RELEASE_4 else "falcon_h1", {}, UnsupportedError, "more than keys and values"
        ),
        (None, {}, ArgumentTypeError, "must be the model's config"),
    ],
)  # fmt: skip
def test_bad_arguments(config, options, error, message):
    with pytest.raises(error, match=message):
        QuantisedCache(config and transformers.AutoConfig.for_model(config), **options)


def test_calls_that_cannot_work_are_refused(device):
    def refused(message, model, kv_format="q8_0", **options):
        with pytest.raises(UnsupportedError, match=message):
            model(tokens, past_key_values=QuantisedCache(model.config, kv_format), **options)

    ours, eager = models("llama", **SETTINGS["llama"], attention_dropout=0.1)
    tokens, starts = prompts(0)[0], torch.tensor([0, 11, 22])
    refused('Load it with attn_implementation="ptxwheel"', eager.half())
    refused("pad the sequences", ours, cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    refused(r"heads of 16.*multiple of 32 for q4_0.*Use kv_format=.fp8", models("llama")[0], "q4_0")
    with torch.enable_grad():
        refused(r"torch\.no_grad", ours)
        ours.requires_grad_(False).model.layers[1].self_attn.q_proj.requires_grad_()
        refused(r"torch\.no_grad", ours)
    refused(r"model\.eval", ours.train())
    refused(r"dtype=torch\.bfloat16", ours.eval().float())
    if not IS_RELEASE_4:  # it then cached whole keys, and now expands latent ones
        refused("works on its cache with code of its own", models("deepseek_v3", **SMALL | LATENT)[0])


@both_kinds
def test_a_layer_gives_the_shapes_that_a_plain_one_has(device, max_cache_len):
    config = transformers.Gemma2Config(num_hidden_layers=2, sliding_window=6)
    ours = QuantisedCache(config, max_cache_len=max_cache_len)
    plain = (
        transformers.StaticCache(config, 400) if max_cache_len else transformers.DynamicCache(config=config)
    )
    assert ours.layers[0].keys is None
    new = torch.randn(3, 2, 9, 32).half()
    for index in (0, 1):
        for cache in (ours, plain):
            cache.update(new, new, index, *[{"cache_position": torch.arange(9)}] * IS_RELEASE_4)
        for name in ("keys", "values"):
            found, expected = [getattr(cache.layers[index], name) for cache in (ours, plain)]
            assert (found.shape, found.dtype, found.device) == (
                expected.shape,
                expected.dtype,
                expected.device,
            )


def test_the_stored_bytes_cannot_be_taken_for_numbers(device):
    cache = QuantisedCache(transformers.LlamaConfig(num_hidden_layers=2))
    new = torch.randn(1, 1, 3, 32).half()
    keys, _ = cache.update(new, new, 0)
    assert cache.layers[0].keys.shape == new.shape
    for use in (
        lambda: keys.transpose(2, 3), lambda: keys[0], lambda: keys * 2, lambda: new @ keys,
        lambda: torch.cat([keys, new]), lambda: keys.to(torch.float32), lambda: cache.layers[0].keys + 1,
        lambda: attention_forward(None, new, cache.layers[0].keys, cache.layers[0].values, None),
    ):  # fmt: skip
        with pytest.raises(UnsupportedError, match="only ptxwheel's attention can read"):
            use()
    cache.update(new, new, 0)
    with pytest.raises(UnsupportedError, match=r"failed halfway, call reset\(\)"):
        cache.update(new, new, 1)
