"""A program for `ptxwheel run`: other libraries' flash-attn back ends, against their own plain attention.

It prints each case's number of kernel launches, and its error.
"""

import json
import sys
from unittest import mock

import torch

import ptxwheel.cpu


def measure(call, expected):
    with ptxwheel.cpu.counting() as counts:
        out = call()
    return counts.launches, float((out - expected).norm() / expected.norm())


def transformers_cases():
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": 0}
    tokens, present = torch.randint(1, 64, (2, 9)), torch.ones(2, 9, dtype=torch.bool)
    present[1, :3] = False
    for family, implementation, settings in (
        ("mistral", "flash_attention_2", {"num_key_value_heads": 2, "sliding_window": 4}),
        ("modernbert", "flash_attention_2", {"reference_compile": False}),  # transformers 4 uses our rotary
        ("llama", "flash_attention_3", {}),
    ):

        def build(name, dtype, family=family, settings=settings):
            config = transformers.AutoConfig.for_model(family, **sizes, **settings)
            return transformers.AutoModel.from_config(config, attn_implementation=name, dtype=dtype).eval()

        # transformers offers flash-attn only beside a GPU.
        with (
            mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda: (9, 0)),
            mock.patch.object(torch.version, "cuda", "12.9"),
        ):
            ours = build(implementation, torch.float16)
        eager = build("eager", torch.float32)
        eager.load_state_dict(ours.state_dict())
        yield (
            family,
            lambda ours=ours: ours(tokens, present.long()).last_hidden_state[present],
            eager(tokens, present.long()).last_hidden_state[present],
        )


def diffusers_cases():
    from diffusers import FluxTransformer2DModel

    sizes = {
        "in_channels": 4,
        "joint_attention_dim": 8,
        "pooled_projection_dim": 8,
        "axes_dims_rope": (4, 6, 6),
    }
    model = FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=2, attention_head_dim=16, **sizes
    ).half()
    inputs = [torch.randn(shape).half() for shape in [(1, 12, 4), (1, 5, 8), (1, 8), (1,), (12, 3), (5, 3)]]
    expected = model(*inputs).sample.float()
    for backend in ("flash", "flash_varlen", "_flash_varlen_3"):
        model.set_attention_backend(backend)
        yield backend, lambda: model(*inputs).sample, expected


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        cases = {"transformers": transformers_cases, "diffusers": diffusers_cases}[sys.argv[1]]()
        print(json.dumps({name: measure(call, expected) for name, call, expected in cases}))
