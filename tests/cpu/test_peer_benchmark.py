"""The benchmark beside flash-attn-4 counts what it says it counts."""

import os
from collections import Counter

import pytest

from benchmarks.attention import flash_attn_4
from benchmarks.attention.machine_code import main_loop
from ptxwheel.cpu.counts import Line
from tests.support.flash_attn_4 import Case

SOFTMAX = ["MUFU.EX2 R0, R0"] * 8 + ["F2FP.BF16.F32.PACK_AB R0, R0, R1"] * 4


def listing(*lines):
    return "\n".join(each if each.endswith(":") else f"        /*0000*/   {each} ;" for each in lines)


def opcodes(loop):
    return Counter(each.split()[each.startswith("@")].partition(".")[0] for each in loop.instructions)


def test_the_way_round_loads_its_tile_by_the_fast_path_and_masks_nothing():
    code = listing(
        ".L_x_0:", "@P0 BRA `(.L_x_2)",
        "@P1 BRA P2, `(.L_x_1)",
        "ISETP.LT P0, R0, R1", "ISETP.LT P0, R0, R1", "LDGSTS.E [R0], [R2.64]", "BRA `(.L_x_2)",
        ".L_x_1:", "LDGSTS.E [R0], [R2.64]",
        ".L_x_2:", "HMMA.16816.F32 R0, R4, R8, R0", "@!P0 BRA `(.L_x_3)",
        "FSEL R0, R0, -INF, P0",
        ".L_x_3:", *SOFTMAX, "@P0 CALL.REL.NOINC `(.L_x_4)", "BRA `(.L_x_0)",
        ".L_x_4:", "EXIT",
    )  # fmt: skip
    loop = main_loop(code)
    assert opcodes(loop) == {"BRA": 4, "LDGSTS": 1, "HMMA": 1, "MUFU": 8, "F2FP": 4, "CALL": 1}
    assert loop.cost == 19 / 8


def test_the_cheapest_inner_loop_is_the_main_one_and_its_waits_succeed():
    wait = "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0"
    code = listing(
        ".L_x_0:", "MOV R0, RZ",
        ".L_x_1:", "FSEL R0, R0, -INF, P0", "FSEL R0, R0, -INF, P0", "NOP", *SOFTMAX, "@P0 BRA `(.L_x_1)",
        ".L_x_2:", wait, "@!P0 BRA `(.L_x_4)",
        ".L_x_3:", *SOFTMAX, "@P0 BRA `(.L_x_2)",
        *["F2FP.BF16.F32.PACK_AB R0, R0, R1"] * 64, "@P0 BRA `(.L_x_0)", "EXIT",
        ".L_x_4:", wait, "@!P0 BRA `(.L_x_4)", "BRA `(.L_x_3)",
    )  # fmt: skip
    assert opcodes(main_loop(code)) == {"SYNCS": 1, "BRA": 2, "MUFU": 8, "F2FP": 4}
    assert main_loop(listing(*SOFTMAX, "EXIT")) is None


def test_waits_and_their_branches_are_left_out():
    by_line = {
        Line("k", 10, "mbarrier.try_wait.parity.b64"): 900, Line("k", 11, "bra.uni"): 900,
        Line("k", 12, "bra.uni"): 800, Line("k", 12, "add.s32"): 3,
        Line("k", 20, "bra"): 5, Line("other", 11, "bra"): 2,
    }  # fmt: skip
    assert flash_attn_4.without_polling(by_line) == {"add.s32": 3, "bra": 7}


@pytest.mark.slow
@pytest.mark.skipif("FLASH_ATTN_4_PYTHON" not in os.environ, reason="FLASH_ATTN_4_PYTHON is not set")
def test_both_sides_are_checked_and_counted_alike(tmp_path):
    case = Case("9.0", 128, length=256)
    inputs = flash_attn_4.inputs_of(case)
    peer = flash_attn_4.peer_work(case, inputs, tmp_path, recount=False)
    tensor = 256 * 128 * 2
    for work in peer, flash_attn_4.own_work(case, inputs):
        assert (work.bytes_read, work.bytes_written) == (5 * tensor, tensor + 256 * 4)
        assert (work.registers, work.spilt_bytes) == (168, 0)
        assert sum("HGMMA" in each for each in work.loop_listing) == 16
        assert work.main_loop == len(work.loop_listing) / 64
    assert flash_attn_4.peer_work(case, {}, tmp_path, recount=False) == peer

    ptx = tmp_path / case.name / "0.ptx"
    ptx.write_text(ptx.read_text().replace("ex2.approx.ftz.f32", "abs.f32"))
    with pytest.raises(AssertionError, match="wrong"):
        flash_attn_4.peer_work(case, inputs, tmp_path, recount=True)
