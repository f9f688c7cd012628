"""Add-on modules use one family's instructions, and leave the other modules of those GPUs as they are."""

import pytest

from ptxwheel import ArgumentError, Kernel
from ptxwheel.targets import parse_target
from tests.support.projects import assert_mentions

FENCE = 'extern "C" __global__ void f() { asm volatile("tcgen05.fence::before_thread_sync;"); }'
TOML = '[[module]]\nname = "k"\n[[module]]\nname = "fence"\naddon-target = "10.0f"\n'


@pytest.fixture
def project(sample):
    return sample.kernel(toml=TOML).write({"kernels/k/fence.cu": FENCE})


@pytest.mark.parametrize("archs", ["8.0 10.0", "10.0a", "10.0f", "10.0f 10.0a"])
def test_it_is_offered_beside_the_target_that_a_gpu_chooses(project, archs):
    kernel = Kernel(project.bundle(archs=archs), parse_target("10.0"))
    assert kernel.target == archs.split()[-1]
    assert ".target sm_100f\n" in kernel.ptx("fence") and kernel.module("fence").origin == "jit"


def test_it_changes_nothing_else(project):
    bundle = project.bundle(archs="10.0")
    assert (bundle.targets, bundle.oldest_cuda("10.0")) == ((parse_target("10.0"),), (12, 8))
    assert Kernel(bundle, parse_target("10.3")).addons == {"fence": parse_target("10.0f")}
    later = Kernel(bundle, parse_target("12.0"))
    assert later.modules == ("k",) and not later.addons
    with pytest.raises(ArgumentError, match="no module 'fence'"):
        later.module("fence")


def test_it_is_not_built_for_a_matrix_without_its_family(project):
    assert project.bundle(archs="9.0 12.0").addon_targets == ()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"10.0f"', '"10.0"', ["addon-target", "with a suffix", "use `targets`"]),
        ('"10.0f"', '"B200"', ["addon-target", "is not a target"]),
        ('"10.0f"', '"10.0f"\ntargets = "10.0"', ["targets", "Remove one"]),
        ('name = "fence"', 'name = "k"', ["two modules are named 'k'"]),
    ],
)
def test_mistakes(project, old, new, words):
    assert_mentions(project.kernel(toml=TOML.replace(old, new)).error(archs="10.0"), *words)
