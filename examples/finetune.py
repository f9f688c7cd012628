"""Fine-tune a Hugging Face model for a few steps on ptxwheel's attention.

pip install torch transformers
python examples/finetune.py
python examples/finetune.py --attention eager  # the same steps on transformers' own attention, to compare

With no GPU, PTXWHEEL_DEVICE=cpu runs the same kernels on the CPU device.
"""

import argparse
import os

import torch
import transformers

import ptxwheel.transformers

# They differ in length, so the batch is padded.
TEXTS = [
    "The ferry to Harrow Island leaves at seven in the morning and at four in the afternoon.",
    "Marta Lindqvist is the captain of the ferry to Harrow Island.",
    "The only shop on Harrow Island belongs to Tomas, who is the captain's brother.",
    "In winter the crossing takes an hour.",
]


def finetune(
    name: str, texts: list[str], steps: int, rate: float, attention: str, device: str
) -> list[float]:
    """Train the attention layers on one batch. Prints each step's loss, and returns them all."""
    ptxwheel.transformers.register()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    # The weights stay in fp32, where small updates are not lost. Autocast gives attention bf16.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=attention, dtype=torch.float32
    )
    for key, weight in model.to(device).train().named_parameters():
        weight.requires_grad_("attn" in key or "attention" in key)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=rate)

    losses = []
    for step in range(1, steps + 1):
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}", flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--attention", default="ptxwheel", choices=["ptxwheel", "eager", "sdpa"])
    arguments = parser.parse_args()
    device = "cpu" if os.environ.get("PTXWHEEL_DEVICE") == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "This example needs torch with a GPU, or PTXWHEEL_DEVICE=cpu for the CPU device.\n")
    finetune(arguments.model, TEXTS, arguments.steps, arguments.rate, arguments.attention, device)


if __name__ == "__main__":
    main()
