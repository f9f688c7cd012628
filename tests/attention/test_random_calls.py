"""Random calls give right results in each family."""

import pytest

from tests.support.random_calls import random_call
from tests.support.reference import check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(40))
def test_random_call(family, seed):
    tensors, options = random_call(seed)
    check(family, *tensors, **options)
