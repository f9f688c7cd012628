"""Tiny models of many families against eager attention. benchmarks/adapters/sweep.py runs all of them."""

import random

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="this adapter needs transformers")

import huggingface_hub.constants
import torch
import transformers

import ptxwheel.transformers
from benchmarks.adapters import comparison, tiny_models
from ptxwheel.transformers import lazy_mask
from tests.support.model_pairs import GEMMA4_TEXT, PER_LAYER_INPUTS

IS_RELEASE_4 = transformers.__version__.startswith("4.")
CLASSES = tiny_models.model_classes()
SAMPLE = random.Random(0).sample(sorted(CLASSES), 8)

# These once failed, or are one of a kind: an encoder with windows, vision, audio and multimodal models.
OWN_ATTENTION = ["bloom", "mpt", "roformer", "gptj" if IS_RELEASE_4 else "gpt_neo"]
ON_KERNELS = ["bridgetower", "diffusion_gemma", "doge", "modernbert", "vit", "whisper", "llava"]

needs_gemma4 = pytest.mark.skipif("gemma4" not in CLASSES, reason="this release has no Gemma 4")


@pytest.fixture(autouse=True)
def _on_the_cpu_device(device, monkeypatch):
    if device != "cpu":
        pytest.skip("the tiny models are built on the CPU")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("family", [each for each in OWN_ATTENTION + ON_KERNELS if each in CLASSES])
def test_known_families(family):
    verdict, detail = comparison.compare_family(family, CLASSES[family])
    assert verdict in (comparison.ON_KERNELS, comparison.OWN_ATTENTION), detail
    if not IS_RELEASE_4:  # more models then had attention of their own
        assert (verdict == comparison.ON_KERNELS) == (family in ON_KERNELS)


def test_a_seeded_sample():
    outcomes = {family: comparison.compare_family(family, CLASSES[family]) for family in SAMPLE}
    assert not [each for each in outcomes.items() if each[1].verdict in comparison.FAILURES]
    assert any(outcome.verdict == comparison.ON_KERNELS for outcome in outcomes.values())


def test_the_comparison_notices_a_layer_that_is_wrongly_causal(monkeypatch):
    def causal(module, q, k, v, mask, **options):
        return attention.attention_forward(module, q, k, v, None, **options | {"is_causal": True})

    from ptxwheel.transformers import attention

    ptxwheel.transformers.register()
    monkeypatch.setattr(ptxwheel.transformers, "register", lambda: None)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "ptxwheel", causal)
    assert comparison.compare_family("vit", CLASSES["vit"]).verdict == comparison.DIFFERS


GEMMA4_FORMS = {
    "shared keys": {},
    "experts, and keys as values of 512": {
        "enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 16,
        "attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512,
        "num_kv_shared_layers": 0,
    },
    "bidirectional": {"use_bidirectional_attention": "all"},
}  # fmt: skip


def prompts(length=9):
    present = torch.ones(2, length, dtype=torch.long)
    present[1, -3:] = 0
    return {"input_ids": torch.randint(20, 100, (2, length)), "attention_mask": present}


@needs_gemma4
@pytest.mark.parametrize("form", GEMMA4_FORMS)
def test_gemma4_text(monkeypatch, form):
    config = transformers.Gemma4TextConfig(**GEMMA4_TEXT | PER_LAYER_INPUTS | GEMMA4_FORMS[form])
    monkeypatch.setattr(lazy_mask, "_write_out", lambda *_: pytest.fail("a mask of queries x keys was made"))
    verdict, detail = comparison.compare("Gemma4ForCausalLM", config, prompts())
    assert verdict == comparison.ON_KERNELS, detail
    assert "generation" in detail


@needs_gemma4
@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified"])
def test_gemma4_with_images_and_audio(family):
    text = GEMMA4_TEXT | {"use_bidirectional_attention": "vision"}
    vision, small = {"patch_size": 2, "pooling_kernel_size": 2}, {"hidden_size": 32, "num_hidden_layers": 1}
    if family == "gemma4":
        text |= PER_LAYER_INPUTS
        vision |= small | {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
        vision |= {"head_dim": 16, "position_embedding_size": 8}
        audio = small | {
            "num_attention_heads": 2,
            "output_proj_dims": 32,
            "subsampling_conv_channels": (8, 8),
        }
    else:
        vision |= {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 4}
        audio = {"audio_embed_dim": 8}
    tokens = {"image_token_id": 101, "audio_token_id": 102, "video_token_id": 103}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, audio_config=audio, **tokens
    )
    # Six tokens for an image and three for a sound. Only the first family pools its patches and frames.
    inputs, (side, width, frames) = prompts(16), (2, 12, 12) if family == "gemma4" else (1, 48, 3)
    inputs["input_ids"][:, 1:7], inputs["input_ids"][:, 8:11] = 101, 102
    inputs |= {
        "mm_token_type_ids": (inputs["input_ids"] == 101).long(),
        "pixel_values": torch.rand(2, 6 * side**2, width),
        "image_position_ids": torch.cartesian_prod(torch.arange(3 * side), torch.arange(2 * side)).expand(
            2, -1, -1
        ),
        "input_features": torch.randn(2, frames, 8),
        "input_features_mask": torch.ones(2, frames, dtype=torch.bool),
    }
    verdict, detail = comparison.compare(CLASSES[family], config, inputs)
    assert verdict == comparison.ON_KERNELS, detail
    assert "generation" in detail


@needs_gemma4
@torch.no_grad()
def test_gemma4s_assistant_and_continuous_batching():
    ptxwheel.transformers.register()
    config = transformers.Gemma4TextConfig(**GEMMA4_TEXT | PER_LAYER_INPUTS)
    drafting = GEMMA4_TEXT | dict.fromkeys(PER_LAYER_INPUTS, 0) | {"num_kv_shared_layers": 4}
    drafting = transformers.Gemma4AssistantConfig(
        text_config=drafting | {"model_type": "gemma4_text"}, backbone_hidden_size=32
    )
    inputs, embeddings, logits = prompts(), torch.randn(2, 1, 64), []
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    for implementation, dtype in (("eager", torch.float32), ("ptxwheel", torch.float16)):
        model = tiny_models.build("Gemma4ForCausalLM", config, implementation).to(dtype)
        assistant = tiny_models.build("Gemma4AssistantForCausalLM", drafting, implementation).to(dtype)
        shared = model(**inputs, return_shared_kv_states=True).shared_kv_states
        drafted = assistant(None, embeddings.to(dtype), torch.tensor([[9]]), inputs["attention_mask"], shared)
        logits.append(drafted.logits.float())
    assert (logits[1] - logits[0]).norm() < 0.02 * logits[0].norm()

    # transformers' paged cache has no layers that share keys.
    config = transformers.Gemma4TextConfig(**GEMMA4_TEXT | PER_LAYER_INPUTS | {"num_kv_shared_layers": 0})
    model = tiny_models.build("Gemma4ForCausalLM", config, "ptxwheel").half()
    settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=8, page_size=8)
    results = model.generate_batch(inputs["input_ids"].tolist(), settings, sizes, progress_bar=False)
    expected = model.generate(inputs["input_ids"], generation_config=settings)[:, 9:]
    assert [result.generated_tokens for result in results.values()] == expected.tolist()
