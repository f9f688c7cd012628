"""tcgen05 in small kernels, against the layouts that flash-attn-4 and Triton rely on, and with mistakes."""

import re

import numpy as np
import pytest

from ptxwheel import KernelFault, UnsupportedError, cpu
from tests.cpu.test_matrices import SWIZZLES, small, swizzled
from tests.support.cpu_programs import (
    aligned_copy,
    copy_words,
    kernel_of,
    load_registers,
    names,
    ptx_of,
    store_registers,
)

COLUMNS, A_COLUMN, B_START, SHARED = 64, 32, 16384, 32768
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
SYNC = f"{BEFORE} barrier.cluster.arrive; barrier.cluster.wait; {AFTER}"
STORED, LOADED = "tcgen05.wait::st.sync.aligned;", "tcgen05.wait::ld.sync.aligned;"
WAIT = "{ W: mbarrier.try_wait.parity.shared.b64 %p3, [%r9], 0; @!%p3 bra W; }"
COMMIT = "@%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%r9];"


def in_tensor_memory(body, blocks=1):
    """%r1 is the address of 64 columns, %r2 that of the warp's lanes, and %r9 an mbarrier's.

    %p0 is true in the cluster's first thread, and %p1 in a block's first warp. 32 other columns come first.
    """
    group = f"cta_group::{blocks}.sync.aligned"
    return f"""
        mov.u32 %r8, %cluster_ctarank; or.b32 %r7, %r8, %t; setp.eq.u32 %p0, %r7, 0; setp.lt.u32 %p1, %t, 32;
        add.u32 %r9, %s, {SHARED}; setp.eq.u32 %p2, %t, 0; @%p2 mbarrier.init.shared.b64 [%r9], 1;
        @%p1 tcgen05.alloc.{group}.shared::cta.b32 [%r9 + 12], 32;
        @%p1 tcgen05.alloc.{group}.shared::cta.b32 [%r9 + 8], {COLUMNS}; {SYNC}
        ld.shared.u32 %r1, [%r9 + 8]; and.b32 %r2, %t, 96; mad.lo.u32 %r2, %r2, 65536, %r1;
        {body}
        {SYNC} @%p1 tcgen05.dealloc.{group}.b32 %r1, {COLUMNS}; !end
        @%p1 tcgen05.dealloc.{group}.b32 0, 32;"""


def launch(body, blocks=1, threads=128, **arrays):
    kernel = kernel_of(re.sub(r" !\w*$", "", body, flags=re.M), tuple(arrays), target="sm_100a")
    kernel(*arrays.values(), grid=blocks, block=threads, shared=SHARED + 16, cluster=blocks)


def after(body, words, shared):
    """Tensor memory's [block, lane, column] after `body`, from those words and each block's shared bytes."""
    words, shared, every = aligned_copy(words), aligned_copy(shared), names(20, COLUMNS)
    body = f"""
        mad.wide.u32 %words, %r8, {words[0].nbytes}, %words; mad.wide.u32 %bytes, %r8, {SHARED}, %bytes;
        {copy_words("bytes", SHARED // 4, into_shared=True)} {load_registers("words", 20, COLUMNS)}
        tcgen05.st.sync.aligned.32x32b.x64.b32 [%r2], {every}; {STORED} {SYNC} {body} {SYNC}
        tcgen05.ld.sync.aligned.32x32b.x64.b32 {every}, [%r2]; {LOADED}
        {store_registers("words", 20, COLUMNS)}"""
    with cpu.strict():
        launch(in_tensor_memory(body, len(words)), len(words), words=words, bytes=shared)
    return words


def numbered():
    return np.arange(128 * COLUMNS, dtype=np.uint32).reshape(1, 128, COLUMNS)


# A thread's register, as a lane and a column. Each shape is repeated so that a thread has eight.
SHAPES = {
    "32x32b.x8": lambda t, r: (t, r),
    "16x32bx2.x8": lambda t, r: (t % 16, r),
    "16x64b.x8": lambda t, r: (t // 4 + t % 2 * 8, t // 2 % 2 + 2 * r),
    "16x128b.x4": lambda t, r: (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4),
    "16x256b.x2": lambda t, r: (t // 4 + r // 2 % 2 * 8, t % 4 * 2 + r % 2 + r // 4 * 8),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_loads_and_stores(shape, packed):
    """It loads in the shape and stores plainly, and the other way round."""
    first, split = (0 if shape[:2] == "32" else 16), ", 20" * ("bx2" in shape)
    place, own, plain = f"[%r2 + {first << 16 | 2}]{split}", names(100, 8), "sync.aligned.32x32b.x8.b32"
    warp, thread, register = np.indices((4, 32, 8))
    lanes, columns = SHAPES[shape](thread, register)
    lanes, columns = 32 * warp + first + lanes, 2 + (columns << packed) + bool(split) * thread // 16 * 20
    given, shared = numbered() * 0x10003, np.zeros((1, SHARED), np.uint8)

    load = f"tcgen05.ld.sync.aligned.{shape}{'.pack::16b' * packed}.b32 {own}, {place};"
    found = after(f"{load} {LOADED} tcgen05.st.{plain} [%r2 + 56], {own}; {STORED}", given, shared)
    expected = given[0, lanes, columns]
    if packed:
        expected = expected & 0xFFFF | given[0, lanes, columns + 1] << 16
    assert np.array_equal(found[0, :, 56:], expected.reshape(128, 8))

    store = f"tcgen05.st.sync.aligned.{shape}{'.unpack::16b' * packed}.b32 {place}, {own};"
    found = after(f"tcgen05.ld.{plain} {own}, [%r2 + 56]; {LOADED} {store} {STORED}", given, shared)
    values = given[0, :, 56:].reshape(4, 32, 8).copy()
    given[0, lanes, columns] = values & 0xFFFF if packed else values
    if packed:
        given[0, lanes, columns + 1] = values >> 16
    assert np.array_equal(found, given)


def descriptor(start, leading, stride, width=0):
    return (1024 + start) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | SWIZZLES[width] << 62


def place_matrix(matrix, shared, start, width, transposed):
    """Puts [row, K] into shared memory, and returns its descriptor."""
    lines, step = np.ascontiguousarray(matrix.T if transposed else matrix).view(np.uint8), width or 16
    lines = np.pad(lines, [(0, 0), (0, -lines.shape[1] % step)])
    data = swizzled(np.ascontiguousarray(lines.reshape(len(lines), -1, step).swapaxes(0, 1)), width)
    shared[start : start + len(data)] = data
    offsets = len(lines) * step, 8 * step
    return descriptor(start, *offsets[:: -1 if transposed and not width else 1], width)


INPUTS = {
    "f16": ("f16", 0), "bf16": ("f16", 1), "tf32": ("tf32", 2), "e4m3": ("f8f6f4", 0), "e5m2": ("f8f6f4", 1),
    "u8": ("i8", 0), "s8": ("i8", 1),
}  # fmt: skip


def check_product(
    left="f16", right=None, sums="f32", *, rows=128, blocks=1, width=128, transposed="", a_in_lanes=False,
    lane=0, adds=1, negates=False, disabled=0, scale=0,
):  # fmt: skip
    """One tcgen05.mma with N = 32. `rows` are those of one block."""
    right, depth = right or left, 32 // small(left, 1).itemsize
    a, b, c = small(left, blocks, rows, depth), small(right, 32, depth), small(sums, blocks, rows, 32)
    row, column = np.indices((rows, 32))
    if rows == 128:
        places = row, column
    elif blocks == 1:
        places = row // 16 * 32 + row % 16 + lane, column
    else:
        places = row + column // 16 * 64, column % 16
    words, shared = numbered().repeat(blocks, 0), np.zeros((blocks, SHARED), np.uint8)
    for block, share in enumerate(np.split(b, blocks)):
        words[block][places] = c[block].view(f"u{c.itemsize}")
        for lanes in places[0][:, 0], places[0][:, -1]:
            words[block, lanes, A_COLUMN : A_COLUMN + 8] = a[block].view(np.uint32)
        of_a = place_matrix(a[block], shared[block], 0, width, "a" in transposed)
        of_b = place_matrix(share, shared[block], B_START, width, "b" in transposed)
    form = ["f16", "f32", "s32"].index(sums) << 4 | INPUTS[left][1] << 7 | INPUTS[right][1] << 10
    form |= (
        negates << 13 | ("a" in transposed) << 15 | ("b" in transposed) << 16 | 4 << 17 | blocks * rows << 20
    )
    operands = [
        f"[%r1 + {lane << 16}]",
        f"[%r1 + {lane << 16 | A_COLUMN}]" if a_in_lanes else of_a,
        of_b,
        form,
    ]
    operands += (
        [f"{{{', '.join([str(disabled)] * 4 * blocks)}}}"] * bool(disabled) + [adds] + [scale] * bool(scale)
    )
    body = f"""
        @%p0 tcgen05.mma.cta_group::{blocks}.kind::{INPUTS[left][0]} {", ".join(map(str, operands))};
        @%p0 tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.multicast::cluster.shared::cluster.b64
            [%r9], {2**blocks - 1}; {WAIT}"""
    found = after(body, words, shared)
    product = a.astype(float) @ b.astype(float).T * (-1 if negates else 1) + adds * c.astype(float) / 2**scale
    product = np.where(disabled >> places[0] % 32 & 1, c, product).astype(c.dtype)
    for block in range(blocks):
        assert np.array_equal(found[block][places].astype(f"u{c.itemsize}").view(c.dtype), product[block])
        found[block][places] = words[block][places]
    assert np.array_equal(found, words)


@pytest.mark.parametrize("a_in_lanes", [False, True])
@pytest.mark.parametrize(
    "types",
    ["f16 f16 f32", "f16 f16 f16", "bf16 bf16 f32", "tf32 tf32 f32", "e4m3 e5m2 f32", "s8 u8 s32"],
)
def test_types_of_products(types, a_in_lanes):
    check_product(*types.split(), a_in_lanes=a_in_lanes)


@pytest.mark.parametrize("width", SWIZZLES)
@pytest.mark.parametrize(("left", "transposed"), [("f16", ""), ("bf16", "a"), ("f16", "b"), ("e4m3", "ab")])
def test_layouts_in_shared_memory(left, transposed, width):
    check_product(left, width=width, transposed=transposed)


@pytest.mark.parametrize("a_in_lanes", [False, True])
@pytest.mark.parametrize(("rows", "blocks", "lane"), [(64, 1, 0), (64, 1, 16), (128, 2, 0), (64, 2, 0)])
def test_layouts_in_tensor_memory(rows, blocks, lane, a_in_lanes):
    check_product(rows=rows, blocks=blocks, lane=lane, a_in_lanes=a_in_lanes)


@pytest.mark.parametrize(
    "option", [{"adds": 0}, {"negates": True}, {"scale": 2}, {"disabled": 0xFFFF0012}], ids=str
)
def test_options_of_a_product(option):
    check_product(**option)


@pytest.mark.parametrize(
    ("shape", "quarters"),
    [
        ("128x256b", [0, 1, 2, 3]), ("128x128b", [0, 1, 2, 3]), ("64x128b.warpx2::02_13", [0, 1, 0, 1]),
        ("64x128b.warpx2::01_23", [0, 0, 1, 1]), ("32x128b.warpx4", [0, 0, 0, 0]),
    ],
)  # fmt: skip
def test_copies_from_shared_memory(shape, quarters):
    matrix, shared = small("s32", 128, 8).view(np.uint32), np.zeros((1, SHARED), np.uint8)
    copy = f"@%p0 tcgen05.cp.cta_group::1.{shape} [%r1 + 8], {place_matrix(matrix, shared[0], 0, 64, False)};"
    expected, columns = numbered(), 8 if "256" in shape else 4
    expected[0, :, 8 : 8 + columns] = matrix.reshape(4, 32, 8)[quarters].reshape(128, 8)[:, :columns]
    assert np.array_equal(after(f"{copy} {COMMIT} {WAIT}", numbered(), shared), expected)


LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r20}, [%r2];"
STORE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r2], {%t};"
FORM, MATRIX = 1 << 4 | 1 << 17 | 8 << 24, descriptor(0, 0, 0)  # 128 x 8, all from 128 bytes
FILL = "mad.lo.u32 %r3, %t, 4, %s; st.shared.u32 [%r3], 0;"
FILLED = f"{FILL} fence.proxy.async; {SYNC}"


def product(sums="[%r1]", a=MATRIX, form=FORM, by="%p0", adds=0):
    return f"@{by} tcgen05.mma.cta_group::1.kind::f16 {sums}, {a}, {MATRIX}, {form}, {adds};"


READY = f"{FILLED} {product()} {COMMIT} {WAIT} {AFTER}"
# Of 256 threads, %p4 has the first 128 and %p5 the first of the others.
HALVES = "setp.lt.u32 %p4, %t, 128; setp.eq.u32 %p5, %t, 128;"
# As in test_faults.py, <wrong|right> is the mistake, and the line that ends with ! or !end faults.
MISTAKES = {
    "no wait for a product": (
        "async", "tcgen05.commit", f"{FILLED} {product()} {COMMIT} <|{WAIT}> {SYNC}\n {LOAD} !\n {LOADED}"
    ),
    "commits too early": (
        "async", "tcgen05.commit",
        f"{FILLED} <{COMMIT}|> {product()} <|{COMMIT}> {WAIT} {AFTER}\n {LOAD} !\n {LOADED}",
    ),
    "another thread commits": (
        "async", "tcgen05.commit",
        f"setp.eq.u32 %p5, %t, <1|0>; {FILLED} {product(by='%p5')} {COMMIT} {WAIT} {AFTER}\n"
        f"{LOAD} !\n {LOADED}",
    ),
    "no wait for a store": (
        "async", "wait::st", f"@%p4 {STORE} <|{STORED}> {FILLED}\n {product()} !\n {COMMIT} {WAIT}"
    ),
    "loads what it is storing": ("async", "wait::st", f"@%p4 {STORE} <|{STORED}>\n @%p4 {LOAD} !\n {LOADED}"),
    "no wait for a load": (
        "async", "wait::ld", f"{READY} {LOAD} mov.b32 %r21, %r20; <|{LOADED}> {SYNC}\n {product()} !\n"
        f"{COMMIT} {WAIT.replace('], 0', '], 1')}",
    ),
    "no barrier after a wait": (
        "race", "no barrier",
        f"@%p4 {STORE} @%p4 bar.arrive 1, 256; {STORED} @!%p4 bar.sync 1, 256; <|{SYNC}>\n"
        f"@!%p4 {LOAD} !\n {LOADED}",
    ),
    "two warps' products": (
        "race", "no barrier",
        f"{FILLED} {product()} !\n <|{SYNC}>\n {product(by='%p5')} !\n {COMMIT.replace('%p0', '%p5')} {WAIT}",
    ),
    "overwrites A in use": (
        "async", "tcgen05.commit",
        f"@%p4 tcgen05.st.sync.aligned.32x32b.x8.b32 [%r2], {{{', '.join(['0'] * 8)}}}; {STORED} {FILLED}"
        f"{product('[%r1 + 8]', '[%r1]')} {COMMIT} <|{WAIT}> {SYNC}\n @%p4 {STORE} !\n {STORED}",
    ),
    "overwrites B in use": (
        "async", "read by `tcgen05.mma", f"{FILLED} {product()} {COMMIT} <|{WAIT}> {SYNC}\n {FILL} !\n"
    ),
    "no proxy fence": (
        "fence", "proxy fence", f"{FILL} <|fence.proxy.async;> {SYNC}\n {product()} !\n {COMMIT} {WAIT}"
    ),
    "frees what is in use": ("async", "tcgen05.commit", f"{FILLED} {product()} {COMMIT} <|{WAIT}>"),
    "another warp's lanes": (
        "bounds", "warp 0 has lanes 0 to 31", f"<add.u32 %r2, %r2, 0x200000;|>\n @%p1 {STORE} !\n {STORED}"
    ),
    "past the allocation": (
        "bounds", "not allocated", f"add.u32 %r2, %r2, <64|63>;\n @%p4 {STORE} !\n {STORED}"
    ),
    "sums past the allocation": (
        "bounds", "not allocated", f"{FILLED}\n {product('[%r1 + <60|56>]')} !\n {COMMIT} {WAIT}"
    ),
    "an address for each thread": (
        "divergence", "disagree", f"<add.u32 %r2, %r2, %t;|>\n @%p1 {STORE} !\n {STORED}"
    ),
    "one thread stores": ("divergence", "diverged", f"@<%p0|%p1> {STORE} !\n {STORED}"),
    "Hopper's descriptor": (
        "descriptor", "bits 46",
        f"{FILLED}\n {product(a=f'<{MATRIX ^ 1 << 46}|{MATRIX}>')} !\n {COMMIT} {WAIT}"
    ),
    "no such shape": (
        "descriptor", "M = 256",
        f"{FILLED}\n {product(form=f'<{FORM + (8 << 24)}|{FORM}>')} !\n {COMMIT} {WAIT}"
    ),
    "no such type": (
        "descriptor", "types", f"{FILLED}\n {product(form=f'<{FORM + (2 << 7)}|{FORM}>')} !\n {COMMIT} {WAIT}"
    ),
}  # fmt: skip
ALLOCATE = "@%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%r9 + 12],"
FREE = "@%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 32, 32;"
RELINQUISH = "@%p1 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
MISTAKES |= {
    "never frees": ("leak", "32 columns", f"{ALLOCATE} 32; !\n <|{FREE}>"),
    "frees twice": ("bounds", "not allocated", f"{ALLOCATE} 32; <{FREE}|>\n {FREE} !"),
    "allocates too much": ("deadlock", "holds 96 of 512", f"{ALLOCATE} <512|32>; !\n {FREE}"),
    "allocates an odd size": ("bounds", "not 96", f"{ALLOCATE} <96|32>; !\n {FREE}"),
    "allocates too late": (
        "bounds",
        "relinquish",
        f"<{RELINQUISH}|>\n {ALLOCATE} 32; !\n {FREE} {RELINQUISH}",
    ),
}
RESULT = f"{LOADED} @%p4 st.global.u32 [%d1], %r20; !\n"
EIGHT = f"@%p4 tcgen05.st.sync.aligned.32x32b.x8.b32 [%r2 + 8], {{{'0, ' * 7}%r21}}; {STORED}"
COMPLETE = f"{COMMIT} {WAIT} {AFTER} @%p4 {LOAD}\n {RESULT}"
MISTAKES |= {
    "loads what nothing stored": (
        "uninitialised", "from tensor memory", f"<|@%p4 {STORE} {STORED}> @%p4 {LOAD}\n {RESULT}"
    ),
    "adds to what nothing stored": (
        "uninitialised", "from tensor memory", f"{FILLED} {product(adds='<1|0>')} {COMPLETE}"
    ),
    "stores an unset register": (
        "uninitialised", "never given a value",
        f"<|mov.b32 %r21, 0;> @%p4 {STORE.replace('%t', '%r21')} {STORED} @%p4 {LOAD}\n {RESULT}",
    ),
    "A is partly unset": (
        "uninitialised", "never given a value",
        f"<@%p1|> mov.b32 %r21, 0; {EIGHT} {FILLED} {product(a='[%r1 + 8]')} {COMPLETE}",
    ),
    # Each row of B is a column of the sums, and only the first is stored.
    "B is partly unwritten": (
        "uninitialised", "from shared memory",
        f"mov.b32 %r21, 0; {EIGHT} setp.ne.u32 %p6, %t, <3|4>; {FILLED.replace('st.', '@%p6 st.')}"
        f"{product(a='[%r1 + 8]')} {COMPLETE}",
    ),
    "copies what nothing wrote": (
        "uninitialised", "from shared memory",
        f"<|{FILLED}> @%p0 tcgen05.cp.cta_group::1.128x128b [%r1], {MATRIX}; {COMPLETE}",
    ),
}  # fmt: skip
# PTX asks for these, and flash-attn-4, Triton or DeepGEMM do without.
FORGIVEN = {
    "no fence before a barrier": (
        "fence", "before_thread_sync",
        f"@%p4 {STORE} {STORED} <|{BEFORE}> bar.sync 0; {AFTER}\n @!%p4 {LOAD} !\n {LOADED}",
    ),
    "no fence after a barrier": (
        "fence", "after_thread_sync",
        f"@%p4 {STORE} {STORED} {BEFORE} bar.sync 0; <|{AFTER}>\n @!%p4 {LOAD} !\n {LOADED}",
    ),
    "no fence after a commit": (
        "fence", "after_thread_sync", f"{FILLED} {product()} {COMMIT} {WAIT} <|{AFTER}>\n {LOAD} !\n {LOADED}"
    ),
    "uses a load in place of a wait": (
        "async", "wait::ld",
        f"{READY} {LOAD} mov.b32 %r21, %r20; add.f32 %r22, %r21, %r21; <|{LOADED}> {SYNC}\n"
        f"@%p4 {STORE} !\n {STORED}",
    ),
    "leaves out the warp's lanes": (
        "bounds", "has lanes", f"<mov.u32 %r2, %r1;|>\n @%p4 {STORE} !\n {STORED}"
    ),
}  # fmt: skip


def versions(text):
    """The wrong kernel and the right one."""
    return [
        in_tensor_memory(HALVES + re.sub(r"<([^<>|]*)\|([^<>|]*)>", each, text)) for each in (r"\1", r"\2")
    ]


def try_out(body):
    launch(f"mad.wide.u32 %d1, %t, 4, %out; {body}", threads=256, out=np.zeros(128, np.uint32))


def assert_faults(body, kind, words):
    with pytest.raises(KernelFault, match=words) as caught:
        try_out(body)
    assert caught.value.kind == kind
    line = ptx_of(body).splitlines()[caught.value.line - 1]
    assert line.endswith(" !" if " !\n" in body else " !end")


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_and_its_correction_is_not(name):
    kind, words, text = MISTAKES[name]
    wrong, right = versions(text)
    assert_faults(wrong, kind, words)
    with cpu.strict():
        try_out(right)


@pytest.mark.parametrize("name", FORGIVEN)
def test_what_a_gpu_forgives_faults_only_if_strict(name):
    kind, words, text = FORGIVEN[name]
    wrong, right = versions(text)
    try_out(wrong)
    with cpu.strict():
        assert_faults(wrong, kind, words)
        try_out(right)


def test_an_allocation_waits_for_another_warp_to_free():
    other = "setp.ge.u32 %p6, %t, 224;"
    free = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 256, 256;"
    body = f"{other} {ALLOCATE} 256; bar.sync 0; {ALLOCATE} 256; @%p6 {free} bar.sync 0; @%p1 {free}"
    out = np.zeros(1, np.uint32)
    body += "ld.shared.u32 %r3, [%r9 + 12]; @%p0 st.global.u32 [%out], %r3;"
    launch(in_tensor_memory(body), threads=256, out=out)
    assert out == 256


def test_a_pair_needs_a_cluster():
    with pytest.raises(KernelFault, match="needs pairs of blocks"):
        launch(in_tensor_memory("", blocks=2))


def test_narrow_floats_are_refused():
    with pytest.raises(UnsupportedError, match="4-bit and 6-bit floats"):
        launch(in_tensor_memory(FILLED + product(form=FORM | 5 << 7).replace("f16", "f8f6f4")))
