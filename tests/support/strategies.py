"""Seeded settings and strategies for property tests."""

from hypothesis import settings
from hypothesis import strategies as st

from ptxwheel.targets import Target

seeded = settings(derandomize=True, deadline=None, database=None)


@st.composite
def targets(draw):
    major = draw(st.integers(5, 19))
    suffixes = [""] + ["a"] * (major >= 9) + ["f"] * (major >= 10)
    return Target(major, draw(st.integers(0, 9)), draw(st.sampled_from(suffixes)))
