"""Reads the scales that a checkpoint has for an fp8 KV cache. transformers drops most of them on loading."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file


def checkpoint_scales(config: Any, name: str, layers: set[int]) -> dict[int, Tensor]:
    """The `k_scale` or `v_scale` of each of these layers, or nothing if the checkpoint has no such set.

    llm-compressor writes `layers.0.self_attn.k_scale`, ModelOpt `layers.0.self_attn.k_proj.k_scale`, and
    older checkpoints for vLLM have one `layers.0.self_attn.kv_scale` for both.
    """
    stacks: dict[tuple[str, ...], dict[int, Tensor]] = defaultdict(dict)
    for path in _weight_files(config):
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118, as it is no mapping
                *modules, last = key.split(".")
                places = [i for i, each in enumerate(modules) if each.isdecimal()]
                if last in (name, "kv_scale") and places:
                    stack, layer = tuple(modules[: places[-1]]), int(modules[places[-1]])
                    stacks[stack][layer] = file.get_tensor(key).float().flatten()
    # A vision tower has numbered layers too.
    matching = [scales for scales in stacks.values() if layers <= scales.keys()]
    exact = [scales for scales in matching if len(scales) == len(layers)] or matching
    if len(exact) != 1:
        return {}
    # A layer that calibration never reached has 0 or -1.
    return {layer: scale for layer, scale in exact[0].items() if (scale.isfinite() & (scale > 0)).all()}


def _weight_files(config: Any) -> list[Path]:
    """Those that the model was loaded from. Nothing is downloaded."""
    for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME) if config.name_or_path else ():
        try:
            revision = getattr(config, "_commit_hash", None)
            found = cached_file(config.name_or_path, name, revision=revision, local_files_only=True)
        except (OSError, ValueError):  # the second is for a folder that has gone
            continue
        if found is None:
            continue
        path = Path(found)
        if name == SAFE_WEIGHTS_NAME:
            return [path]
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
        return [each for shard in sorted(shards) if (each := path.with_name(shard)).exists()]
    return []
