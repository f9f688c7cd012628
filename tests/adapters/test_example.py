"""The examples, on a tiny model saved to a folder, and generate.py on its own pretrained one too."""

import re

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="this example needs transformers")

import tokenizers
import torch
import transformers

from examples.finetune import finetune
from examples.generate import generate, main
from ptxwheel import cpu


def save_tiny_model(folder, heads=2):
    """Its words are the letters a to h, and any other word counts as a."""
    vocabulary = {word: i for i, word in enumerate("abcdefgh")}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": heads}
    config = transformers.LlamaConfig(vocab_size=8, eos_token_id=None, initializer_range=0.3, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model, words


def test_it_continues_a_prompt_as_eager_attention_does(device, tmp_path, capsys):
    with torch.device("cpu"):
        model, words = save_tiny_model(tmp_path)
        expected = model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, do_sample=False)[0, 3:]
        answer = generate(str(tmp_path), "d e f", 4, device)
    assert answer == words.decode(expected.tolist())
    assert answer in capsys.readouterr().out


def test_it_reports_what_a_quantised_cache_saves_and_costs(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("examples.generate.TEXT", "b c d e f g h c e g " * 2)
    arguments = ["d e f", "--model", str(tmp_path), "--tokens", "2", "--kv-format", "q8_0", "q4_0"]
    monkeypatch.setattr("sys.argv", ["generate.py", *arguments])
    with torch.device("cpu"):
        save_tiny_model(tmp_path, heads=1)
        main()
    report = capsys.readouterr().out
    assert f"{20 * 2 * 64:,} -> {20 * (34 + 18):,} bytes (59.4% saved)" in report
    before, after = map(float, re.search(r"perplexity +(\S+) -> (\S+)", report).groups())
    assert after != before
    assert after == pytest.approx(before, rel=0.2)


def test_fine_tuning_follows_eager_attentions_loss(device, tmp_path, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_FALLBACK", "error")
    texts = ["b c d e f g h b", "c b e d g", "h f d b h f"]
    with torch.device("cpu"):
        save_tiny_model(tmp_path)
        ours, eager = [
            finetune(str(tmp_path), texts, 6, 0.01, name, device) for name in ("ptxwheel", "eager")
        ]
    assert eager[-1] < eager[0] / 2
    assert ours == pytest.approx(eager, abs=0.03 * eager[0])


@pytest.mark.parametrize(("arch", "instruction"), [("8.0", "mma.sync"), ("9.0", "wgmma.mma_async")])
def test_a_pretrained_model_answers_through_the_shipped_ptx(monkeypatch, capsys, arch, instruction):
    try:
        eager = transformers.pipeline(
            "text-generation",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            device="cpu",
            model_kwargs={"attn_implementation": "eager"},
        )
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
    answer = capsys.readouterr().out.strip()
    chat = eager([{"role": "user", "content": prompt}], max_new_tokens=7, do_sample=False)[0][
        "generated_text"
    ]
    assert "Paris" in answer
    assert answer == chat[-1]["content"]
    assert any(line.opcode.startswith(instruction) for line in counts.instructions_by_line)
