import pytest


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch, tmp_path_factory):
    for name in ("DEVICE", "CPU_ARCH", "CPU_MULTIPROCESSORS", "CPU_THREADS", "TARGET"):
        monkeypatch.delenv(f"PTXWHEEL_{name}", raising=False)
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cpu-images"))
