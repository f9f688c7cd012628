"""Which device is chosen, what is said when none will do, and what each is trusted with."""

import itertools
import sys

import pytest

import ptxwheel
from ptxwheel.fattn.vulkan.tiles import Matrices, matrices_of
from ptxwheel.vulkan import adapters, features
from ptxwheel.vulkan.quirks import Quirk, quirks_of
from tests.support.commands import attempt

FEATURES = frozenset(features.needed_for([9, 11, 64, 5345, 5346, 5347, 6022])) | set(features.ESSENTIAL)


def described(name="a GPU", kind="discrete", vendor="", version=(1, 3), features=FEATURES, **fields):
    return adapters.Adapter(0, 0, name, kind, vendor, version, features=features, **fields)


def numbered(devices):
    return [each._replace(index=index) for index, each in enumerate(devices)]


def test_a_card_wins_in_every_order():
    devices = [
        described("card"),
        described("the same card through Direct3D", driver="Dozen"),
        described("integrated", "integrated", largest_allocation=1 << 40),
        described("software", "software"),
        described("an old card", version=(1, 1)),
    ]
    for order in itertools.permutations(devices):
        assert adapters.choose(numbered(order), None).name == "card"


def test_software_is_used_only_when_it_is_named():
    devices = [described("llvmpipe", "software")]
    with pytest.raises(ptxwheel.NoDeviceError, match=r"no GPU.*vulkan:0 \(llvmpipe\).*only if it is named"):
        adapters.choose(devices, None)
    assert adapters.choose(devices, 0).name == "llvmpipe"
    with pytest.raises(ptxwheel.NoDeviceError, match=r"no vulkan:1. Vulkan's devices: vulkan:0 \(llvmpipe\)"):
        adapters.choose(devices, 1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"version": (1, 1)}, "it has Vulkan 1.1"),
        ({"features": frozenset()}, "bufferDeviceAddress"),
        ({"driver": "MoltenVK", "driver_version": 10211}, "MoltenVK before 1.3"),
    ],
)
def test_an_unfit_device_is_refused_with_the_cause(fields, cause):
    with pytest.raises(ptxwheel.NoDeviceError, match=f"{cause}.* Install "):
        adapters.choose([described(**fields)], None)


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("ptxwheel.vulkan.api._LOADERS[:] = ['libvulkan-absent.so']", "loader libvulkan-absent.so cannot be"),
        (
            "import os; os.environ['VK_ICD_FILENAMES'] = os.environ['VK_DRIVER_FILES'] = 'absent.json'",
            "Vulkan",
        ),
    ],
    ids=["no loader", "no driver"],
)
def test_with_no_vulkan_the_error_names_the_package(setup, cause):
    program = f"import ptxwheel.vulkan.api; {setup}; ptxwheel.load_kernel('fattn', device='vulkan')"
    error = attempt(sys.executable, "-c", program).stdout.splitlines()[-1]
    assert "NoDeviceError" in error and cause in error and "mesa-vulkan-drivers" in error


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device": "vulkan:first"}, '"vulkan:0"'),
        ({"device": "vulkan:-1"}, '"vulkan:0"'),
        ({"device": "vulkan", "arch": "8.0"}, "does not apply to Vulkan"),
        ({"arch": "vulkan1.2"}, 'use device="vulkan"'),
    ],
)
def test_names_that_are_nearly_right(keywords, message):
    with pytest.raises(ptxwheel.Error, match=message):
        ptxwheel.load_kernel("fattn", **keywords)


WITH_MATRICES = {"matrix_shapes": ((16, 16, 16),), "granted_subgroup_sizes": (32, 64), "most_subgroups": 32}


@pytest.mark.parametrize(
    ("fields", "quirks"),
    [
        ({"vendor": "NVIDIA", "warps_per_multiprocessor": 32}, {Quirk.WRONG_MATRICES}),
        ({"vendor": "NVIDIA", "warps_per_multiprocessor": 48}, set()),
        ({"vendor": "AMD", "driver": "AMD"}, {Quirk.WRONG_MATRICES}),
        ({"vendor": "AMD", "driver": "AMD", "has_mixed_dot_product": True}, set()),
        ({"vendor": "AMD", "driver": "RADV"}, set()),
        ({"vendor": "Intel", "least_subgroup_size": 8}, {Quirk.SLOW_MATRICES}),
        ({"vendor": "Intel", "least_subgroup_size": 16}, set()),
        ({"driver": "lavapipe", "driver_version": 26 << 22, "subgroup_size": 16}, {Quirk.WRONG_MATRICES}),
        ({"vendor": "Apple", "driver": "MoltenVK"}, {Quirk.WRONG_HOST_IMPORT}),
    ],
    ids=str,
)
def test_quirks(fields, quirks):
    adapter = described(**fields, **WITH_MATRICES)
    assert quirks_of(adapter) == quirks
    assert matrices_of(adapter) == (None if Quirk.WRONG_MATRICES in quirks else Matrices((16, 16, 16), 32))


def test_matrices_need_a_subgroup_size_that_is_granted():
    assert matrices_of(described(**WITH_MATRICES | {"granted_subgroup_sizes": ()}, subgroup_size=64)) is None
