"""A `setmaxnreg` kernel that starts with too few registers would hang, so it is never used."""

import os
import shlex

import pytest

import ptxwheel
from ptxwheel.devices.cuda import loading
from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.register_trades import needed_at_entry
from tests.support import toys
from tests.support.fake_driver import FakeDriver, find_ptxas
from tests.support.loading import load

TRADE = """
    .reg .pred %producer;
    mov.u32 %value, %tid.x;
    setp.lt.u32 %producer, %value, 128;
    @%producer setmaxnreg.dec.sync.aligned.u32 40;
    @!%producer setmaxnreg.inc.sync.aligned.u32 232;
"""


@pytest.fixture(autouse=True)
def trader(site):
    body = toys.storing(1, TRADE, ".maxntid 384, 1, 1 .minnctapersm 1")
    info, *rest = toys.module("trader", body, whole_program=True)
    functions = {"put": info.functions["put"]._replace(registers=168)}
    toys.install(site, [(info._replace(functions=functions), *rest)], "9.0a 10.0a")


def stingy_ptxas(folder, directive=".maxnreg 160"):
    """The real ptxas, made to misjudge the launch bounds."""
    path = folder / "stingy"
    path.write_text(f"""#!/bin/sh
for word; do
  if grep -qs minnctapersm -- "$word"; then
    text=$(sed 's/.minnctapersm 1/{directive}/' "$word") && echo "$text" > "$word"
  fi
done
exec {shlex.quote(find_ptxas())} "$@"
""")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("bounds", "raised", "lowered", "needed"),
    [
        (".maxntid 384, 1, 1 .minnctapersm 1", 240, 24, 168),
        (".maxntid 512, 1, 1 .minnctapersm 1", 160, 32, 128),
        (".maxntid 128, 2 .minnctapersm 1", 232, 40, 136),
        (".reqntid 384 .maxnreg 120", 232, 40, 104),
        (".maxntid 384, 1, 1", 232, 40, None),
    ],
)
def test_what_a_trade_needs(bounds, raised, lowered, needed):
    body = toys.storing(1, TRADE.replace("232", str(raised)).replace(" 40", f" {lowered}"), bounds)
    assert needed_at_entry(PtxModule(body)).get("put") == needed


@pytest.mark.parametrize("arch", ["9.0", "10.0"])
def test_such_an_assembler_is_passed_over(tmp_path, monkeypatch, cache, arch):
    monkeypatch.setenv("PTXWHEEL_PTXAS", str(stingy_ptxas(tmp_path)))
    with pytest.raises(ptxwheel.AssemblyError, match=r"gives put 160 registers.* fewer than 168"):
        load("trader", arch)
    monkeypatch.setenv("PTXWHEEL_PTXAS", f"{tmp_path / 'stingy'}:{find_ptxas()}")
    assert [load("trader", arch).origin for _ in range(2)] == ["jit", "cache"]


def test_a_cubin_whose_registers_cannot_be_read_is_not_trusted(tmp_path, monkeypatch):
    other_form = tmp_path / "other_form"
    other_form.write_text(f"""#!/bin/sh
{shlex.quote(find_ptxas())} "$@" || exit
[ $# -gt 1 ] || exit 0
for cubin; do :; done
LC_ALL=C sed 's/[.]nv[.]info/.nv.news/' "$cubin" > "$0.cubin" && cat "$0.cubin" > "$cubin"
""")
    other_form.chmod(0o755)
    monkeypatch.setenv("PTXWHEEL_PTXAS", str(other_form))
    with pytest.raises(ptxwheel.AssemblyError, match="cubin has an unknown form"):
        load("trader", "9.0")


def test_an_assembler_that_ignores_the_trade_is_only_slow(tmp_path, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_PTXAS", str(stingy_ptxas(tmp_path, directive="")))
    assert [load("trader", "9.0").origin for _ in range(2)] == ["jit", "cache"]


def test_such_a_cubin_in_the_cache_is_replaced(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PTXWHEEL_PTXAS", str(stingy_ptxas(tmp_path)))
        patch.setattr(loading, "why_it_would_hang", lambda *_: None)
        load("trader", "9.0")
    assert [load("trader", "9.0").origin for _ in range(2)] == ["jit", "cache"]


def load_in_driver(stingy):
    os.environ["PTXWHEEL_ASSEMBLER"] = "driver"
    assert ptxwheel.load_kernel("toy").module("trader").origin == "driver"
    os.environ["FAKE_CUDA_PTXAS"] = stingy
    with pytest.raises(ptxwheel.AssemblyError, match="driver: it gives put 160 registers"):
        ptxwheel.load_kernel("toy", device=1).module("trader")


def test_the_driver_s_own_compiler_is_checked_too(tmp_path):
    FakeDriver(tmp_path, devices=["9.0", "9.0"]).run(load_in_driver, str(stingy_ptxas(tmp_path)))
