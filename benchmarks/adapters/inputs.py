"""Guesses inputs for a model from its `forward` and its configuration: text, images, video or audio."""

import inspect
from contextlib import suppress

import torch

BATCH, LENGTH, PADDING = 2, 9, 3


def candidates(model):
    """Sets of inputs to try in turn, with the most kinds of media first."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    common = {}
    if "decoder_input_ids" in takes:
        common["decoder_input_ids"] = _tokens(5)
    if "bbox" in takes:
        common["bbox"] = torch.tensor([1, 2, 5, 9]).expand(BATCH, LENGTH, 4)
    text = _text(_tokens(LENGTH), takes) if "input_ids" in takes else None
    for media in _media(config, takes):
        if text is None:
            yield common | media
            continue
        with suppress(Exception):
            yield common | media | _text_with_placeholders(model, media, takes)
        yield common | media | text
        yield media | text
    if text is not None:
        yield common | text


def padded_on_the_left(inputs):
    """The same prompts, as `generate` needs them."""
    moved = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    for name in ("input_ids", "attention_mask", "mm_token_type_ids"):
        if name in moved:
            moved[name] = torch.stack([moved[name][0], moved[name][1].roll(PADDING)])
    return moved


def _tokens(length):
    return torch.randint(20, 100, (BATCH, length))


def _text(tokens, takes):
    present = torch.ones_like(tokens)
    present[1, -PADDING:] = 0
    return {"input_ids": tokens} | ({"attention_mask": present} if "attention_mask" in takes else {})


def _text_with_placeholders(model, media, takes):
    """A prompt with a token for each feature of its image."""
    token = model.config.image_token_id
    arguments = inspect.signature(model.get_image_features).parameters
    features = model.get_image_features(**{name: value for name, value in media.items() if name in arguments})
    features = getattr(features, "pooler_output", features)
    parts = features if isinstance(features, list | tuple) else [features]
    count = sum(each.numel() // each.shape[-1] for each in parts) // BATCH
    tokens = _tokens(LENGTH + count)
    tokens[tokens == token] += 1
    tokens[:, 2 : 2 + count] = token
    kinds = {"mm_token_type_ids": (tokens == token).long()} if "mm_token_type_ids" in takes else {}
    return _text(tokens, takes) | kinds


def _setting(config, names, default):
    parts = [getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder_config")]
    found = (getattr(each, name, None) for each in (*parts, config) for name in names.split())
    return next((value for value in found if value), default)


def _media(config, takes):
    size, channels = _setting(config, "image_size", 64), _setting(config, "num_channels in_channels", 3)
    height, width = size[-2:] if isinstance(size, list | tuple) else (size, size)
    patch, frames = _setting(config, "patch_size", 16), _setting(config, "num_frames", 2)
    if "image_grid_thw" in takes and isinstance(patch, int):
        values = channels * _setting(config, "temporal_patch_size", 1) * patch**2
        yield {
            "pixel_values": torch.randn(BATCH * 16, values),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * BATCH),
        }
    if "grid_thw" in takes and isinstance(patch, int):  # the vision tower of such a model
        values = channels * _setting(config, "temporal_patch_size", 1) * patch**2
        yield {next(iter(takes)): torch.randn(32, values), "grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    if "image_position_ids" in takes and isinstance(patch, int):
        side = torch.arange(_setting(config, "pooling_kernel_size", 1))
        positions = torch.cartesian_prod(side, side).expand(BATCH, -1, -1)
        yield {
            "pixel_values": torch.rand(*positions.shape[:2], 3 * patch**2),
            "image_position_ids": positions,
        }
    for name in ("pixel_values", "pixel_values_videos"):
        if name in takes and isinstance(height, int) and height * width <= 256**2:
            yield {name: torch.randn(BATCH, channels, height, width)}
            if "image_sizes" in takes:
                sizes = torch.tensor([[height, width]] * BATCH)
                yield {name: torch.randn(BATCH, channels, height, width), "image_sizes": sizes}
            yield {name: torch.randn(BATCH, frames, channels, height, width)}
        elif name in takes:
            yield {name: torch.randn(BATCH, channels, 64, 64)}
    bins = _setting(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel input_dim", 80)
    if "input_features" in takes:
        for shape in ((64, bins), (bins, 2 * _setting(config, "max_source_positions", 32))):
            features = {"input_features": torch.randn(BATCH, *shape)}
            yield features
            if "input_features_mask" in takes:
                yield features | {"input_features_mask": torch.ones(BATCH, 64, dtype=torch.long)}
    if "input_values" in takes:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 4000)}
        yield {"input_values": torch.randn(BATCH, _setting(config, "max_length", 64), bins)}
    if "past_values" in takes:
        steps = _setting(config, "context_length", 32)
        yield {"past_values": torch.randn(BATCH, steps, _setting(config, "num_input_channels", 1))}
