"""The interface of examples/rmsnorm. test_real_wheel.py builds and installs the example with pip."""

import sys
import zipfile

import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError, load_kernel
from tests.support.fake_driver import FakeDriver
from tests.support.projects import CHECKOUT, call_hook


@pytest.fixture
def site(tmp_path, build_cache):
    with zipfile.ZipFile(call_hook(CHECKOUT / "examples/rmsnorm", "build_wheel", out=tmp_path)) as wheel:
        wheel.extractall(tmp_path / "site")
    return str(tmp_path / "site")


def call_on_fake_driver(site):
    from tests.support.fake_driver import inside

    sys.path.insert(0, site)
    rmsnorm = load_kernel("rmsnorm")
    launches = inside.watch_launches()
    x, weight = (inside.InterfaceArray(np.ones(shape, np.float16)) for shape in [(3, 5, 40), (40,)])
    out = rmsnorm(x, weight, eps=0.5, add_one=True)

    (launch,) = launches
    pointers = [array.__cuda_array_interface__["data"][0] for array in (out, x, weight)]
    assert launch.unpack("3Qqf") == (*pointers, 40, 0.5)
    assert (launch.grid, launch.block) == ((15, 1, 1), (256, 1, 1))
    assert launch.image == rmsnorm.module("float16", ADD_ONE=True).cubin != rmsnorm.module("float16").cubin

    with pytest.raises(ArgumentError, match="x must be contiguous"):
        rmsnorm(inside.InterfaceArray(x.host[:, ::2]), weight)
    with pytest.raises(ArgumentError, match="last axis"):
        rmsnorm(x, inside.InterfaceArray(weight.host[:8]))
    with pytest.raises(ArgumentTypeError, match="share one of these types"):
        rmsnorm(x, inside.InterfaceArray(np.ones(40, np.float32)))
    return len(launches)


def test_it_launches_what_it_is_asked_and_nothing_else(site, tmp_path):
    assert FakeDriver(tmp_path).run(call_on_fake_driver, site) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_it_agrees_with_torch(site, monkeypatch, dtype):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(site)
    x, weight = (
        torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in [(7, 1000), (1000,)]
    )
    for add_one in (False, True):
        expected = torch.nn.functional.rms_norm(x.double(), [1000], weight.double() + add_one, 1e-6)
        torch.testing.assert_close(load_kernel("rmsnorm")(x, weight, add_one=add_one), expected.to(x.dtype))
