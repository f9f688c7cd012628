"""A wrong argument is refused by name, before any launch."""

from decimal import Decimal
from functools import partial
from pathlib import PurePath

import numpy as np
import pytest

import ptxwheel
from tests.support.attention_inputs import ints, normal, qkv
from tests.support.reference import BFLOAT16, check

Q, K, V = qkv(2, 3, 5, 4, 2)
PACKED = {"q": Q[0], "k": K[0], "v": V[0], "cu_seqlens_q": ints(0, 1, 3), "cu_seqlens_k": ints(0, 2, 5)}
EXPANDED = np.lib.stride_tricks.as_strided(np.zeros_like(Q), strides=(0, *Q.strides[1:]))

WRONG_VALUES = [
    ({"q": normal(2, 3, 7, 64)}, "q has 7 heads and k has 2"),
    ({"q": Q[0]}, r"q has shape \[3, 4, 64\] and must be \[batch, length, heads, head size\]"),
    ({"k": K[:1], "v": V[:1]}, "k has shape .*batch = 2"),
    ({"k": K[..., :32]}, "k has shape .* head size = 64"),
    ({"v": V[:, :4]}, "v has shape .* length = 5"),
    ({"q": Q[..., :20], "k": K[..., :20]}, "q's head size is 20 and must be a multiple of 8.*pad it"),
    ({"v": normal(2, 5, 2, 520)}, "v's head size is 520 .* up to 512"),
    ({"out": np.zeros_like(Q)[:, :2]}, "out has shape .* length = 3"),
    ({"out": EXPANDED}, "out is written in place, but is an expanded view"),
    ({"out": Q}, "out is the same memory as q"),
    ({"mask": np.ones((3, 4), bool)}, r"mask has shape \[1, 1, 3, 4\].* = \[2, 4, 3, 5\]"),
    ({"mask": np.ones((2, 3, 5), bool)}, "mask has shape .* does not broadcast"),
    ({"mask": np.ones((1, 1, 1, 3, 5), bool)}, "mask has shape"),
    ({**PACKED, "mask": np.ones((2, 2), bool), "max_seqlen_k": 3}, "mask has shape .* does not broadcast"),
    ({**PACKED, "mask": np.ones((2, 5), bool)}, "pass that length as max_seqlen_q"),
    (
        {"block_table": ints([0, 1], [1, 0]), "mask": np.ones(9, bool), "max_seqlen_k": 9},
        r"= \[2, 4, 3, 10\]",
    ),
    ({"kv_lengths": ints(4, 4), "mask": np.ones(4, bool)}, "pass that length as max_seqlen_k"),
    ({"sinks": normal(2)}, "sinks has shape .*heads = 4"),
    ({"alibi_slopes": normal(3, 4, dtype=np.float32)}, "alibi_slopes has shape .*batch = 2"),
    ({"kv_lengths": ints(5)}, "kv_lengths has shape .*batch = 2"),
    ({"kv_starts": ints(0, 0, 0)}, "kv_starts has shape"),
    ({"block_table": ints(0, 1)}, "block_table has shape"),
    ({"cu_seqlens_q": ints(0, 1, 3)}, r"q has shape .* must be \[total, heads, head size\]"),
    ({**PACKED, "cu_seqlens_k": ints(0, 5)}, r"cu_seqlens_k has shape .*batch \+ 1 = 3"),
    ({**PACKED, "cu_seqlens_q": ints()}, "cu_seqlens_q is empty"),
    ({**PACKED, "kv_batch_index": ints(0, 1)}, "kv_batch_index and cu_seqlens_k"),
    ({"layout": "hbsd"}, 'layout must be "bshd" for'),
    ({"out_layout": ["bhsd"]}, 'out_layout must be "bshd" for'),
    ({"layout": "bhsd"}, r"q has 3 heads and k has 5.* \[batch, heads, length, head size\]"),
    ({**PACKED, "layout": "bhsd"}, "is not for packed or paged tensors"),
    ({**PACKED, "out_layout": "bhsd"}, "is not for a packed q"),
    ({"scale": 10**400}, "scale must be finite"),
    ({"window": (-2, 0)}, "each side of window must be -1 or more"),
    ({"scale": float("nan")}, "scale must be finite"),
    ({"softcap": -1.0}, "softcap must be from"),
    ({"num_splits": -1}, "num_splits must be 0 or more"),
    ({name: np.broadcast_to(K[:, :1], (2, 2**30, 2, 64)) for name in "kv"}, "k's length .* the limit is"),
]
WRONG_TYPES = [
    ({"q": Q.astype(np.float32)}, "q is float32 and must be float16 or bfloat16"),
    ({"k": K.astype(BFLOAT16)}, "k is bfloat16 and must be float16, like q"),
    ({"v": None}, "v is of type NoneType"),
    ({"out": np.zeros(Q.shape, np.float32)}, "out is float32"),
    ({"mask": np.ones((3, 5), np.int64)}, "mask is int64 and must be bool or"),
    ({"kv_lengths": np.array([5, 5])}, "kv_lengths is int64 and must be int32"),
    ({"kv_lengths": [5, 5]}, "kv_lengths is of type list"),
    ({"alibi_slopes": normal(4)}, "alibi_slopes is float16 and must be float32"),
    ({"window": 128}, r"window must be a pair \(left, right\)"),
    ({"window": (1.5, 0)}, "each side of window must be a Python int"),
    ({"scale": np.ones(1)}, "scale must be a Python number"),
    ({"causal": "no"}, "causal must be True or False"),
    ({"max_seqlen_k": ints(5)}, "max_seqlen_k must be a Python int"),
]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [(ValueError, *case) for case in WRONG_VALUES] + [(TypeError, *case) for case in WRONG_TYPES],
)
def test_refused(host, counts, kind, change, message):
    with pytest.raises(kind, match=message) as caught:
        host(**{"q": Q, "k": K, "v": V, **change})
    assert isinstance(caught.value, ptxwheel.Error)
    assert not counts.launches


def test_numpy_scalars_serve_as_options(host):
    window = np.int64(2), np.int32(-1)
    check(host, Q, K, V, scale=np.float32(0.5), causal=np.True_, window=window, num_splits=np.int64(1))


def test_a_repeated_call_is_checked_again_if_anything_but_an_address_differs(host):
    host(Q, K, V, kv_lengths=ints(5, 5))
    with pytest.raises(TypeError, match="kv_lengths is float32"):
        host(Q, K, V, kv_lengths=np.ones(2, np.float32))
    check(host, Q, K, V, kv_starts=ints(1, 2))
    check(host, Q.copy(), K.copy(), V.copy(), kv_lengths=ints(2, 3))


def assert_refused_after_its_equal(call, name, right, wrong):
    call(**{name: right})
    with pytest.raises(ptxwheel.Error, match=name):
        call(**{name: wrong})


EQUALS = [
    ("causal", True, 1.0),
    ("window", (2, 0), (2.0, 0)),
    ("window", [2, 0], [2, np.False_]),
    ("max_seqlen_q", 3, 3.0),
    ("max_seqlen_k", 5, 5.0),
    ("scale", 0.5, Decimal("0.5")),
    ("softcap", 2, 2 + 0j),
    ("dropout", 0, Decimal(0)),
]


@pytest.mark.parametrize("case", [*EQUALS, ("num_splits", 2, 2.0), ("return_lse", False, 0.0)], ids=str)
def test_an_option_of_the_wrong_type_is_refused_whatever_was_called_before(host, case):
    assert_refused_after_its_equal(partial(host, Q, K, V), *case)


@pytest.mark.parametrize("case", [*EQUALS, ("deterministic", True, 1.0), ("return_d_sinks", 0, 0.0)], ids=str)
def test_the_backward_pass_refuses_a_wrong_type_whatever_was_called_before(host, case):
    assert_refused_after_its_equal(partial(host.backward, Q, Q, K, V, *host(Q, K, V, return_lse=True)), *case)


def test_append_and_merge_refuse_a_wrong_type_whatever_was_called_before(host):
    append = partial(host.append, K.copy(), V.copy(), K, V, ints(0, 0))
    for name in ("rotary_interleaved", "rotate_q_in_sequence"):
        assert_refused_after_its_equal(append, name, True, 1.0)
    out, lse = host(Q, K, V, return_lse=True)
    assert_refused_after_its_equal(partial(host.merge, [out], [lse]), "layout", "bshd", PurePath("bshd"))
