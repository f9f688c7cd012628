"""Tokens per second of a model shaped like Llama 3 8B, with random weights, in transformers."""

from functools import partial

import torch
import transformers

import ptxwheel.transformers
from benchmarks.gpu.checking import WrongResultError
from benchmarks.gpu.loading import NOISE, empty_caches
from benchmarks.gpu.results import OURS, Row, Table

SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
CONTEXTS = (4096, 32768)
TORCH, FIRST_LOAD = "PyTorch", f"{OURS}, first load"
IMPLEMENTATIONS = {OURS: ptxwheel.transformers.NAME, TORCH: "sdpa"}
OVER_TORCH, FIRST_OVER_CACHED = "ours ÷ PyTorch", "first load ÷ cached"
_TOLERANCE = 0.2  # rounding grows through 32 random layers, but wrong attention gives an error near 1


def run(rig):
    table = Table("Llama-shaped model", "tokens per second")
    with empty_caches():
        after_first_load, rows = (rig.in_fresh_process(measure) for _ in range(2))
    for first, row in zip(after_first_load, rows, strict=True):
        row.values[FIRST_LOAD] = first.values[OURS]
        # Each against the peer in its own process, which takes out the drift between the two.
        row.ratios[FIRST_OVER_CACHED] = first.ratios[OVER_TORCH] / row.ratios[OVER_TORCH]
        table.rows.append(row)
    table.require(OVER_TORCH, least=1.0)
    table.require(FIRST_OVER_CACHED, least=round(1 / NOISE, 2))
    return [table]


@torch.no_grad()
def measure(rig):
    ptxwheel.transformers.register()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, max_position_embeddings=2 * max(CONTEXTS))
    with torch.device(rig.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    rows = []
    for context in CONTEXTS:
        tokens = torch.randint(config.vocab_size, (1, context), device=rig.device)
        prefills = {name: partial(forward, model, name, tokens, None) for name in IMPLEMENTATIONS}
        rows.append(compare(rig, f"prefill of {context:,}", context, prefills))

        steps = decoding_steps(model, tokens, partial(transformers.DynamicCache, config=config))
        rows.append(compare(rig, f"decode at {context:,}", 1, steps))

        # Every call and every replay adds a token.
        steps = decoding_steps(
            model, tokens, partial(transformers.StaticCache, config, context + rig.samples + 64)
        )
        rows.append(compare(rig, f"decode at {context:,}, static cache in a graph", 1, steps, rig.graphed))
        del steps
    return rows


def forward(model, name, tokens, cache):
    # `set_attn_implementation` would add its checks to each timed step.
    model.config._attn_implementation = IMPLEMENTATIONS[name]
    return model(tokens, None, None, cache, use_cache=cache is not None, logits_to_keep=1).logits


def decoding_steps(model, tokens, new_cache):
    caches = {name: new_cache() for name in IMPLEMENTATIONS}
    for name, cache in caches.items():
        forward(model, name, tokens, cache)
    return {name: partial(forward, model, name, tokens[:, :1], cache) for name, cache in caches.items()}


def compare(rig, case, count, calls, prepare=lambda call: call):
    ours, theirs = calls[OURS]().float(), calls[TORCH]().float()
    if not (error := (ours - theirs).norm() / theirs.norm()) <= _TOLERANCE:
        raise WrongResultError(f"{case}: the logits differ from PyTorch's by {error:.3g} of their norm")
    times = rig.seconds({name: prepare(call) for name, call in calls.items()})
    row = Row(case, {name: count / seconds for name, seconds in times.items()})
    row.compare(OVER_TORCH, OURS, TORCH)
    return row
