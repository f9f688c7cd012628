"""Clusters, dependent launches and occupancy."""

import os
import struct

import pytest
from cuda.bindings import driver as cu

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.driver import entry_point
from tests.support.fake_driver import inside, on_fake_driver
from tests.support.tiny_kernels import tiny_module


@on_fake_driver(devices=["9.0", "8.0"])
def test_clusters():
    seen = inside.watch_launches()
    stage = tiny_module(arch=90).function("stage")
    stage(None, 7, grid=(4, 6), block=64, shared=16, cluster=(2, 3))
    stage(None, 8, grid=32, block=64, cluster=16, cooperative=True)
    assert [(each.grid, each.cluster, each.shared, each.cooperative, each.unpack("QI")) for each in seen] == [
        ((4, 6, 1), (2, 3, 1), 16, False, (0, 7)),
        ((32, 1, 1), (16, 1, 1), 0, True, (0, 8)),
    ]
    with pytest.raises(ArgumentError, match=r"multiple of cluster=\(2, 1, 1\)"):
        stage(None, 7, grid=3, block=64, cluster=2)
    with pytest.raises(ArgumentError, match="Up to 8 blocks fit a whole GPU, but a part of one"):
        stage(None, 7, grid=32, block=64, cluster=32)
    with pytest.raises(ArgumentTypeError, match="cluster takes integers"):
        stage(None, 7, grid=2, block=64, cluster=2.0)

    on_ampere = tiny_module(device=1).function("nothing")
    with pytest.raises(UnsupportedError, match=r"9\.0 or later, and GPU 1 has 8\.0"):
        on_ampere(grid=2, block=1, cluster=2)
    on_ampere(grid=2, block=1, cluster=1)
    assert len(seen) == 3 and seen[-1].cluster is None


@on_fake_driver(devices=["9.0", "8.0"])
def test_a_dependent_launch_starts_early_only_where_the_kernel_can_wait():
    inside.set_device(0)
    seen, stream = inside.watch_launches(), inside.new_stream()
    hopper = tiny_module(arch=90, target=90)
    with inside.capture(stream) as replay:
        hopper.function("stage").launcher()(
            struct.pack("<QI", 0, 5), (2, 1, 1), (32, 1, 1), 8, stream, dependent=True
        )
    replay()
    assert (seen[0].dependent, seen[0].stream, seen[0].unpack("QI")) == (True, stream, (0, 5))
    for cluster in (2, 2, 4):
        hopper.function("nothing")(grid=4, block=1, dependent=True, cluster=cluster)
        assert (seen[-1].dependent, seen.pop().cluster) == (True, (cluster, 1, 1))

    tiny_module(arch=90, target=80).function("nothing")(grid=1, block=1, dependent=True)
    tiny_module(device=1).function("nothing")(grid=1, block=1, dependent=True)
    os.environ["FAKE_CUDA_VERSION"] = "12020"
    hopper.function("weigh")(None, grid=1, block=1, dependent=True)
    assert [each.dependent for each in seen[1:]] == [False] * 3


def test_the_packed_launch_configuration_is_what_the_bindings_read():
    attributes = entry_point._DEPENDENT + entry_point._COOPERATIVE
    attributes += entry_point._ATTRIBUTE.pack(entry_point._CLUSTER_ID, 7, 8, 9)
    staging = entry_point._Staging([], 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entry_point, "cuda", lambda: cu)
        staging.configure((0, (1, 2, 3), (4, 5, 6), 48, 4096, True, (7, 8, 9), True), attributes)
    made = staging.configuration
    sizes = made.gridDimX, made.gridDimZ, made.blockDimX, made.blockDimZ, made.sharedMemBytes
    assert (*sizes, int(made.hStream), made.numAttrs) == (1, 3, 4, 6, 48, 4096, 3)
    first = struct.unpack_from("<Q", inside.memory(made.getPtr(), 56, "uint8"), 40)[0]
    dependent, cooperative, cluster = (cu.CUlaunchAttribute(first + 72 * index) for index in range(3))
    assert [
        each.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_") for each in (dependent, cooperative, cluster)
    ] == [
        "PROGRAMMATIC_STREAM_SERIALIZATION",
        "COOPERATIVE",
        "CLUSTER_DIMENSION",
    ]
    assert dependent.value.programmaticStreamSerializationAllowed == cooperative.value.cooperative == 1
    assert (cluster.value.clusterDim.x, cluster.value.clusterDim.z) == (7, 9)


@on_fake_driver()
def test_occupancy():
    module = tiny_module()
    stage, saxpy = module.function("stage"), module.function("saxpy")
    assert stage.resident_blocks((32, 8)) == 8
    assert stage.resident_blocks(256, shared=60_000) == 2
    assert stage.resident_blocks(256, shared=200_000) == saxpy.resident_blocks(512) == 0
    with pytest.raises(ArgumentError, match="block takes sizes from 1"):
        stage.resident_blocks(0)
    assert inside.current_context() == 0
