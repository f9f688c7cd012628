"""Generate text with a Hugging Face model on ptxwheel's attention.

pip install torch transformers
python examples/generate.py "Why is the sky blue?"

With no GPU, PTXWHEEL_DEVICE=cpu runs the same kernels on the CPU device.
"""

import argparse

import torch
import transformers

import ptxwheel.transformers


def generate(name: str, prompt: str, tokens: int, device: str) -> str:
    """Print the model's answer as it comes, and return it."""
    ptxwheel.transformers.register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="ptxwheel", dtype=torch.bfloat16
    ).to(device)

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    output = model.generate(**inputs.to(device), max_new_tokens=tokens, do_sample=False, streamer=streamer)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    arguments = parser.parse_args()
    try:
        on_cpu = ptxwheel.load_kernel("fattn").device == "cpu"
    except ptxwheel.NoDeviceError:
        parser.exit(1, "This example needs an NVIDIA GPU, or PTXWHEEL_DEVICE=cpu for the CPU device.\n")
    if not on_cpu and not torch.cuda.is_available():
        parser.exit(
            1, "This example needs a CUDA build of torch, or PTXWHEEL_DEVICE=cpu for the CPU device.\n"
        )
    generate(arguments.model, arguments.prompt, arguments.tokens, "cpu" if on_cpu else "cuda")


if __name__ == "__main__":
    main()
