"""mma, wgmma and TMA in the types and forms that have no recording, against the PTX manual's layouts."""

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import cpu
from tests.support.cpu_programs import (
    HOPPER,
    aligned_copy,
    copy_words,
    in_memory,
    kernel_of,
    load_registers,
    names,
    store_registers,
)

TYPES = {
    "f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32, "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8, "u8": np.uint8, "s32": np.int32,
}  # fmt: skip
SWIZZLES = {0: 0, 128: 1, 64: 2, 32: 3}


def small(name, *shape, seed=0):
    return (
        np.random.default_rng([seed, *shape])
        .integers(0 if name == "u8" else -3, 4, shape)
        .astype(TYPES[name])
    )


def fragment(matrix, run=None):
    """[thread, element]: a warp has 16 rows (or 8), in tiles of 8 rows by four runs."""
    run = run or max(4 // matrix.itemsize, 1)
    tiles = matrix.reshape(-1, min(len(matrix) // 8, 2), 8, matrix.shape[1] // (4 * run), 4, run)
    return np.ascontiguousarray(tiles.transpose(0, 2, 4, 3, 1, 5).reshape(32 * len(tiles), -1))


def swizzled(data, width):
    """Bytes in the order that shared memory holds them."""
    address = np.arange(data.nbytes)
    return data.reshape(-1).view(np.uint8)[address ^ (address >> 7 & max(width // 16 - 1, 0)) << 4]


@pytest.mark.parametrize(
    ("m", "k", "sums", "left", "right"),
    [
        (16, 16, "f16", "f16", "f16"), (16, 8, "f32", "bf16", "bf16"), (16, 8, "f32", "tf32", "tf32"),
        (16, 4, "f32", "tf32", "tf32"), (16, 32, "f32", "e4m3", "e5m2"), (16, 32, "s32", "s8", "u8"),
        (8, 16, "s32", "s8", "s8"), (8, 4, "f64", "f64", "f64"), (16, 16, "f64", "f64", "f64"),
    ],
)  # fmt: skip
def test_mma(m, k, sums, left, right):
    a, b, c = small(left, m, k), small(right, 8, k, seed=1), small(sums, m, 8, seed=2)
    arrays = {"out": np.zeros_like(fragment(c, 2)), "a": fragment(a), "b": fragment(b), "c": fragment(c, 2)}
    letter, size = ("d", 8) if sums == "f64" else ("r", 4)
    counts = [each[0].nbytes // size for each in arrays.values()]
    firsts = [0, 4, 12, 0]
    body = "".join(
        load_registers(*each, letter) for each in list(zip(arrays, firsts, counts, strict=True))[1:]
    )
    operands = ", ".join(names(first, count, letter) for first, count in zip(firsts, counts, strict=True))
    body += f"mma.sync.aligned.m{m}n8k{k}.row.col.{sums}.{left}.{right}.{sums} {operands};"
    kernel_of(body + store_registers("out", 0, counts[0], letter), tuple(arrays))(
        *arrays.values(), grid=1, block=32
    )
    assert np.array_equal(arrays["out"], fragment(a.astype(float) @ b.astype(float).T + c, 2))


@pytest.mark.parametrize("width", SWIZZLES)
@pytest.mark.parametrize(
    ("sums", "name", "n"),
    [("f32", "bf16", 24), ("f16", "f16", 64), ("f32", "tf32", 8), ("f32", "e4m3", 256), ("s32", "s8", 16)],
)
def test_wgmma(sums, name, n, width):
    k = 32 // np.dtype(TYPES[name]).itemsize
    row = max(width, 32) * k // 32  # elements in a row of shared memory, of which the last k are used
    a, b, c = small(name, 64, row), small(name, n, row, seed=1), small(sums, 64, n, seed=2)
    both = np.concatenate([a, b])
    image = swizzled(both if width else both.reshape(-1, 8, 2, k // 2).transpose(0, 2, 1, 3).copy(), width)
    strides = (8 * width << 28 | 1 << 16) if width else (256 << 28 | 128 << 12)
    descriptor = SWIZZLES[width] << 62 | strides | (max(width, 32) - 32) // 16
    out = fragment(c, 2)
    count = out[0].nbytes // 4
    scales = {"s8": "", "f16": ", 1, -1, 0, 0", "bf16": ", 1, -1, 0, 0"}.get(name, ", 1, -1")
    body = copy_words("image", image.size // 4, True) + load_registers("out", 0, count)
    body += f"""cvt.u64.u32 %d0, %s; shr.u64 %d0, %d0, 4; add.u64 %d1, %d0, {descriptor};
        add.u64 %d2, %d1, {a.nbytes // 16}; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k{k}.{sums}.{name}.{name} {names(0, count)}, %d1, %d2, 1{scales};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    kernel_of(body + store_registers("out", 0, count), ("out", "image"))(
        out, image, grid=1, block=128, shared=image.size
    )
    product = a[:, -k:].astype(float) @ b[:, -k:].astype(float).T
    assert np.array_equal(out, fragment(c + (product if name == "s8" else -product), 2))


@pytest.mark.parametrize("width", SWIZZLES)
@pytest.mark.parametrize("operation", ["cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor"])
def test_a_tma_store_undoes_the_swizzle_and_stops_at_the_edge(width, operation):
    columns = (width or 64) // 4
    tile, tensor = (
        np.arange(2 * 8 * columns, dtype=np.float32).reshape(2, 8, columns),
        aligned_copy(np.ones((3, 10, 40), np.float32)),
    )
    layout = HOPPER.tensor_map((35, 10, 3), (160, 1600), (columns, 8, 2), dtype="float32", swizzle=width)
    adds = "reduce" in operation
    body = copy_words("image", tile.size, True)
    body += f"""setp.ne.u32 %p0, %t, 0; @%p0 ret;
        {operation}.3d.global.shared::cta{".add" * adds}.bulk_group [%map, {{32, 4, 1}}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    expected = tensor.copy()
    expected[1:, 4:, 32:35] = tile[:, :6, :3] + adds
    with cpu.accessible(tensor):
        arguments = in_memory(layout.at(tensor.ctypes.data)), swizzled(tile, width)
        kernel_of(body, ("map", "image"))(*arguments, grid=1, block=32, shared=tile.nbytes)
    assert np.array_equal(tensor, expected)


def test_a_bulk_copy_reaches_each_block_of_a_cluster():
    body = """add.u32 %r1, %s, 128; setp.eq.u32 %p0, %t, 0; mov.u32 %r2, %cluster_ctarank;
        @%p0 mbarrier.init.shared.b64 [%r1], 1; @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r1], 128;
        barrier.cluster.arrive; barrier.cluster.wait; setp.eq.and.u32 %p0, %r2, 1, %p0;
        @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
            [%s], [%given], 128, [%r1], 3;
        WAIT: mbarrier.try_wait.parity.shared.b64 %p1, [%r1], 0; @!%p1 bra WAIT;
        mad.lo.u32 %r3, %t, 4, %s; ld.shared.u32 %r0, [%r3]; mad.lo.u32 %t, %r2, 32, %t;"""
    given, out = aligned_copy(np.arange(32, dtype=np.uint32)), np.zeros((2, 32), np.uint32)
    kernel_of(body + store_registers("out", 0, 1), ("out", "given"))(
        out, given, grid=2, block=32, shared=136, cluster=2
    )
    assert np.array_equal(out, [given, given])


def test_matrices_of_bytes():
    given = np.random.default_rng(0).integers(0, 256, (32, 16), np.uint8)
    loaded, stored = np.zeros_like(given), np.zeros_like(given)
    body = f"""{copy_words("given", 128, into_shared=True)} mad.lo.u32 %r1, %t, 16, %s;
        ldmatrix.sync.aligned.m16n16.x2.trans.shared.b8 {names(2, 4)}, [%r1];
        {store_registers("loaded", 2, 4)} {load_registers("given", 2, 4)}
        stmatrix.sync.aligned.m16n8.x4.trans.shared.b8 [%r1], {names(2, 4)};
        {copy_words("stored", 128, into_shared=False)}"""
    kernel = kernel_of(body, ("given", "loaded", "stored"), target="sm_100a")
    kernel(given, loaded, stored, grid=1, block=32, shared=512)
    thread, register, byte = np.indices((32, 4, 4)).reshape(3, 32, 16)
    assert np.array_equal(
        loaded, given[register // 2 * 16 + thread % 4 * 4 + byte, register % 2 * 8 + thread // 4]
    )
    assert np.array_equal(
        given, stored[register * 8 + thread % 4 * 2 + byte % 2, byte // 2 * 8 + thread // 4]
    )


def test_half_of_a_tensor_map_is_enough():
    """The CuTe DSL copies 64 bytes of a map, and then replaces fields."""
    rows = aligned_copy(np.arange(256 * 4, dtype=np.int32).reshape(256, 4))
    whole = HOPPER.tensor_map((4, 1), (2**40 - 16,), (4, 256), dtype="int32", swizzle=0).at(rows.ctypes.data)
    out, replace = np.ones_like(rows), "tensormap.replace.tile"
    body = f"""setp.eq.u32 %p0, %t, 0; add.u32 %r9, %s, 4096; @!%p0 bra COPIED;
        {replace}.global_dim.global.b1024.b32 [%map], 1, 100;
        {replace}.global_stride.global.b1024.b64 [%map], 0, 32;
        mbarrier.init.shared.b64 [%r9], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%r9], 4096;
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%s], [%map, {{0, 0}}], [%r9];
        W: mbarrier.try_wait.parity.shared.b64 %p1, [%r9], 0; @!%p1 bra W;
        COPIED: {copy_words("out", 1024, into_shared=False)}"""
    with cpu.accessible(rows):
        kernel_of(body, ("map", "out"))(
            in_memory(whole[:64] + b"\xff" * 64), out, grid=1, block=32, shared=4104
        )
    assert np.array_equal(out[:100], rows[:200:2]) and not out[100:].any()
