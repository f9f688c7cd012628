"""examples/generate.py, on a tiny model saved to a folder and on its own pretrained one."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="this example needs transformers")

import tokenizers
import torch
import transformers

from examples.generate import generate, main
from ptxwheel import cpu


def test_it_continues_a_prompt_as_eager_attention_does(device, tmp_path, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("abcdefgh")}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, eos_token_id=None, initializer_range=0.3, **sizes)
    with torch.device("cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        model.save_pretrained(tmp_path)
        expected = model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, do_sample=False)[0, 3:]
        answer = generate(str(tmp_path), "d e f", 4, device)
    assert answer == words.decode(expected.tolist())
    assert answer in capsys.readouterr().out


@pytest.mark.parametrize(("arch", "instruction"), [("8.0", "mma.sync"), ("9.0", "wgmma.mma_async")])
def test_a_pretrained_model_answers_through_the_shipped_ptx(monkeypatch, capsys, arch, instruction):
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    # Long enough for Hopper's own kernel.
    prompt = (
        "Berlin is the capital of Germany, Madrid is the capital of Spain, Rome is the capital of Italy, "
        "and Lisbon is the capital of Portugal. What is the capital of France?"
    )
    monkeypatch.setattr("sys.argv", ["generate.py", prompt, "--tokens", "7"])
    for name, value in {"DEVICE": "cpu", "CPU_ARCH": arch, "FALLBACK": "error"}.items():
        monkeypatch.setenv(f"PTXWHEEL_{name}", value)
    with cpu.counting() as counts:
        main()
    assert "Paris" in capsys.readouterr().out
    assert any(line.opcode.startswith(instruction) for line in counts.instructions_by_line)
