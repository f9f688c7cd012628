"""A module's variables, and cooperative launches."""

import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError, driver
from tests.support.fake_driver import SYNCHRONIZING, inside, on_fake_driver
from tests.support.tiny_kernels import tiny_module


@on_fake_driver()
def test_writing_a_variable():
    inside.set_device(0)
    module, stream = tiny_module(), inside.new_stream()
    module.write("weights", np.float32([1, 0, 2])[::2], stream=stream)
    (copy,) = inside.calls("cuMemcpyHtoDAsync")
    assert copy["stream"] == stream and not inside.calls(*SYNCHRONIZING)

    with pytest.raises(ArgumentError, match="weights has 8 bytes and the value 16"):
        module.write("weights", np.zeros(2))
    with pytest.raises(ArgumentError, match="no variable 'weight'"):
        module.write("weight", bytes(8))
    with pytest.raises(ArgumentTypeError, match="not list"):
        module.write("weights", [3.0, 4.0])
    with inside.capture(stream), pytest.raises(ArgumentError, match="before the capture"):
        module.write("weights", bytes(8), stream=stream)
    assert inside.memory(copy["pointer"], 2, "float32").tolist() == [1, 2]


@on_fake_driver()
def test_a_cooperative_launch():
    launches = inside.watch_launches()
    stage = tiny_module().function("stage")
    stage(None, 7, grid=4, block=64, shared=16, cooperative=True)
    assert launches[0].unpack("QI") == (0, 7) and not inside.calls("cuLaunchKernel")
    with pytest.raises(ArgumentError, match="must fit on the GPU at once"):
        stage(None, 7, grid=10**6, block=64, cooperative=True)


@pytest.mark.gpu
def test_both_on_a_gpu():
    arch = driver.device(0).arch
    module, out = tiny_module(0, f"{arch.major}{arch.minor}"), driver.Allocation(4, 0, 0)
    module.write("weights", np.float32([1, 2]), stream=0)
    module.function("weigh")(out.pointer, grid=1, block=1, stream=0, cooperative=arch.major >= 6)
    assert driver.read(out.pointer, 4, 0) == np.float32(2).tobytes()
