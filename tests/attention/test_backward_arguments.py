"""What the backward pass refuses, and what it remembers."""

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from tests.support.attention_inputs import ints, normal, qkv
from tests.support.gradient_reference import check_backward

Q, K, V = qkv(2, 5, 9)
LSE = np.zeros((2, 2, 5), np.float32)
VALID = {"d_out": Q, "q": Q, "k": K, "v": V, "out": Q, "lse": LSE}
WIDE = dict(zip("qkv", qkv(2, 5, 9, size=520, v_size=64), strict=True))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"casual": True}, ArgumentError, "no option 'casual'. Did you mean causal"),
        ({"lse": None}, ArgumentTypeError, "lse must be a GPU array.*return_lse=True"),
        ({"lse": LSE.astype(np.float16)}, ArgumentTypeError, "lse is float16 and must be float32: cast it"),
        ({"lse": LSE[:, :, :4]}, ArgumentError, r"lse has shape \[2, 2, 4\] and must be \[2, 2, 5\]"),
        ({"d_lse": LSE[0]}, ArgumentError, "d_lse has shape .* like the forward call's log-sum-exp"),
        ({"d_out": Q.astype(np.float32)}, ArgumentTypeError, "d_out is float32 and must be float16, like q"),
        ({"out": K}, ArgumentError, "out has shape .* give both calls the same"),
        ({"out_layout": "bhsd"}, ArgumentError, r"out has shape .* must be \[2, 2, 5, 64\]"),
        ({"k": K[:1], "v": V[:1]}, ArgumentError, "k has shape .*batch = 2"),
        ({"mask": np.ones((5, 8), bool)}, ArgumentError, "mask has shape .* does not broadcast"),
        ({"window": [[1], 2]}, ArgumentTypeError, "each side of window must be a Python int"),
        ({"max_seqlen_k": -1}, ArgumentError, "max_seqlen_k must be 0 or more"),
        ({"deterministic": "yes"}, ArgumentTypeError, "deterministic must be True or False"),
        ({"return_d_sinks": True}, ArgumentError, "return_d_sinks .* pass sinks="),
        ({"dropout": 0.1}, ArgumentError, "dropout needs a seed"),
        ({"kv_format": "q8_0"}, UnsupportedError, "does not take kv_format: train with"),
        ({"k_scale": np.float32([1])}, UnsupportedError, "does not take k_scale: train with"),
        ({"v_scale": np.float32([1])}, UnsupportedError, "does not take v_scale: train with"),
        ({"v": V.astype(ml_dtypes.float8_e4m3fn)}, UnsupportedError, "v is float8_e4m3fn.*train with"),
        ({"block_table": ints(0, 1)[:, None]}, UnsupportedError, "does not take block_table: gather"),
        ({"kv_batch_index": ints(1, 0)}, UnsupportedError, r"kv_batch_index: pass k\[kv_batch_index\]"),
        (WIDE, UnsupportedError, "q's head size is 520, and the backward pass takes up to 512: train"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_input_raises_before_any_launch(host, counts, changes, error, message):
    with pytest.raises(error, match=message):
        host.backward(**VALID | changes)
    assert counts.launches == 0


def test_options_that_change_no_gradient_are_accepted(host):
    options = {"return_lse": True, "num_splits": 3, "block_table": None, "kv_format": None, "seed": 1}
    out, lse = host(VALID["q"], VALID["k"], VALID["v"], return_lse=True)
    given = VALID | {"out": out, "lse": lse}
    assert all(map(np.array_equal, host.backward(**given, **options), host.backward(**given)))


def test_a_call_is_checked_once_and_new_shapes_are_noticed(host):
    for keys, mask_rows, window in [(9, 1, [3, 0]), (9, 1, (3, 0)), (9, 5, (3, 0)), (11, 5, (3, 0))]:
        check_backward(host, *qkv(2, 5, keys), mask=normal(mask_rows, keys), window=window)
    assert len(host.backward_plans) == 3
