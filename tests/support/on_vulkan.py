"""The Vulkan device that tests marked `vulkan` run on, and ways to make it report other limits.

It is lavapipe, or the device that --vulkan names. With that option, a test that would skip fails, and
VK_LAYER_LOG_FILENAME turns the validation layers on.
"""

import ctypes
import functools
import json
import os
from pathlib import Path

import pytest

from ptxwheel import NoDeviceError, load_kernel
from ptxwheel.fattn.vulkan.tiles import matrices_of
from ptxwheel.vulkan import adapters

_real_adapters = adapters.all_adapters
_options = None
_LOG_NAME = os.environ.get("VK_LAYER_LOG_FILENAME")
_VALIDATION_LOG = _LOG_NAME and Path(f"{_LOG_NAME}.{os.getpid()}")
if _VALIDATION_LOG and "VK_LAYER_PATH" in os.environ:
    # conda-forge's layers need their own libstdc++, so they must load before NumPy brings the system's.
    for manifest in Path(os.environ["VK_LAYER_PATH"]).glob("*.json"):
        ctypes.CDLL(json.loads(manifest.read_text())["layer"]["library_path"])


def pytest_addoption(parser):
    parser.addoption("--vulkan", metavar="vulkan:N", help="the device for the Vulkan tests, which must exist")
    parser.addoption("--as-dozen", action="store_true", help="make it report what WSL2's driver does")


def pytest_configure(config):
    global _options
    _options = config.option
    if _options.vulkan:
        with pytest.MonkeyPatch.context() as patch:
            if _VALIDATION_LOG:  # only in this process, since the layers also write to a command's output
                patch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
                patch.setenv("VK_LAYER_LOG_FILENAME", str(_VALIDATION_LOG))
            adapter()
        assert not _VALIDATION_LOG or _VALIDATION_LOG.exists(), "the validation layers did not start"


def pytest_collection_modifyitems(config, items):
    """Leaves out what Vulkan is not meant to do, so that every case that remains must run."""

    def is_excluded(item):
        lacks_family = "vulkan-matrix" in item.name and not why_no_vulkan() and not matrices_of(adapter())
        lacks_layers = "validation_reports" in item.name and not os.environ.get("VK_LAYER_GPUAV_ENABLE")
        return item.get_closest_marker("ptx_only") or lacks_family or lacks_layers

    items[:] = [item for item in items if not (item.get_closest_marker("vulkan") and is_excluded(item))]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_required = _options.vulkan and item.get_closest_marker("vulkan")
    if is_required and report.skipped and "cannot be downloaded" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"With --vulkan it may not skip. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def _on_vulkan(request, monkeypatch):
    """Fails a test during which the validation layers, if they are on, report anything."""
    if not request.node.get_closest_marker("vulkan"):
        yield
        return
    if reason := why_no_vulkan():
        pytest.skip(f"needs lavapipe, as in the package mesa-vulkan-drivers: {reason}")
    report_as(monkeypatch, adapter())
    is_meant_to_fail = "validation_reports" in request.node.name
    before = _validation_log()
    yield
    assert bool(reported := _validation_log().removeprefix(before)) == is_meant_to_fail, reported


def _validation_log():
    return _VALIDATION_LOG.read_text() if _VALIDATION_LOG and _options.vulkan else ""


@functools.cache
def adapter():
    if _options.vulkan:
        chosen = adapters.choose(_real_adapters(), int(_options.vulkan.partition(":")[2]))
    elif not (chosen := next((each for each in _real_adapters() if each.driver == "lavapipe"), None)):
        raise NoDeviceError("it is not among Vulkan's devices")
    return as_dozen(chosen) if _options.as_dozen else chosen


@functools.cache
def why_no_vulkan():
    try:
        adapter()
    except NoDeviceError as error:
        return str(error).partition(". ")[0]
    return None


def device_name():
    return f"vulkan:{adapter().index}"


def as_dozen(real):
    """An Arc card under WSL2. Only these features are enabled, so the validation layers see any other."""
    return real._replace(
        kind=adapters.DISCRETE,
        vendor="Intel",
        extensions=frozenset(),
        features=real.features & {"bufferDeviceAddress", "scalarBlockLayout", "shaderInt64", "subgroupBasic"},
        shared_bytes=32 << 10,
        largest_grid=(65535,) * 3,
        import_alignment=0,
        granted_subgroup_sizes=(),
        matrix_shapes=(),
    )


def report_as(monkeypatch, reported=None, **changes):
    """From now on the device opens anew, with this description, or with these changes to its own."""
    reported = (reported or adapter())._replace(**changes)
    others = [reported if each.index == reported.index else each for each in _real_adapters()]
    monkeypatch.setattr(adapters, "all_adapters", lambda: others)


def vulkan_attention(monkeypatch, **changes):
    report_as(monkeypatch, **changes)
    monkeypatch.delenv("PTXWHEEL_TARGET", raising=False)
    return load_kernel("fattn", device=device_name())
