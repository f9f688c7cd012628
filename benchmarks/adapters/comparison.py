"""Compares a model on ptxwheel with the same model on eager attention."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from unittest import mock

import torch

import ptxwheel
import ptxwheel.transformers
from benchmarks.adapters import inputs as guessed
from benchmarks.adapters import tiny_models
from ptxwheel.fattn import FlashAttention

ON_KERNELS = "agrees on the kernels"
OWN_ATTENTION = "agrees, with attention of its own or none"
ONLY_FP32 = "agrees in fp32, and eager attention fails in fp16"
REFUSED, UNBUILT = "refused with a remedy", "no tiny model runs on eager attention"
DIFFERS, CRASHES = "DIFFERS", "CRASHES"
FAILURES = (DIFFERS, CRASHES)

# Errors are norms of the difference from eager attention in fp32, over the norm of that result.
FP32_TOLERANCE = 1e-4
FP16_TOLERANCE, TIMES_EAGERS_ERROR = 5e-3, 4  # in fp16, the larger of these two is allowed
NEW_TOKENS = 3


class Outcome(NamedTuple):
    verdict: str
    detail: str


@torch.no_grad()
def compare_family(family, name, **settings):
    """`name` is the model's class, and `settings` go to its configuration."""
    problem = None  # the first, which is met with the smallest model
    with warnings.catch_warnings(action="ignore"):
        try:
            configs = list(tiny_models.small_configs(family, **settings))
        except Exception as error:
            return Outcome(UNBUILT, _summary(error))
        for config in configs:
            try:
                eager = tiny_models.build(name, config, "eager")
                attempts = list(guessed.candidates(eager))
            except Exception as error:
                problem = problem or _summary(error)
                continue
            for inputs in attempts:
                try:
                    _forward(eager, inputs)
                except Exception as error:
                    problem = problem or _summary(error)
                else:
                    return compare(name, config, inputs, eager)
    return Outcome(UNBUILT, problem or "no configuration or inputs were found")


@torch.no_grad()
def compare(name, config, inputs, eager=None):
    """A forward pass, and generation if the model can do it, first in fp32 and then in fp16."""
    ptxwheel.transformers.register()
    eager = eager or tiny_models.build(name, config, "eager")
    expected = {_forward: _forward(eager, inputs)}
    for run in (_generate, _forward_without_padding):
        with suppress(Exception):
            expected[run] = run(eager, inputs)
    halved = {key: value.half() if value.is_floating_point() else value for key, value in inputs.items()}
    allowed = {}
    for halve in (_halve_weights, torch.nn.Module.half):  # some models need their buffers halved too
        with suppress(Exception):
            halve(eager)
            for run, result in expected.items():
                allowed[run] = max(FP16_TOLERANCE, TIMES_EAGERS_ERROR * _error(run(eager, halved), result))
        if allowed:
            break

    try:
        ours = tiny_models.build(name, config, ptxwheel.transformers.NAME)
        for run, result in expected.items():
            if (error := _error(run(ours, inputs), result)) > FP32_TOLERANCE:
                return Outcome(DIFFERS, f"{run.__name__} in fp32: {error:.1e}")
        halve(ours)
        with mock.patch.object(
            FlashAttention, "__call__", autospec=True, side_effect=FlashAttention.__call__
        ) as calls:
            for run, most in allowed.items():
                if (error := _error(run(ours, halved), expected[run])) > most:
                    return Outcome(
                        DIFFERS, f"{run.__name__} in fp16: {error:.1e}, where {most:.1e} is allowed"
                    )
    except ptxwheel.UnsupportedError as error:
        return Outcome(REFUSED if "attn_implementation=" in str(error) else CRASHES, _summary(error))
    except Exception as error:
        return Outcome(CRASHES, _summary(error))
    verdict = ONLY_FP32 if not allowed else ON_KERNELS if calls.called else OWN_ATTENTION
    return Outcome(verdict, ", ".join([*inputs, *["generation"] * (_generate in expected)]))


def _halve_weights(model):
    """Buffers, such as rotary frequencies, stay as they are when a model is loaded in fp16."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.half()


def _forward(model, inputs):
    torch.manual_seed(0)  # some models mask at random
    output = model(**inputs)
    values = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    )
    present = inputs.get("attention_mask")
    results = [
        value[present.bool()] if present is not None and value.shape[:2] == present.shape else value
        for value in values
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()
    ]
    return _usable(torch.cat([each.flatten().float() for each in results]))


def _forward_without_padding(model, inputs):
    """A model then makes no mask of its own, and the layers' flags may count."""
    unmasked = dict(inputs)
    del unmasked["attention_mask"]
    return _forward(model, unmasked)


def _generate(model, inputs):
    """The logits of a few steps with a cache. The tokens are forced, so that rounding cannot change them."""
    output = model.generate(
        **guessed.padded_on_the_left(inputs),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        prefix_allowed_tokens_fn=lambda row, tokens: [30 + row],
        forced_eos_token_id=None,
        decoder_start_token_id=1,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return _usable(torch.stack(output.logits).flatten().float())


def _usable(result):
    """Some models mark impossible outputs with the lowest value of their type."""
    if result.isnan().any() or not result.any():
        raise ArithmeticError("the output is NaN or all zeros")
    return result.masked_fill(result.abs() > 6e4, 0)


def _error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
