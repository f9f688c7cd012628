import pytest

from tests.support.on_vulkan import vulkan_attention


@pytest.fixture
def attention(monkeypatch):
    return vulkan_attention(monkeypatch)


@pytest.fixture(params=["imported", "copied", "imported and copied"])
def any_memory(request, monkeypatch):
    """Each way in which host arrays reach the device, even the smallest."""
    monkeypatch.setattr("ptxwheel.vulkan.memory.LEAST_IMPORTED_BYTES", 0)
    changes = {"imported": {}, "copied": {"import_alignment": 0}, "imported and copied": {"kind": "discrete"}}
    return vulkan_attention(monkeypatch, **changes[request.param])
