"""The first tests on a GPU. Each family runs in a process of its own, so one's fault hides nothing."""

import json

import pytest

from ptxwheel import driver
from ptxwheel.selftest import families_for
from ptxwheel.selftest.supervisor import check_family
from ptxwheel.targets import Target

pytestmark = [pytest.mark.gpu, pytest.mark.smoke]


@pytest.mark.parametrize("family", families_for(Target(9, 0)))
def test_a_family_agrees_with_float64(family):
    report = check_family(family, 0, str(driver.device(0).arch), quick=True, seconds=45)
    if report["outcome"] == "skipped":
        pytest.skip(report["checks"][0]["message"])
    assert report["outcome"] == "passed", f"{json.dumps(report['checks'], indent=1)}\n{report['log']}"
