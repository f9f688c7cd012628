"""Tiny random models of transformers, beside their eager twins."""

import copy

import pytest
import torch
import transformers

import ptxwheel.transformers

IS_RELEASE_4 = transformers.__version__.startswith("4.")


SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.15,  # large enough that what is attended to shows in the logits
}


DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {"sliding_window": 14, "layer_types": ["sliding_attention", "full_attention"]},
    # With every expert chosen, rounding cannot change the routing.
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def models(kind, auto=transformers.AutoModelForCausalLM, **settings):
    ptxwheel.transformers.register()
    config = transformers.AutoConfig.for_model(kind, **settings or SIZES | DECODERS[kind])
    ours = auto.from_config(copy.deepcopy(config), attn_implementation="ptxwheel").eval()
    for name, parameter in ours.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(1, 1)
    eager = auto.from_config(config, attn_implementation="eager").eval()
    for parameter in ours.parameters():
        parameter.data = parameter.data.half()
    eager.load_state_dict(ours.state_dict())
    return ours, eager


def assert_agree(actual, expected):
    error = (actual.float() - expected).abs().max() / expected.std()
    assert error < 0.04, f"the largest error is {error:.3f} of the logits' spread"


def prompts(padding=4):
    tokens, present = torch.randint(1, 64, (2, 11)), torch.ones(2, 11, dtype=torch.long)
    present[1, :padding] = 0
    return tokens * present, present


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


GEMMA4_TEXT = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16,
    "num_key_value_heads": 2, "global_head_dim": 32, "sliding_window": 4, "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
}  # fmt: skip


PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8}
