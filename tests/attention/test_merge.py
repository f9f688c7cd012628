"""`merge` joins results over disjoint keys."""

from itertools import pairwise

import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError
from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.reference import BFLOAT16, FLOAT16, assert_right


def parts(attention, q, k, v, cuts, **options):
    results = [attention(q, k[:, a:b], v[:, a:b], return_lse=True, **options) for a, b in pairwise(cuts)]
    return map(list, zip(*results, strict=True))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("cuts", [(0, 70), (0, 30, 70), (0, 0, 1, 69, 70, 70), range(0, 71, 2)], ids=len)
def test_the_parts_give_the_whole(sampled, cuts, dtype):
    tensors = qkv(1, 3, 70, 3, 1, 64, 136, dtype)
    assert_right(*sampled.merge(*parts(sampled, *tensors, cuts)), *tensors)


def test_sinks_given_to_one_part(attention):
    q, k, v = qkv(2, 3, 40)
    sinks = normal(2)
    first = attention(q, k[:, :9], v[:, :9], sinks=sinks, return_lse=True)
    second = attention(q, k[:, 9:], v[:, 9:], return_lse=True)
    assert_right(*attention.merge([first[0], second[0]], [first[1], second[1]]), q, k, v, sinks=sinks)


@pytest.mark.parametrize("mark", [-np.inf, np.inf])
def test_an_empty_part_may_hold_anything(attention, mark):
    out, lse = normal(1, 2, 2, 8), normal(1, 2, 2, dtype=np.float32)
    empty, nothing = np.full_like(out, np.nan), np.full_like(lse, mark)
    assert all(map(same_bits, attention.merge([empty, out], [nothing, lse]), (out, lse)))
    out, lse = attention.merge([empty, empty], [nothing, nothing])
    assert not out.any() and np.isneginf(lse).all()


def test_large_log_sum_exps_and_nan(attention):
    outs = [np.full((1, 1, 3, 8), value, np.float32) for value in (1, 3)]
    lses = [np.float32([[[3e38], [-1e30], [np.nan]]]), np.float32([[[3e38], [1e30], [0]]])]
    out, lse = attention.merge(outs, lses)
    np.testing.assert_array_equal(out[0, 0, :, 0], [2, 3, np.nan])
    np.testing.assert_array_equal(lse.ravel(), np.float32([3e38, 1e30, np.nan]))


def test_layouts_and_strides(attention):
    outs, lses = parts(attention, *qkv(1, 5, 40, 3), (0, 11, 40))
    out, lse = attention.merge(outs, lses)
    swapped, _ = attention.merge([each.swapaxes(1, 2) for each in outs], lses, layout="bhsd")
    assert same_bits(swapped.swapaxes(1, 2), out)
    packed = attention.merge([each[0] for each in outs], [np.asfortranarray(each[0]) for each in lses])
    assert all(map(same_bits, packed, (out[0], lse[0])))
    assert same_bits(attention.merge([outs[0], np.asfortranarray(outs[1], np.float32)], lses)[0], out)
    assert attention.merge([each[:, :0] for each in outs], [each[..., :0] for each in lses])[0].shape == (
        1,
        0,
        3,
        64,
    )


OUT, LSE = normal(1, 2, 3, 8), normal(1, 3, 2, dtype=np.float32)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ArgumentError, "outs has 0 arrays"),
        ([OUT, OUT], [LSE], ArgumentError, "outs has 2 arrays and lses has 1"),
        (OUT, [LSE], ArgumentTypeError, r"outs must be a list .* pass list\(outs\)"),
        ([OUT, OUT[:, :1]], [LSE, LSE], ArgumentError, r"outs\[1\] has shape"),
        (
            [OUT, OUT],
            [LSE, LSE.swapaxes(1, 2)],
            ArgumentError,
            r"lses\[1\] has shape .* heads = 3, length = 2",
        ),
        ([OUT, OUT], [LSE.astype(FLOAT16), LSE], ArgumentTypeError, r"lses\[0\] is float16"),
        ([OUT, None], [LSE, LSE], ArgumentTypeError, r"outs\[1\] is of type NoneType"),
        ([ints(1), OUT], [LSE, LSE], ArgumentTypeError, r"outs\[0\] is int32"),
    ],
)
def test_refusals(host, counts, outs, lses, error, message):
    with pytest.raises(error, match=message):
        host.merge(outs, lses)
    assert counts.launches == 0
