"""Tokens per second of a model shaped like Llama 3 8B, with random weights, in transformers."""

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.gpu import peers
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
TORCH, FIRST_LOAD = "PyTorch", f"{OURS}, first load"
OVER_TORCH, FIRST_OVER_CACHED = "ours ÷ PyTorch", "first load ÷ cached"
_TOLERANCE = 0.2  # rounding grows through 32 random layers, but wrong attention gives an error near 1


class Case(NamedTuple):
    stage: str
    context: int

    @property
    def name(self):
        return {
            "prefill": f"prefill of {self.context:,}",
            "growing": f"decode at {self.context:,}, growing cache, PyTorch on {peers.FLASH}",
            "static": f"decode at {self.context:,}, static cache in a graph",
        }[self.stage]


CASES = [Case(stage, context) for context in (4096, 32768) for stage in ("prefill", "growing", "static")]
QUICK = ()


def measure(rig, case):
    if not rig.allows(row := Row(case.name), TORCH):
        return row  # with nothing to check our logits against, they are not timed
    with empty_caches():
        after_first_load, row = (rig.in_fresh_process(measure_here, case) for _ in range(2))
    row.values[FIRST_LOAD] = after_first_load.values[OURS]
    # Each against the peer in its own process, which takes out the drift between the two.
    row.ratios[FIRST_OVER_CACHED] = after_first_load.ratios[OVER_TORCH] / row.ratios[OVER_TORCH]
    return row


def tabulate(rows):
    table = Table("Llama-shaped model", "tokens per second", list(rows.values()))
    table.require(OVER_TORCH, least=1.0)
    table.require(FIRST_OVER_CACHED, least=round(1 / NOISE, 2))
    return [table]


@torch.no_grad()
def measure_here(rig, case):
    import transformers  # here, so that the other suites run without it

    import ptxwheel.transformers

    ptxwheel.transformers.register()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, max_position_embeddings=2 * case.context)
    with torch.device(rig.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokens = torch.randint(config.vocab_size, (1, case.context), device=rig.device)
    new_cache = {
        "prefill": lambda: None,
        "growing": partial(transformers.DynamicCache, config=config),
        # Every call and every replay adds a token.
        "static": partial(transformers.StaticCache, config, case.context + rig.samples + 64),
    }[case.stage]

    calls, logits = {}, {}
    # cuDNN, which PyTorch may prefer, builds a plan for each new length, and that is what would be timed.
    with peers.pinned(peers.FLASH) if case.stage == "growing" else nullcontext():
        for name, implementation in ((OURS, ptxwheel.transformers.NAME), (TORCH, "sdpa")):
            with rig.running(name):
                calls[name] = prepare_step(model, implementation, tokens, new_cache())
                logits[name] = calls[name]().float()
        if not (error := (logits[OURS] - logits[TORCH]).norm() / logits[TORCH].norm()) <= _TOLERANCE:
            raise WrongResultError(f"the logits differ from PyTorch's by {error:.3g} of their norm")
        if case.stage == "static":
            calls = {name: rig.graphed(name, call) for name, call in calls.items()}
        times = rig.seconds(calls)
    count = case.context if case.stage == "prefill" else 1
    row = Row(case.name, {name: count / seconds for name, seconds in times.items()})
    row.compare(OVER_TORCH, OURS, TORCH)
    return row


def prepare_step(model, implementation, tokens, cache):
    """The call to time: all of the tokens with no cache, or else one more after they have filled it."""
    if cache is not None:
        forward(model, implementation, tokens, cache)
    return partial(forward, model, implementation, tokens if cache is None else tokens[:, :1], cache)


def forward(model, implementation, tokens, cache):
    # `set_attn_implementation` would add its checks to each timed step.
    model.config._attn_implementation = implementation
    return model(tokens, None, None, cache, use_cache=cache is not None, logits_to_keep=1).logits
