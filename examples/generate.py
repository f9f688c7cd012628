"""Generate text with a Hugging Face model on ptxwheel's attention.

pip install torch transformers
python examples/generate.py "Why is the sky blue?"
python examples/generate.py "Why is the sky blue?" --kv-format q8_0

PTXWHEEL_DEVICE=vulkan runs attention on any other GPU.
With no GPU, PTXWHEEL_DEVICE=cpu runs the same kernels on the CPU device.
"""

import argparse
import inspect

import torch
import transformers

import ptxwheel.transformers
from ptxwheel.transformers import QuantisedCache

# Its later sentences refer to earlier ones, so that a model needs its cache to predict them.
TEXT = """\
The ferry to Harrow Island leaves the mainland twice a day, at seven in the morning and at four in the \
afternoon. Marta Lindqvist has been its captain for nineteen years. Her brother Tomas runs the only shop on \
the island, and everything that he sells has crossed the water on her deck: flour, lamp oil, batteries, and \
once a piano for the school.

In winter the crossing takes almost an hour, because the wind comes from the north and the boat has to go \
around the sandbank. In summer it takes forty minutes. Visitors usually stand at the front and watch for \
seals, while the people who live on the island sit inside, drink coffee and read the newspaper.

Last November the engine failed halfway across. Marta dropped the anchor, called the harbour on the radio, \
and told the passengers that they would be late. There were eleven of them, including the doctor and the \
teacher. A fishing boat arrived two hours later and towed them home. By then the doctor had won three games \
of chess, the teacher had marked all of her homework, and there was no coffee left.

The repair took nine days. With no ferry, the shop ran out of flour on the fourth day and out of batteries \
on the sixth. Tomas now keeps a month of supplies in the cellar, and Marta keeps a spare fuel pump under her \
seat. The ferry still leaves at seven in the morning and at four in the afternoon, and the piano is still \
in the school, although nobody on Harrow Island has ever learned to tune it."""
PROMPT_TOKENS = 16


def as_argument(model, cache) -> dict:
    """Recent releases of transformers have renamed `past_key_values` to `cache`."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def perplexity(model, tokens: torch.Tensor, cache) -> float:
    """A quantised cache calibrates on its first tokens, so those go in alone, as a prompt would."""
    parts = tokens.tensor_split([PROMPT_TOKENS], dim=1)
    logits = torch.cat([model(part, **as_argument(model, cache)).logits[0] for part in parts])
    return torch.nn.functional.cross_entropy(logits[:-1].float(), tokens[0, 1:]).exp().item()


@torch.no_grad()
def compare_caches(model, tokens: torch.Tensor, kv_format) -> None:
    """Print the size of a plain cache and of a quantised one, and the perplexity that each gives."""
    plain = transformers.DynamicCache(config=model.config)
    quantised = QuantisedCache(model.config, kv_format, max_cache_len=tokens.shape[1])
    before, after = perplexity(model, tokens, plain), perplexity(model, tokens, quantised)
    layers = [layer for layer in plain.layers if getattr(layer, "keys", None) is not None]
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    print(f"\nOn a text of {tokens.shape[1]} tokens, against a 16-bit cache:")
    print(f"  memory      {size:,} -> {quantised.nbytes:,} bytes ({1 - quantised.nbytes / size:.1%} saved)")
    print(f"  perplexity  {before:.2f} -> {after:.2f} ({after / before - 1:+.1%})")


def generate(name: str, prompt: str, tokens: int, device: str, kv_format=None) -> str:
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
        inputs = tokenizer(prompt, return_token_type_ids=False, return_tensors="pt")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {"max_new_tokens": tokens, "do_sample": False, "streamer": streamer}
    if kv_format:
        options |= as_argument(model, QuantisedCache(model.config, kv_format))
    output = model.generate(**inputs.to(device), **options)
    if kv_format:
        compare_caches(model, tokenizer(TEXT, return_tensors="pt").input_ids.to(device), kv_format)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument(
        "--kv-format",
        nargs="+",
        choices=["q8_0", "q4_0", "fp8"],
        help="quantise the cache, and report what that saves and costs; give two formats for K and V",
    )
    arguments = parser.parse_args()
    formats = arguments.kv_format
    if formats and len(formats) > 2:
        parser.error("--kv-format takes one format, or one for K and one for V")
    try:
        on_cpu = ptxwheel.load_kernel("fattn").compute_device.takes_host_arrays
    except ptxwheel.NoDeviceError:
        parser.exit(1, "This example needs an NVIDIA GPU, PTXWHEEL_DEVICE=vulkan or PTXWHEEL_DEVICE=cpu.\n")
    if not on_cpu and not torch.cuda.is_available():
        parser.exit(
            1, "This example needs a CUDA build of torch, or PTXWHEEL_DEVICE=cpu for the CPU device.\n"
        )
    kv_format = formats and (formats[0], formats[-1])
    generate(arguments.model, arguments.prompt, arguments.tokens, "cpu" if on_cpu else "cuda", kv_format)


if __name__ == "__main__":
    main()
