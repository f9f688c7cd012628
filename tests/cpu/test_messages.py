"""128-bit registers, st.async, cluster launch control, and TMA for a pair of blocks."""

import numpy as np
import pytest

from ptxwheel import KernelFault, cpu
from tests.support.cpu_programs import HOPPER, aligned_copy, in_memory, kernel_of

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
# The mbarrier is at %r9, and %r8 is the block's rank.
START = f"""mov.u32 %r8, %cluster_ctarank; setp.eq.u32 %p0, %t, 0; add.u32 %r9, %s, 2048;
    @%p0 mbarrier.init.shared.b64 [%r9], 1; {SYNC}"""


def expect(size):
    return f"@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r9], {size};"


def wait(parity=0):
    return f"{{ W: mbarrier.try_wait.parity.shared.b64 %p1, [%r9], {parity}; @!%p1 bra W; }}"


def launch(body, grid=2, cluster=2, **arrays):
    kernel = kernel_of(body, tuple(arrays), target="sm_100a")
    kernel(*arrays.values(), grid=grid, block=32, cluster=cluster, shared=2056)


def test_wide_registers():
    words = aligned_copy(np.arange(128, dtype=np.uint32).reshape(32, 4))
    body = """.reg .b128 %q<3>; mad.wide.u32 %d0, %t, 16, %words; ld.global.b128 %q0, [%d0];
        mov.b128 %q1, %q0; mov.b128 {%d1, %d2}, %q1; mov.b128 %q1, {%d2, %d1};
        mov.b128 {%r0, %r1, %r2, %r3}, %q1; mov.b128 %q2, {%r1, %r0, %r2, %r3}; st.global.b128 [%d0], %q2;"""
    launch(body, 1, 1, words=words)
    assert np.array_equal(words, np.arange(128).reshape(32, 4)[:, [3, 2, 0, 1]])


def test_wide_atomics():
    """All count in both halves by compare-and-swap, and trade their numbers through one place."""
    out = aligned_copy(np.zeros((2 + 128, 2), np.uint64))
    body = """.reg .b128 %q<3>; mov.b64 %d1, 0; mov.b64 %d2, 0;
        AGAIN: mov.b128 %q0, {%d1, %d2}; add.u64 %d3, %d1, 1; add.u64 %d4, %d2, 3; mov.b128 %q1, {%d3, %d4};
        atom.global.cas.b128 %q2, [%out], %q0, %q1; mov.b64 %d5, %d2; mov.b128 {%d1, %d2}, %q2;
        setp.ne.u64 %p0, %d2, %d5; @%p0 bra AGAIN;
        atom.global.exch.b128 %q2, [%out + 16], %q1;
        mad.lo.u64 %d6, %d1, 16, %out; st.b128 [%d6 + 32], %q2;"""
    launch(body, 4, 1, out=out)
    assert out[0].tolist() == [128, 384]
    assert sorted(out[1:].tolist()) == [[count, 3 * count] for count in range(129)]


def exchanged(waiting, third="7"):
    """Each thread sends four words to the other block, and adds its number to a fifth."""
    out = aligned_copy(np.zeros((2, 32, 5), np.uint32))
    completes = "shared::cluster.mbarrier::complete_tx::bytes"
    body = f"""st.shared.u32 [%s + 512], 0; {START} {expect(32 * 20)} xor.b32 %r7, %r8, 1;
        mapa.shared::cluster.u32 %r1, %s, %r7; mad.lo.u32 %r2, %t, 16, %r1;
        st.async.weak.{completes}.v4.b32 [%r2], {{%t, %r8, {third}, %t}}, [%r1 + 2048];
        red.async.relaxed.cluster.{completes}.add.u32 [%r1 + 512], %t, [%r1 + 2048]; {SYNC} {waiting}
        mad.lo.u32 %r2, %t, 16, %s; ld.shared.v4.u32 {{%r10, %r11, %r12, %r13}}, [%r2];
        ld.shared.u32 %r14, [%s + 512]; mad.lo.u32 %r3, %r8, 32, %t; mad.wide.u32 %d1, %r3, 20, %out;
        {" ".join(f"st.global.u32 [%d1 + {4 * n}], %r{10 + n};" for n in range(5))}"""
    launch(body, out=out)
    return out


def test_stores_to_another_block():
    expected = [[[thread, 1 - rank, 7, thread, 496] for thread in range(32)] for rank in range(2)]
    assert exchanged(wait()).tolist() == expected
    with pytest.raises(KernelFault, match=r"asynchronous write by `st\.async"):
        exchanged("")
    with pytest.raises(KernelFault, match="as a result, which comes from a variable that was never given"):
        exchanged(wait(), third="%r50")


@pytest.mark.parametrize("cluster", [1, 2])
def test_cancelled_clusters_are_done_once_by_others(cluster):
    """Each block counts a visit to its place, and notes how many places it has taken before."""
    out = np.zeros((2, 3, 4, 2), np.uint32)
    query, to_all = "clusterlaunchcontrol.query_cancel", ".multicast::cluster::all" * (cluster > 1)
    body = f""".reg .b128 %q; {START} mov.u32 %r1, %ctaid.x; mov.u32 %r2, %ctaid.y; mov.u32 %r3, %ctaid.z;
        mov.u32 %r4, 0; or.b32 %r5, %t, %r8; setp.eq.u32 %p2, %r5, 0;
        AGAIN: mad.lo.u32 %r5, %r3, 3, %r2; mad.lo.u32 %r5, %r5, 4, %r1; mad.wide.u32 %d1, %r5, 8, %out;
        @%p0 red.global.add.u32 [%d1], 1; @%p0 st.global.u32 [%d1 + 4], %r4; {expect(16)} {SYNC}
        @%p2 clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes{to_all}.b128
            [%s], [%r9];
        and.b32 %r6, %r4, 1; {wait("%r6")} ld.shared.b128 %q, [%s]; {query}.is_canceled.pred.b128 %p3, %q;
        {query}.get_first_ctaid.v4.b32.b128 {{%r1, %r2, _, _}}, %q;
        {query}.get_first_ctaid::z.b32.b128 %r3, %q;
        add.u32 %r1, %r1, %r8; add.u32 %r4, %r4, 1; @%p3 bra AGAIN; {SYNC}"""
    launch(body, (4, 3, 2), cluster, out=out)
    assert (out[..., 0] == 1).all() and out[..., 1].any()


@pytest.mark.parametrize("multicast", [False, True])
def test_a_pairs_copies_complete_in_one_block(multicast):
    rows = aligned_copy(np.arange(4 * 32, dtype=np.int32).reshape(4, 32))
    layout = HOPPER.tensor_map((32, 4), (128,), (32, 1), dtype="int32", swizzle=0)
    out = np.zeros((4, 32), np.int32)
    # With multicast, the first pair also serves the second.
    modifier, blocks = (".multicast::cluster", ", %h1") if multicast else ("", "")
    copy = f"cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes{modifier}"
    body = f"""{START} and.b32 %r1, %r8, 1; setp.eq.u32 %p2, %r1, 0; @!%p2 bra COPY; {expect(256)}
        COPY: and.b32 %r2, %r9, 0xFEFFFFFF; shl.b16 %h1, 5, %r1;
        setp.lt.and.u32 %p3, %r8, {2 if multicast else 4}, %p0;
        @%p3 {copy}.cta_group::2 [%s], [%map, {{0, %r8}}], [%r2]{blocks};
        @!%p2 bra READ; {wait()} READ: {SYNC} mad.lo.u32 %r3, %t, 4, %s; ld.shared.u32 %r4, [%r3];
        mad.lo.u32 %r5, %r8, 32, %t; mad.wide.u32 %d1, %r5, 4, %out; st.global.u32 [%d1], %r4;"""
    with cpu.accessible(rows):
        launch(body, 4, 4, map=in_memory(layout.at(rows.ctypes.data)), out=out)
    assert np.array_equal(out, rows[[0, 1, 0, 1]] if multicast else rows)
