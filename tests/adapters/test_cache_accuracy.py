"""`QuantisedCache` with its defaults, against attention over the keys and values before they were rounded."""

import json

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="this adapter needs transformers")

import torch
import transformers
from safetensors.torch import save_file

from ptxwheel import ArgumentError
from ptxwheel.transformers import QuantisedCache
from ptxwheel.transformers.attention import attention_forward
from tests.support import torch_reference as reference
from tests.support.adapter_checks import no_unexpected_fallback  # noqa: F401
from tests.support.model_pairs import SIZES, inference, models  # noqa: F401

ONE_LAYER = transformers.LlamaConfig(num_hidden_layers=1)
# The relative error of attention's output on standard normal inputs is about two thirds of this.
ERRORS = {"q8_0": 0.013, "fp8": 0.06, "q4_0": 0.2}
every_format = pytest.mark.parametrize("kv_format", ERRORS)
both_kinds = pytest.mark.parametrize("max_cache_len", [None, 200], ids=["growing", "fixed"])


def step(cache, q, k, v, layer=0, **options):
    return attention_forward(None, q, *cache.update(k, v, layer), None, is_causal=True, **options)[0]


def attend(cache, q, k, v, chunks, **options):
    parts = zip(*(x.split(chunks, dim=2) for x in (q, k, v)), strict=True)
    return torch.cat([step(cache, *each, **options) for each in parts], dim=1)


def exact(q, k, v, **options):
    return reference.attend(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, **options)[0]


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def inputs(length=24, size=64, batch=1, dtype=torch.float16):
    """q, k and v. Two heads of queries share each of two heads of keys."""
    return [reference.random(batch, heads, length, size, dtype=dtype) for heads in (4, 2, 2)]


def one_token(value, dtype=torch.float16):
    """q, k and v, with a score of 0."""
    return [torch.full((1, 1, 1, 32), each, dtype=dtype) for each in (0, 0, value)]


def keys_are_quantised(cache):
    return cache.layers[0].buffers[0].dtype == torch.uint8


@both_kinds
@every_format
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (1, 256, torch.float16),
        (0, 60000, torch.float16),
        (60000, 30000, torch.float16),
        (1, 1e7, torch.bfloat16),
        (1e30, 3e30, torch.bfloat16),
    ],
    ids=str,
)
def test_no_value_saturates(device, kv_format, max_cache_len, first, second, dtype):
    cache = QuantisedCache(ONE_LAYER, kv_format, max_cache_len=max_cache_len)
    for value, mean in [(first, first), (second, (first + second) / 2)]:
        out = step(cache, *one_token(value, dtype)).float()
        torch.testing.assert_close(out, torch.full_like(out, mean), rtol=1 / 16, atol=0)


@both_kinds
@every_format
@pytest.mark.parametrize("size", [1e-12, 1e25])
def test_the_size_of_keys_and_values_does_not_matter(device, kv_format, max_cache_len, size):
    q, k, v = inputs(dtype=torch.bfloat16)
    q, k, v = q / size, k * size, v * size
    cache = QuantisedCache(ONE_LAYER, kv_format, max_cache_len=max_cache_len)
    assert error(attend(cache, q, k, v, [23, 1]), exact(q, k, v)) < ERRORS[kv_format]


@both_kinds
@pytest.mark.parametrize(("kv_format", "growth"), [("fp8", 600), ("q8_0", 1e5), ("q4_0", 1e5)])
def test_earlier_tokens_and_other_sequences_survive_a_large_token(device, kv_format, growth, max_cache_len):
    q, k, v = inputs(batch=2, dtype=torch.bfloat16)
    k[0, :, 22], v[0, :, 22] = k[0, :, 22] * growth, v[0, :, 22] * growth
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=30)  # a ring, if it is fixed
    cache, mask = QuantisedCache(config, kv_format, max_cache_len=max_cache_len), torch.arange(200) != 22
    attend(cache, q[:, :, :23], k[:, :, :23], v[:, :, :23], [22, 1])
    out, _ = attention_forward(None, q[:, :, 23:], *cache.update(k[:, :, 23:], v[:, :, 23:], 0), mask)
    expected = exact(q[:, :, 23:], k[:, :, mask[:24]], v[:, :, mask[:24]])
    assert max(map(error, out, expected)) < 1.5 * ERRORS[kv_format]


@every_format
def test_a_value_that_is_not_finite_shows_and_spoils_no_other_sequence(device, kv_format):
    q, k, v = inputs(batch=2)
    k[0, 0, 3, 0], v[0, 1, 23, 0] = torch.nan, torch.inf
    out = attend(QuantisedCache(ONE_LAYER, kv_format), q, k, v, [23, 1])
    assert out[0, 23, :, 0].isnan().all()
    assert error(out[1], exact(q, k, v)[1]) < ERRORS[kv_format]


def test_a_compiled_step_has_headroom_and_never_saturates(device):
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    cache = QuantisedCache(ONE_LAYER, "fp8", max_cache_len=4)
    compiled(cache, *one_token(1))
    assert compiled(cache, *one_token(256)).unique().tolist() == [128.5]
    if device == "cpu":  # on a GPU, a failed assertion would end the process's use of it
        with pytest.raises(RuntimeError, match="outgrown the scale"):
            compiled(cache, *one_token(1e4))


def test_inductor_compiles_a_step(device):
    q, k, v = inputs(length=10, dtype=torch.bfloat16)
    cache, k = QuantisedCache(ONE_LAYER, ("q8_0", None), max_cache_len=16), k + 5
    cache.update(k[:, :, :9], v[:, :, :9], 0)
    out = torch.compile(step, fullgraph=True)(cache, q[:, :, 9:], k[:, :, 9:], v[:, :, 9:])
    assert error(out, exact(q, k, v)[:, 9:]) < ERRORS["q8_0"]


@every_format
def test_a_key_bias_as_in_qwen2_does_no_harm(device, kv_format):
    sizes = SIZES | {"head_dim": 64, "num_hidden_layers": 1, "rope_theta": 1e6}
    (ours, _), tokens, errors = models("qwen2", **sizes), torch.randint(1, 64, (1, 20)), []
    for bias in (0, 150):
        ours.model.layers[0].self_attn.k_proj.bias.view(2, 64)[:, [31, 63]] = bias
        cache = QuantisedCache(ours.config, kv_format)
        logits = [ours(each, past_key_values=cache).logits for each in tokens.split([19, 1], dim=1)]
        errors.append(error(torch.cat(logits, dim=1), ours(tokens).logits))
        assert keys_are_quantised(cache)
    assert errors[1] < 1.3 * errors[0] < 2 * ERRORS[kv_format]


@both_kinds
@pytest.mark.parametrize(
    ("kv_format", "size", "chunks"),
    [("q8_0", 64, [1, 1, 22]), ("q4_0", 96, [23, 1]), ("fp8", 40, [23, 1]), ("fp8", 64, [1, 23])],
    ids=str,
)
@pytest.mark.parametrize("bias", [20, 150])
def test_outlying_channels(device, kv_format, size, chunks, bias, max_cache_len):
    q, k, v = inputs(size=size, batch=2)
    k[0, ..., [3, 35]] += bias
    k[1, ..., [4, 20]] -= bias
    cache = QuantisedCache(ONE_LAYER, kv_format, max_cache_len=max_cache_len)
    assert error(attend(cache, q, k, v, chunks), exact(q, k, v)) < ERRORS[kv_format]


@both_kinds
@every_format
@pytest.mark.parametrize("turn", [0.003, 0.3], ids=["slowly", "fast"])
def test_a_bias_that_rotary_embedding_turns(device, kv_format, turn, max_cache_len):
    q, k, v = inputs(length=120)
    angles = torch.arange(120) * turn
    k[..., 3] += 150 * angles.cos()
    k[..., 35] += 150 * angles.sin()
    q[..., [3, 35]] /= 50  # or else these channels alone would choose the key
    cache = QuantisedCache(ONE_LAYER, kv_format, max_cache_len=max_cache_len)
    assert error(attend(cache, q, k, v, [8, 1, 110, 1]), exact(q, k, v)) < ERRORS[kv_format]


@pytest.mark.parametrize("option", ["sinks", "softcap", "softcap in the config"])
@pytest.mark.parametrize("bias", [8, 150])
def test_sinks_and_softcap_see_the_keys_bias(device, option, bias):
    q, k, v = inputs()
    k[..., [3, 35]] += bias
    q[..., [3, 35]] *= 8 / bias
    options = {"sinks": torch.full((4,), 3.0)} if option == "sinks" else {"softcap": 2.0}
    config = transformers.Gemma2Config(num_hidden_layers=1) if "config" in option else ONE_LAYER
    out = attend(QuantisedCache(config), q, k, v, [23, 1], **options)
    assert error(out, exact(q, k, v, **options)) < 1.5 * ERRORS["q8_0"]


def test_a_bias_in_every_channel(device):
    q, k, v = inputs()
    k += 30 * reference.random(64)
    cache = QuantisedCache(ONE_LAYER)
    assert error(attend(cache, q, k, v, [6, 18]), exact(q, k, v)) < ERRORS["q8_0"]


def test_left_padding_does_not_decide_the_centre(device):
    q, k, v = inputs(length=80)
    k[..., [3, 35]] += 15
    k[:, :, :60], v[:, :, :60] = -k[:, :, :1], v[:, :, :1].clone()
    cache = QuantisedCache(ONE_LAYER)
    out, _ = attention_forward(None, q[:, :, -1:], *cache.update(k, v, 0), torch.arange(80) >= 60)
    assert error(out, exact(q[:, :, -1:], k[:, :, 60:], v[:, :, 60:])) < ERRORS["q8_0"]
    assert keys_are_quantised(cache)


@both_kinds
@pytest.mark.parametrize("bias", [0, 150])
def test_a_start_token_is_not_taken_for_the_rest(device, max_cache_len, bias):
    """In pretrained models its key is near zero, but for a few channels, and unlike the others."""
    q, k, v = inputs()
    k[:, :, 0], v[:, :, 0] = k[:, :, 0] / 50, v[:, :, 0] / 50
    k[:, :, 0, 5] = 6
    k[:, :, 1:, [3, 35]] += bias
    cache = QuantisedCache(ONE_LAYER, max_cache_len=max_cache_len)
    assert error(attend(cache, q, k, v, [1, 22, 1]), exact(q, k, v)) < ERRORS["q8_0"]
    assert keys_are_quantised(cache) == (bias == 0)


@both_kinds
def test_each_sequence_keeps_its_own_centre_and_scale(device, max_cache_len):
    q, k, v = inputs(batch=2)
    k[0, ..., 3] += 20
    v[1] /= 100
    cache = QuantisedCache(ONE_LAYER, max_cache_len=max_cache_len)
    cache.update(k[:, :, :23], v[:, :, :23], 0)
    cache.crop(-3)
    for order, position in [([1, 0], 20), ([0, 1, 1], 21)]:
        cache.reorder_cache(torch.tensor(order))
        q, k, v = q[order], k[order], v[order]
        new, seen = slice(position, position + 1), slice(position + 1)
        out = step(cache, q[:, :, new], k[:, :, new], v[:, :, new])
        assert max(map(error, out, exact(q[:, :, new], k[:, :, seen], v[:, :, seen]))) < ERRORS["q8_0"]


def stored_values(config, **scales):
    """What fp8 makes of a V of 1.03 in each layer and head. That is exact only with a scale of 1.03 x 2^n."""
    cache, new = QuantisedCache(config, "fp8", **scales), torch.full((1, 2, 1, 32), 1.03).half()
    return [
        [round(each, 2) for each in step(cache, new, new, new, layer)[0, 0, :, 0].tolist()]
        for layer in (0, 1)
    ]


def test_given_fp8_scales(device):
    config = transformers.LlamaConfig(num_hidden_layers=2)
    assert stored_values(config) == [[1, 1], [1, 1]]
    assert stored_values(config, v_scale=1.03 / 4096) == [[1.03, 1.03], [1.03, 1.03]]
    assert stored_values(config, v_scale=[1, torch.tensor([1.03, 2])]) == [[1, 1], [1.03, 1]]
    with pytest.raises(ArgumentError, match="3 values for a layer with 2 KV heads"):
        stored_values(config, k_scale=torch.ones(3))


@pytest.mark.parametrize(
    ("name", "scale", "is_sharded", "expected"),
    [
        ("self_attn.v_scale", [[[1.0]], [[1.03]]], False, [1, 1.03]),
        ("self_attn.v_proj.v_scale", 1.03, True, [1.03, 1.03]),
        ("self_attn.kv_scale", [1.03], False, [1.03, 1.03]),
        ("self_attn.v_scale", [0.5, 0.5, 1.03], False, [1.03, 1.03]),
        ("self_attn.v_scale", -1.03, False, [1, 1]),
        ("self_attn.v_proj.weight_scale", 1.03, False, [1, 1]),
    ],
    ids=["llm-compressor", "ModelOpt", "vLLM", "not by head", "not calibrated", "no scale"],
)
def test_a_checkpoints_scales_are_read(device, tmp_path, name, scale, is_sharded, expected):
    transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=2).save_pretrained(tmp_path)
    tensors = {f"model.layers.0.{name}": 1.0, f"model.layers.1.{name}": scale, f"vision.layers.1.{name}": 7.0}
    files = {
        key: f"part-{i}.safetensors" if is_sharded else "model.safetensors" for i, key in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({key: torch.tensor(tensors[key]) for key in files if files[key] == file}, tmp_path / file)
    if is_sharded:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert stored_values(config) == [[1, 1], expected]
    assert stored_values(config, v_scale=1) == [[1, 1], [1, 1]]
    config.name_or_path = str(tmp_path / "gone")
    assert stored_values(config) == [[1, 1], [1, 1]]
