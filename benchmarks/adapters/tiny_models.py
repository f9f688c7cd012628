"""Builds a tiny model with random weights for a family of transformers, from its default configuration."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, WINDOW = 128, 4
MOST_PARAMETERS = 30_000_000

# A family's model is the first of these that it has.
_HEADS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "MODEL_FOR_MASKED_LM", "MODEL_FOR_CAUSAL_LM", "MODEL",
)  # fmt: skip

# New values for the integer settings whose names match. The first match counts.
_FEWER = {
    r"(\w+_)?(num_hidden_layers|num_layers|n_layers?)|(num_)?(en|de)coder_layers|depth|num_blocks": 2,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|n_inner|d_inner|mlp_dim": 32,
    # With every expert chosen, rounding cannot change the routing.
    r"(\w+_)?(num|n)_(local_|routed_)?experts(_per_tok(en)?)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_group|topk_group": 1,
    r"max_source_positions": 32,
    r"mm_tokens_per_image|num_query_tokens": 4,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": WINDOW,
    r"num_kv_shared_layers|first_k_dense_replace|num_nextn_predict_layers": 0,
}
_NARROWER = {
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim)|d_model|n_embd|dim|emb_dim|embedding_size|projection_dim": 64,
    r"(\w+_)?(num|n)_(global_)?(key_value|kv)_heads": 2,
    r"(\w+_)?attention_heads|(num|n)_heads?": 4,
    r"mamba_(n|num)_heads": 4,
    r"mamba_d_head|mamba_head_dim": 32,
    r"mamba_d_ssm": 128,
    r"(mamba_)?n_groups": 1,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|mamba_d_state|ssm_state_size|state_size": 16,
    r"(mamba_)?(chunk_size)": 16,
}
_SMALL_HEADS = {
    r"(global_|v_|qk_nope_|qk_rope_|attention_)?head_dim|d_kv|d_head|kv_channels": 16,
    r"rotary_dim": 8,
}
_ALL_KV_HEADS = {r"(\w+_)?(num|n)_(global_)?(key_value|kv)_heads": 4}
_FILL_IN = {"": 0}  # matches no name, and asks for the values in _MISSING
# Rotary settings are often written for heads of 128.
_ONE_WIDE_HEAD = {pattern: {64: 128, 4: 1, 2: 1}.get(value, value) for pattern, value in _NARROWER.items()}
# Settings depend on each other in ways that only the model knows, so several sets are tried in turn.
_RECIPES = (
    _FEWER | _NARROWER | _SMALL_HEADS,
    _FEWER | _NARROWER | _SMALL_HEADS | _ALL_KV_HEADS,
    _FEWER | _NARROWER | _SMALL_HEADS | _ALL_KV_HEADS | _FILL_IN,
    _NARROWER | _SMALL_HEADS | _ALL_KV_HEADS | dict(list(_FEWER.items())[1:]),  # with all of its layers
    _FEWER | _ONE_WIDE_HEAD,
    _FEWER | _NARROWER,
    _FEWER | _NARROWER | _ALL_KV_HEADS,
    _FEWER,
    {},
)
# For settings whose default is None, although the model needs a value.
_MISSING = {
    "head_dim": 16, "vocab_size": VOCABULARY, "prediction_length": 4, "moe_intermediate_size": 32,
    "num_experts": 2, "n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 2,
    "top_k_experts": 2, "vocabulary_map": {"<image>": 110}, "pad_token_id": 0,
}  # fmt: skip
_DERIVED = ("model_type", "transformers_version", "architectures", "qk_head_dim", "per_layer_config")


def model_classes():
    """The name of a model class for each family."""
    found = {}
    for head in reversed(_HEADS):
        for family, name in getattr(modeling_auto, f"{head}_MAPPING_NAMES").items():
            found[family] = name if isinstance(name, str) else name[0]
    # These only wrap other libraries' models, or download one.
    return {family: found[family] for family in sorted(found) if not family.startswith("timm")}


def small_configs(family, **settings):
    """Each configuration that a recipe gives. Not all of them make a model that runs."""
    kind = transformers.CONFIG_MAPPING[family]
    default = kind(**settings)
    for recipe in _RECIPES:
        try:
            yield kind(**{**_shrunk(default, recipe), **settings})
        except Exception:
            continue


def build(name, config, implementation):
    """The same weights for any implementation. They are large enough that attention shows in the output."""
    kind = getattr(transformers, name)
    if implementation == "eager":
        with torch.device("meta"):
            sized = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
        if (count := sum(each.numel() for each in sized.parameters())) > MOST_PARAMETERS:
            raise MemoryError(f"{count:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation).float().eval()
    torch.manual_seed(0)
    for key, weight in model.named_parameters():
        if weight.is_floating_point() and weight.numel():
            if weight.dim() >= 2:
                weight.data.normal_(0, (weight.numel() / weight.shape[0]) ** -0.5)
            elif not weight.isfinite().all() or (weight.abs().max() < 0.1 and not key.endswith("bias")):
                weight.data.uniform_(0.3, 0.6)  # sinks, and gates that start closed
            weight.data = weight.data.half().float()
    return model


def _shrunk(config, recipe):
    given = {key: value for key, value in vars(config).items() if key[0] != "_" and key not in _DERIVED}
    layers = getattr(config, "num_hidden_layers", None)
    settings = {}
    for key, value in given.items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[key] = {**_shrunk(value, recipe), "model_type": value.model_type}
        elif recipe and (new := _new_value(key, value, given, recipe, layers)) is not value:
            settings[key] = new
        elif value is not None and not isinstance(value, torch.dtype):
            settings[key] = copy.deepcopy(value)
    return settings


def _new_value(key, value, given, recipe, layers):
    if value is None and _FILL_IN.keys() <= recipe.keys():
        return _MISSING.get(key)
    if type(value) is int:
        if re.search(r"_token_(id|index)$|^pad_index$", key) and value >= VOCABULARY:
            return (
                VOCABULARY - 1 - sorted({v for v in given.values() if type(v) is int})[::-1].index(value) % 24
            )
        if key == "num_key_value_heads" and value == given.get("num_attention_heads"):
            key = "num_attention_heads"  # some families have no grouped heads
        if key == "image_size" and type(given.get("patch_size")) is int and "window_size" not in given:
            return min(value, 4 * given["patch_size"])
        new = next((new for pattern, new in recipe.items() if re.fullmatch(pattern, key)), value)
        return new if 0 <= new < value else value
    if key == "eos_token_id" and isinstance(value, list):
        return 2
    if (
        isinstance(value, list | tuple)
        and type(layers) is int
        and len(value) == layers > 2
        and not re.search("conv|sizes|depths|channels", key)
    ):
        other = next((each for each in value if each != value[-1]), value[-1])  # one layer of two kinds
        return [other, value[-1]]
    if key == "depths" and isinstance(value, list | tuple):
        return [min(depth, 2) for depth in value]
    if key in ("rope_parameters", "rope_scaling") and isinstance(value, dict) and "rope_theta" in value:
        has_sections = "mrope_section" in value or _FILL_IN.keys() <= recipe.keys()
        if has_sections and _SMALL_HEADS.keys() <= recipe.keys():
            return {**value, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    return value
