"""Targets and devices behave like frozen dataclasses, and pickles of those still open."""

import copy
import pickle

import pytest

from ptxwheel.hardware import nominal_device
from ptxwheel.targets import Target

# Target(9, 0, "a"), as ptxwheel 0.1.0 pickled it.
RELEASED = (
    b"ccopy_reg\n_reconstructor\np0\n(cptxwheel.targets\nTarget\np1\n"
    b"c__builtin__\nobject\np2\nNtp3\nRp4\n(lp5\nI9\naI0\naVa\np6\nab."
)


def test_a_released_pickle_opens():
    assert pickle.loads(RELEASED) == Target(9, 0, "a")


def test_records_are_values():
    device = nominal_device(Target(9, 0))
    assert pickle.loads(pickle.dumps(device)) == copy.deepcopy(device) == device != device.replace(index=1)
    assert {Target(8, 0), Target(major=8, minor=0, suffix="")} == {Target(8, 0)}
    assert Target(8, 9) < Target(9, 0) <= Target(9, 0, "a") and Target(8, 0) != (8, 0, "", "ptx")
    assert repr(Target(8, 0)) == "Target(major=8, minor=0, suffix='', format='ptx')"
    with pytest.raises(AttributeError, match="cannot be changed"):
        device.index = 1


@pytest.mark.parametrize(
    ("values", "named"),
    [((8,), {}), ((8, 0), {"major": 9}), ((8, 0), {"sufix": ""}), ((8, 0, "", "", 1), {})],
)
def test_wrong_fields_are_refused(values, named):
    with pytest.raises(TypeError, match=r"Target (needs|takes)"):
        Target(*values, **named)
