"""The adapters with PTXWHEEL_DEVICE naming a Vulkan device."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="the adapters need transformers")

import torch
import transformers

import ptxwheel.torch
import ptxwheel.transformers
from ptxwheel.devices.vulkan.loading import EntryPoint
from ptxwheel.flash_attn import flash_attn_with_kvcache
from ptxwheel.vulkan import asarray
from tests.support.on_vulkan import device_name, vulkan_attention

pytestmark = pytest.mark.vulkan
pytorch_attention = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Gains an item for each shader that runs."""
    monkeypatch.setenv("PTXWHEEL_DEVICE", device_name())
    monkeypatch.setenv("PTXWHEEL_FALLBACK", "error")
    torch.manual_seed(0)
    counted, launch = [], EntryPoint.launch_in_parts
    monkeypatch.setattr(EntryPoint, "launch_in_parts", lambda *arguments: counted.append(launch(*arguments)))
    return counted


def assert_close(out, q, k, v, **options):
    expected = pytorch_attention(q.float(), k.float(), v.float(), **options)
    torch.testing.assert_close(out.float(), expected, atol=2 * torch.finfo(q.dtype).eps, rtol=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa(launches, dtype, compiled):
    q, k, v = torch.randn(3, 2, 4, 70, 64, dtype=dtype)
    ours = ptxwheel.torch.scaled_dot_product_attention
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    assert_close(ours(q, k, v, is_causal=True), q, k, v, is_causal=True)
    assert launches


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_training_goes_to_pytorch(monkeypatch, dropout):
    monkeypatch.setenv("PTXWHEEL_FALLBACK", "warn")
    monkeypatch.setattr("ptxwheel.torch.fallback._reported", set())
    q, k, v = torch.randn(3, 1, 2, 9, 64, dtype=torch.float16).requires_grad_()

    def gradient(attend):
        torch.manual_seed(1)
        return torch.autograd.grad(attend(q, k, v, dropout_p=dropout).sum(), q)

    with pytest.warns(UserWarning, match="because Vulkan has no"):
        ours = gradient(ptxwheel.torch.scaled_dot_product_attention)
    torch.testing.assert_close(ours, gradient(pytorch_attention))


def test_a_cache_in_host_tensors_is_appended_to():
    q, k, v = torch.randn(3, 1, 1, 2, 64, dtype=torch.float16)
    caches = torch.randn(2, 1, 9, 2, 64, dtype=torch.float16)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=8)
    assert torch.equal(caches[:, :, 8:], torch.stack([k, v]))
    assert_close(*(each.transpose(1, 2) for each in (out, q, *caches)))


def test_tensors_go_to_a_cache_on_the_device(monkeypatch):
    q, k, v = torch.randn(3, 1, 9, 2, 64, dtype=torch.bfloat16)
    k_cache, v_cache = asarray(torch.zeros_like(k)), asarray(v)
    k_cache[:, :8], k_cache[:, 8] = k[:, :8], k[:, 8]
    out = vulkan_attention(monkeypatch)(q, k_cache, v_cache)
    assert_close(*(each.transpose(1, 2) for each in (out, q, k, v)))


@pytest.mark.slow
def test_a_pretrained_model_generates_what_eager_attention_does(launches):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ptxwheel.transformers.register()
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    options = {
        "max_new_tokens": 12,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, eager = (
        transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=kind, dtype=torch.float16
        ).generate(**inputs, **options)
        for kind in ("ptxwheel", "eager")
    )
    assert len(launches) >= 30 * len(ours.logits)
    assert torch.equal(ours.sequences, eager.sequences) and "Paris" in tokenizer.decode(ours.sequences[0])
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(eager.logits), atol=0.25, rtol=0)
