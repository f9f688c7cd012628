"""`QuantisedCache`, which a model takes as `past_key_values`."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.fattn.check.formats import SCALE_NAMES, Format, check_kv_format
from ptxwheel.fattn.check.values import check_integer
from ptxwheel.transformers.attention import of_one_type
from ptxwheel.transformers.cache_codec import Codec
from ptxwheel.transformers.cache_layers import FixedLayer, GrowingLayer, QuantisedLayer
from ptxwheel.transformers.cache_states import USE_PLAIN_CACHE, require_kernels_for_cache
from ptxwheel.transformers.checkpoint_scales import checkpoint_scales

_ATTENTION_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
# These hold no keys, and stay as they are. transformers 4 has neither.
_OTHER_LAYERS = [
    getattr(cache_utils, name)
    for name in ("LinearAttentionLayer", "DummyLayer")
    if hasattr(cache_utils, name)
]


class QuantisedCache(cache_utils.Cache):  # type: ignore[misc]
    """A cache that quantises keys and values as they arrive. The kernels read it as it is stored.

    config: the model's configuration.
    kv_format: "q8_0", "q4_0" or "fp8", or a pair for K and V, in which None keeps the model's type.
    max_cache_len: fixes the length ahead, which lets generation be compiled. Otherwise the cache grows.
    k_scale, v_scale: for fp8. A number, a tensor of [kv heads], or a list of those with one for each layer.
        By default they are the checkpoint's, or else chosen from the first tokens. They grow where needed.
    """

    def __init__(
        self,
        config: Any,
        kv_format: Any = "q8_0",
        *,
        max_cache_len: int | None = None,
        k_scale: Any = None,
        v_scale: Any = None,
    ) -> None:
        formats = check_kv_format(kv_format)
        if not any(formats):
            raise ArgumentError(f"kv_format is {kv_format!r}, which quantises nothing. {USE_PLAIN_CACHE}")
        if max_cache_len is not None:
            max_cache_len = check_integer(max_cache_len, "max_cache_len", 1)
        self.kv_format = tuple(kv_format) if isinstance(kv_format, list) else kv_format
        layers = _plain_layers(config)
        k_scales, v_scales = [
            _scales_by_layer(given, name, kind, len(layers))
            for given, name, kind in zip((k_scale, v_scale), SCALE_NAMES, formats, strict=True)
        ]
        has_softcap = bool(getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None))
        attending = {i for i, layer in enumerate(layers) if type(layer) in _ATTENTION_LAYERS}
        k_stored, v_stored = [
            checkpoint_scales(config, name, attending) if kind is Format.fp8 and given is None else {}
            for given, name, kind in zip((k_scale, v_scale), SCALE_NAMES, formats, strict=True)
        ]
        for i in attending:
            given, stored = (k_scales[i], v_scales[i]), (k_stored.get(i), v_stored.get(i))
            codec = Codec(self.kv_format, given, stored, has_softcap=has_softcap)
            window = getattr(layers[i], "sliding_window", None)
            layers[i] = (
                GrowingLayer(codec, window)
                if max_cache_len is None
                else FixedLayer(codec, window, max_cache_len)
            )
        super().__init__(layers=layers)
        self._first_index = layers.index(self._quantised_layers()[0])
        self._is_fixed, self._pass_start = max_cache_len is not None, 0

    @property
    def nbytes(self) -> int:
        """The memory that is allocated for keys and values."""
        return sum(each.nbytes for layer in self._quantised_layers() for each in layer.buffers or ())

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """Store a layer's new tokens. What it returns can only be passed to ptxwheel's attention."""
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if not isinstance(layer, QuantisedLayer):
            if layer is not None and key_states is None:  # a layer that shares another's keys
                return None, None
            raise ArgumentError(
                f"this QuantisedCache has no attention layer {layer_idx}: make it from this model's config"
            )
        if key_states.dim() != 4 or key_states.shape[:3] != value_states.shape[:3]:
            raise UnsupportedError(
                f"the model caches tensors of {list(key_states.shape)} and {list(value_states.shape)}, and "
                f"a QuantisedCache holds [batch, heads, length, head size]. {USE_PLAIN_CACHE}"
            )
        k, v = of_one_type(key_states, key_states, value_states)[1:]
        require_kernels_for_cache([k, k, v])
        if not self._is_fixed:
            self._require_in_step(layer_idx)
        elif layer_idx == self._first_index:
            layer.require_room(k.shape[2])
        return layer.update(k, v)

    def crop(self, count: int) -> None:
        """Remove the last `-count` tokens. As in transformers 4, a positive count is the number to keep."""
        count = int(count)
        if count:
            for layer in self._quantised_layers():  # a refusal must come before any layer has changed
                layer.length_after_crop(count)
        for layer in self.layers:
            if count or not isinstance(layer, QuantisedLayer):
                layer.crop(count)

    def _quantised_layers(self) -> list[QuantisedLayer]:
        return [layer for layer in self.layers if isinstance(layer, QuantisedLayer)]

    def _require_in_step(self, index: int) -> None:
        length = self.layers[index].get_seq_length()
        if index == self._first_index:
            self._pass_start = length
        elif length != self._pass_start:
            raise UnsupportedError(
                f"layer {index} of this QuantisedCache holds {length} tokens and its first layer held "
                f"{self._pass_start}. If an earlier call failed halfway, call reset(). Otherwise this "
                f"model's layers do not all cache the same tokens. {USE_PLAIN_CACHE}"
            )


def _plain_layers(config: Any) -> list[Any]:
    """The layers that transformers would give this model, if a quantised cache can stand in for them."""
    if not hasattr(config, "get_text_config"):
        raise ArgumentTypeError(f"config must be the model's config, not {type(config).__name__}")
    text = config.get_text_config(decoder=True)
    layers: list[Any] = cache_utils.DynamicCache(config=config).layers
    layers = layers or [cache_utils.DynamicLayer() for _ in range(text.num_hidden_layers)]
    if _OTHER_LAYERS:
        known = (*_ATTENTION_LAYERS, *_OTHER_LAYERS)
        unknown = {type(layer).__name__ for layer in layers if type(layer) not in known}
    else:
        unknown = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_TYPES
    if config.is_encoder_decoder:
        problem = "have an encoder and a decoder"
    elif unknown:
        problem = f"cache more than keys and values ({', '.join(sorted(unknown))})"
    elif not any(type(layer) in _ATTENTION_LAYERS for layer in layers):
        problem = "cache no keys"
    else:
        return layers
    raise UnsupportedError(
        f"a QuantisedCache cannot serve the {config.model_type} models, which {problem}. {USE_PLAIN_CACHE}"
    )


def _scales_by_layer(given: Any, name: str, kind: Format, layers: int) -> list[Tensor | None]:
    if given is not None and kind is not Format.fp8:
        raise ArgumentError(f"{name} is for fp8, and {name[0].upper()} has another format: leave it out")
    listed = given if isinstance(given, list | tuple) else [given] * layers
    if len(listed) != layers:
        raise ArgumentError(
            f"{name} lists {len(listed)} scales, and the model has {layers} layers: give one for each layer. "
            "Scales that differ by head go in a tensor"
        )
    return [None if each is None else _checked_scale(each, name) for each in listed]


def _checked_scale(given: Any, name: str) -> Tensor:
    try:
        scale = torch.as_tensor(given, dtype=torch.float32).detach().flatten()
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentTypeError(f"{name} must hold numbers or tensors, not {given!r}") from None
    if not (scale.isfinite() & (scale > 0)).all():
        raise ArgumentError(f"{name} must be positive and finite, not {given}")
    return scale
