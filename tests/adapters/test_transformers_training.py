"""Training small models on the kernels: every parameter's gradient against eager attention's in fp32."""

import contextlib
from unittest import mock

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="this adapter needs transformers")

import torch
import transformers

from ptxwheel.fattn import FlashAttention
from ptxwheel.transformers import attention, lazy_mask
from tests.support.adapter_checks import falls_back, no_unexpected_fallback  # noqa: F401
from tests.support.model_pairs import (
    DECODERS,
    GEMMA4_TEXT,
    IS_RELEASE_4,
    PER_LAYER_INPUTS,
    SIZES,
    models,
    prompts,
)
from tests.support.philox import dropout_factors
from tests.support.torch_reference import int32

COMMON = {name: SIZES[name] for name in (*list(SIZES)[:5], "initializer_range")}
LATENT = {
    "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16,
    "num_key_value_heads": 4, "first_k_dense_replace": 2,
}  # fmt: skip
SETTINGS = {kind: SIZES | settings for kind, settings in DECODERS.items()} | {
    "deepseek_v3": SIZES | LATENT,
    "gemma4_text": GEMMA4_TEXT | PER_LAYER_INPUTS | {"global_head_dim": 512},
    "gpt2": {"vocab_size": 64, "n_embd": 40, "n_layer": 2, "n_head": 2, "initializer_range": 0.15}
    | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    "bert": COMMON | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    | {"dropout_rate": 0.0, "decoder_start_token_id": 0, "feed_forward_proj": "gelu"},
}
HEADS = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}


def training(kind, **settings):
    head = HEADS.get(kind, transformers.AutoModelForCausalLM)
    return [model.train() for model in models(kind, head, **SETTINGS[kind] | settings)]


def padded_batch():
    """One sequence is padded on the right and one on the left. No loss comes from a padding position."""
    tokens, present = prompts()
    present[0, -2:] = 0
    counted = present.bool() & present.roll(1, dims=1).bool()
    return {"input_ids": tokens, "attention_mask": present, "labels": tokens.masked_fill(~counted, -100)}


def gradients(model, loss):
    model.zero_grad()
    (loss * 64).backward()  # as a gradient scaler would, so that fp16's small gradients keep their precision
    return {name: each.grad.float() for name, each in model.named_parameters() if each.grad is not None}


def assert_gradients_agree(actual, expected, tolerance=0.02):
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(each.norm() for each in expected.values())  # a key's bias has a gradient of 0
    for name, gradient in expected.items():
        error = (actual[name] - gradient).norm() / max(gradient.norm(), floor)
        assert error < tolerance, f"the gradient of {name} is off by {error:.3f} of its norm"


@contextlib.contextmanager
def backward_passes(count):
    with mock.patch.object(
        FlashAttention, "backward", autospec=True, side_effect=FlashAttention.backward
    ) as calls:
        yield
    assert calls.call_count == count


def compare(ours, eager, inputs, on_kernels=2):
    with backward_passes(on_kernels):
        assert_gradients_agree(*(gradients(model, model(**inputs).loss) for model in (ours, eager)))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "gpt2", "bert"])
def test_a_padded_batch(device, kind):
    if IS_RELEASE_4 and kind == "bert":
        pytest.skip("BERT then had attention code of its own")
    compare(*training(kind), padded_batch())


def test_training_only_the_sinks(device):
    """The first layer's q, k and v then need no gradient, as in inference."""
    ours, eager = training("gpt_oss")
    for name, parameter in (*ours.named_parameters(), *eager.named_parameters()):
        parameter.requires_grad_(name.endswith("sinks"))
    compare(ours, eager, padded_batch())


def test_the_comparison_notices_a_lost_gradient(device, monkeypatch):
    def careless(*args, s_aux, **options):
        return attention.attention_forward(*args, s_aux=s_aux.detach() + 0 * s_aux, **options)

    ours, eager = training("gpt_oss")
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "ptxwheel", careless)
    with pytest.raises(AssertionError, match="sinks is off"):
        compare(ours, eager, padded_batch())


def packed_batch():
    lengths = [[9, 1, 7], [3, 14]]
    positions = torch.stack([torch.cat([torch.arange(each) for each in row]) for row in lengths])
    tokens = torch.randint(1, 64, (2, 17))
    return {"input_ids": tokens, "labels": tokens, "position_ids": positions, "use_cache": False}


@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens", "nothing"])
def test_a_packed_batch_needs_no_mask(device, monkeypatch, told_by):
    (ours, eager), inputs = training("gemma2"), packed_batch()
    if told_by == "nothing":
        del inputs["position_ids"]
    expected = gradients(eager, eager(**inputs).loss)
    if told_by == "cu_seq_lens":
        inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), int32([0, 9, 10, 17, 20, 34]))
    for owner, name in ((lazy_mask, "_write_out"), (transformers.masking_utils, "eager_mask")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("a mask of queries x keys was made"))
    with backward_passes(2):
        assert_gradients_agree(gradients(ours, ours(**inputs).loss), expected)


def test_a_packed_batch_in_fp32_gets_its_mask(device):
    ours, eager = training("gemma2")
    with falls_back("float32"):
        compare(ours.float(), eager, packed_batch(), on_kernels=0)


def test_autocast_over_fp32_weights(device):
    (ours, eager), inputs = training("llama"), padded_batch()
    with torch.autocast(device, torch.bfloat16):
        loss = ours.float()(**inputs).loss
    with backward_passes(2):
        assert_gradients_agree(gradients(ours, loss), gradients(eager, eager(**inputs).loss), tolerance=0.1)


def test_dropout_drops_what_eager_attention_would_with_the_same_pattern(device, monkeypatch):
    (ours, eager), inputs = training("llama", attention_dropout=0.3), padded_batch()
    with mock.patch.object(
        FlashAttention, "__call__", autospec=True, side_effect=FlashAttention.__call__
    ) as calls:
        found = gradients(ours, ours(**inputs).loss)
    seeds = [int(call.kwargs["seed"]) for call in calls.call_args_list]
    assert len(set(seeds)) == 2

    def dropout(weights, p, training):
        seed = seeds.pop(0)
        factors = [torch.tensor(dropout_factors(p, seed, row, *weights.shape[1:])) for row in range(2)]
        return weights * torch.stack(factors).float()

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    assert_gradients_agree(found, gradients(eager, eager(**inputs).loss))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("kind", "setting"), [("gpt_oss", "attention_dropout"), ("gpt2", "attn_pdrop")])
def test_checkpointing_repeats_the_dropout(device, kind, setting, reentrant):
    (ours, _), inputs, found = training(kind, **{setting: 0.3}), padded_batch(), []
    for _ in range(2):
        torch.manual_seed(1)
        with backward_passes(2):
            found.append(gradients(ours, ours(**inputs, use_cache=False).loss))
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_gradients_agree(*found)


@pytest.mark.parametrize("batch", [padded_batch, packed_batch])
def test_compiled_without_a_graph_break(device, batch):
    ours, eager = training("gemma2", num_hidden_layers=1)
    ours.compile(fullgraph=True, backend="aot_eager")
    compare(ours, eager, batch(), on_kernels=1)


@pytest.mark.skipif(IS_RELEASE_4, reason="T5 then had attention code of its own")
def test_a_learned_position_bias_goes_to_pytorch(device):
    (ours, eager), inputs = training("t5"), padded_batch()
    with falls_back("requires a gradient"):
        compare(ours, eager, inputs, on_kernels=1)  # cross-attention's bias is constant
    for name, parameter in (*ours.named_parameters(), *eager.named_parameters()):
        parameter.requires_grad_("relative_attention_bias" not in name)
    compare(ours, eager, inputs, on_kernels=3)


@pytest.mark.skipif(IS_RELEASE_4, reason="this release has no Gemma 4")
@pytest.mark.parametrize("batch", [padded_batch, packed_batch])
def test_gemma4s_global_layers_stay_on_the_kernels(device, batch):
    ours, eager = training("gemma4_text")
    for name, parameter in (*ours.named_parameters(), *eager.named_parameters()):
        if "q_norm" in name:  # it does not scale its scores, and large ones magnify fp16's rounding
            parameter.data /= 16
    assert ours.model.layers[1].self_attn.head_dim == 512
    compare(ours, eager, batch(), on_kernels=4)


def test_large_heads_with_dropout_go_to_pytorch_with_their_mask(device):
    ours, eager = training("llama", head_dim=264, attention_dropout=1e-9)
    with falls_back("dropout takes head sizes up to 256"):
        compare(ours, eager, packed_batch(), on_kernels=0)
