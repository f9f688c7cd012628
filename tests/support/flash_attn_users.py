"""A program for `ptxwheel run`: other libraries' flash-attn back ends, against their own plain attention.

It prints each case's number of kernel launches, and its error.
"""

import json
import sys
from unittest import mock

import torch

import ptxwheel.cpu
from tests.support.torch_reference import attend

HUB_NAMES = "flash-attn2", "vllm-flash-attn3"


def measure(call, expected):
    with ptxwheel.cpu.counting() as counts:
        out = call()
    return counts.launches, float((out - expected).norm() / expected.norm())


def transformers_cases():
    import transformers

    has_version_4 = hasattr(transformers.utils, "is_flash_attn_4_available")
    yield from model_cases(
        ("mistral", "flash_attention_2", {"num_key_value_heads": 2, "sliding_window": 4}),
        ("modernbert", "flash_attention_2", {"reference_compile": False}),  # transformers 4 uses our rotary
        ("llama", "flash_attention_3", {}),
        ("gemma", "sdpa", {"num_key_value_heads": 2, "head_dim": 16}),
        *([("qwen2", "flash_attention_4", {"num_key_value_heads": 2})] if has_version_4 else []),
    )


def kernels_cases():
    """Each of the hub's names, through transformers. gpt-oss has sinks."""
    import kernels

    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 16}
    yield from model_cases(
        ("llama", "kernels-community/flash-attn2", {}),
        ("qwen2", "kernels-community/flash-attn3", {"num_key_value_heads": 2}),
        ("gpt_oss", "kernels-community/vllm-flash-attn3", experts),
        ("gemma", "kernels-community/flash-attn4", {"num_key_value_heads": 2, "head_dim": 16}),
    )

    q, k, v = torch.randn(3, 1, 5, 2, 32).half()
    expected, starts = attend(q, k, v)[0], torch.tensor([0, 5], dtype=torch.int32)
    second, third = [kernels.get_kernel(f"kernels-community/{name}", version=1) for name in HUB_NAMES]
    yield "varlen_fwd", lambda: second.varlen_fwd(q[0], k[0], v[0], starts, starts)[0], expected[0]
    # This build has no attention_chunk before the softcap, and always returns the log-sum-exp.
    arguments = q, k, v, None, False, None, None, None, None, (-1, -1), 0.5
    yield "positions", lambda: third.flash_attn_func(*arguments)[0], attend(q, k, v, softcap=0.5)[0]


def torch_cases():
    """torch's own layers and compilers, with its SDPA replaced."""
    from torch.nn.attention import activate_flash_attention_impl, varlen

    layer, x = torch.nn.MultiheadAttention(32, 2), torch.randn(5, 1, 32)
    expected = layer(x, x, x)[0]
    scripted = torch.jit.script(layer)(x, x, x, need_weights=False)[0]
    torch.testing.assert_close(scripted, expected)
    layer, x = layer.half(), x.half()
    yield "module", lambda: layer(x, x, x, need_weights=False)[0], expected

    def function(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    tensors, starts = torch.randn(3, 1, 5, 2, 32).half(), torch.tensor([0, 5], dtype=torch.int32)
    inputs, expected = tensors.transpose(2, 3).unbind(), attend(*tensors, causal=True)[0]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    yield "compiled", lambda: compiled(*inputs).transpose(1, 2), expected
    torch.testing.assert_close(
        torch.fx.symbolic_trace(function)(*inputs), function(*inputs), atol=4e-3, rtol=0
    )
    for name in ("ptxwheel", "FA3", "FA4"):
        activate_flash_attention_impl(name)
        yield (
            name,
            lambda: varlen.varlen_attn(*tensors[:, 0], starts, starts, 5, 5, window_size=(-1, 0)),
            expected[0],
        )


def model_cases(*cases):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": 0}
    tokens, present = torch.randint(1, 64, (2, 9)), torch.ones(2, 9, dtype=torch.bool)
    present[1, :3] = False
    for family, implementation, settings in cases:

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
    with mock.patch(
        "torch.nn.functional.scaled_dot_product_attention", torch._C._nn.scaled_dot_product_attention
    ):
        expected = model(*inputs).sample.float()
    for backend in (
        "native",
        "flash_hub",
        "_flash_3_hub",
        "flash_4_hub",
        "flash",
        "flash_varlen",
        "_flash_varlen_3",
    ):
        model.set_attention_backend(backend)
        yield backend, lambda: model(*inputs).sample, expected


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        cases = globals()[f"{sys.argv[1]}_cases"]()
        print(json.dumps({name: measure(call, expected) for name, call, expected in cases}))
