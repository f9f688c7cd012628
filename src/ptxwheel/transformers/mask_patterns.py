"""Recognises the pattern of the mask that a model asks for, once per forward pass, and gives a lazy one."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ptxwheel.torch import modes, prepare_mask
from ptxwheel.torch.loaded_kernels import has_kernels
from ptxwheel.transformers.lazy_mask import Packing, Pattern, lazy_mask

_CAUSAL = masking_utils.causal_mask_function
_BIDIRECTIONAL = getattr(masking_utils, "bidirectional_mask_function", None)  # new in transformers 5


def make_mask(**arguments: Any) -> Any:
    """The function for `AttentionMaskInterface`. It returns what eager attention would get, or its equal.

    That is an additive mask, since a model that works on its mask takes any implementation but SDPA to be
    like eager. The arguments differ between releases of transformers.
    """
    dtype, tokens = arguments.get("dtype", torch.float32), arguments.get("attention_mask")
    pattern = None
    if dtype.is_floating_point and (tokens is None or tokens.dim() == 2):
        queries, end, device = _queries(arguments)
        pattern = _bidirectional(queries, end, arguments) or _causal(queries, end, device, arguments)
        if pattern is None and tokens is None:
            pattern = _packed(queries, end, arguments)
    if pattern is None:
        return masking_utils.eager_mask(**arguments)
    padding = pattern.padding
    if padding is not None and has_kernels(padding) and not modes.is_transformed([padding]):
        pattern = pattern._replace(prepared_padding=prepare_mask(padding))
    return lazy_mask(pattern, arguments["batch_size"], dtype, device)


def window_of(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    """fattn's window for one of transformers', whose size counts the query's own position."""
    return size if size is None or isinstance(size, tuple) else (size - 1, size - 1)


def _queries(arguments: dict[str, Any]) -> tuple[int, Any, Any]:
    """How many queries there are, the position after the last, and their device.

    The position is a tensor if only the device knows it, and None if the queries do not follow each other.
    """
    if "q_length" in arguments:
        queries = arguments["q_length"]
        return queries, arguments.get("q_offset", 0) + queries, arguments.get("device")
    positions = arguments["cache_position"]
    queries, device = positions.shape[0], positions.device
    if queries == 0:
        return queries, None, device
    if not may_read(positions):
        return queries, (positions[-1] + 1).int(), device
    listed = positions.tolist()
    if listed != list(range(listed[0], listed[0] + queries)):
        return queries, None, device
    return queries, listed[-1] + 1, device


def _bidirectional(queries: int, end: Any, arguments: dict[str, Any]) -> Pattern | None:
    """There is a mask even if it hides nothing: without one, some such layers would claim to be causal."""
    if not arguments.get("allow_is_bidirectional_skip"):
        return None
    keys, kv_offset, window = arguments["kv_length"], arguments.get("kv_offset", 0), None
    if arguments.get("mask_function") is not _BIDIRECTIONAL:
        reach = _plain_window(arguments)
        if reach is None or isinstance(end, Tensor) or end != kv_offset + keys:
            return None
        window = reach, reach
    padding = _key_padding(_extended(arguments.get("attention_mask"), kv_offset + keys), keys, kv_offset)
    return Pattern(queries, keys, False, window, None, padding, None)


def _causal(queries: int, end: Any, device: Any, arguments: dict[str, Any]) -> Pattern | None:
    if end is None:
        return None
    window = None
    if arguments.get("mask_function", _CAUSAL) is not _CAUSAL:
        window = window_of(_plain_window(arguments))
        if window is None or not arguments.get("allow_is_causal_skip", True):
            return None
    keys, kv_offset = arguments["kv_length"], arguments.get("kv_offset", 0)
    filled, lengths, tokens = end - kv_offset, None, arguments.get("attention_mask")
    is_static = isinstance(filled, Tensor)
    if not is_static and filled > keys:
        return None
    if is_static or filled < keys:
        lengths = torch.zeros(arguments["batch_size"], dtype=torch.int32, device=device) + filled
    # Keys from `end` on are not yet in the cache, so it is no reason for a mask that `tokens` stops there.
    padding = _key_padding(tokens if is_static else _extended(tokens, end), keys, kv_offset)
    return Pattern(queries, keys, True, window, lengths, padding, None)


def _packed(queries: int, end: Any, arguments: dict[str, Any]) -> Pattern | None:
    """Without a cache or a mask, position IDs that restart mark sequences. Training is usually like that."""
    if torch.compiler.is_compiling() or isinstance(end, Tensor) or arguments.get("kv_offset"):
        return None
    found = _packed_sequences(arguments.get("mask_function"))
    if found is None or not 0 < queries == end == arguments["kv_length"]:
        return None
    numbers, window = found
    if not may_read(numbers) or numbers.shape != (arguments["batch_size"], queries):
        return None
    return Pattern(queries, queries, True, window_of(window), None, None, None, _packing_of(numbers))


def _packed_sequences(function: Any) -> tuple[Tensor, int | None] | None:
    """For causal attention within packed sequences: each token's sequence, and any window's size.

    transformers describes that mask only by nesting functions. Any that is not exactly one of those below is
    left to transformers, which writes it out.
    """
    parts = _made_by(function, "and_masks").get("mask_functions", ())
    if len(parts) != 2:
        return None
    numbers = _made_by(parts[1], "packed_sequence_mask_function").get("packed_sequence_mask")
    # Within a sequence, position IDs count up as the indices do.
    within = _made_by(parts[0], "remap_positions_for_packed_sequence").get("mask_function", parts[0])
    window = None
    if len(parts := _made_by(within, "and_masks").get("mask_functions", ())) == 2:
        window = _made_by(parts[0], "sliding_window_overlay").get("sliding_window")
        within = parts[1] if type(window) is int and window > 0 else None
    return (numbers, window) if numbers is not None and within is masking_utils.causal_mask_function else None


def _packing_of(numbers: Tensor) -> Packing | None:
    """None if each row is one sequence. This waits for the device."""
    is_first = numbers.diff(prepend=numbers[:, :1] - 1) != 0
    starts = torch.nn.functional.pad(is_first.flatten(), (0, 1), value=True).nonzero().flatten().int()
    if starts.shape[0] == numbers.shape[0] + 1:
        return None
    return Packing(numbers, starts, int(starts.diff().max()))


def _made_by(function: Any, maker: str) -> dict[str, Any]:
    """The arguments from which transformers' function `maker` made this one. Empty if it did not."""
    constants = getattr(getattr(getattr(masking_utils, maker, None), "__code__", None), "co_consts", ())
    if not inspect.isfunction(function) or function.__code__ not in constants:
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _plain_window(arguments: dict[str, Any]) -> int | None:
    """The size of the mask's sliding window, if it is the model's ordinary one.

    The caller must also check that the mask may be skipped. A model forbids that when it adds a pattern.
    """
    size: int | None = arguments.get("local_size")
    config = arguments.get("config")
    is_chunked = getattr(config, "attention_chunk_size", None) == size
    return size if getattr(config, "sliding_window", None) == size and not is_chunked else None


def _extended(tokens: Tensor | None, length: int) -> Tensor | None:
    """A 2-D mask of at least this length, in which the added positions are padding."""
    if tokens is None or tokens.shape[1] >= length:
        return tokens
    return torch.nn.functional.pad(tokens, (0, length - tokens.shape[1]))


def _key_padding(tokens: Tensor | None, keys: int, kv_offset: int) -> Tensor | None:
    if tokens is None or (may_read(tokens) and tokens.all()):
        return None
    extended: Tensor = _extended(tokens, kv_offset + keys)
    return extended[:, None, None, kv_offset : kv_offset + keys].bool()


def may_read(tensor: Tensor) -> bool:
    """Whether the tensor's values may steer Python code: not while a graph is traced or captured."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or modes.is_transformed([tensor]):
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return type(tensor) is Tensor and not tensor.is_meta and not is_captured
