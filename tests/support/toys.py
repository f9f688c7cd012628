"""A tiny installed kernel, "toy", made from PTX that needs no compiler."""

import json

from ptxwheel.bundle import Constant, FunctionInfo, ModuleInfo
from ptxwheel.bundle.writer import ShippedModule, write_bundle
from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.signatures import signatures
from ptxwheel.targets import first_ptx_version, parse_targets

TARGETS = "7.5 8.0 9.0a 10.0"


def storing(value, prologue="", directives=""):
    """The body of a module whose kernel `put` stores one value."""
    return f"""\
.address_size 64
.visible .entry put(.param .u64 destination) {directives}
{{
    .reg .b32 %value;
    .reg .b64 %address;
    {prologue}
    ld.param.u64 %address, [destination];
    mov.s32 %value, {value};
    st.u32 [%address], %value;
    ret;
}}
"""


def module(name, body, only_on=None, **fields):
    """A module for `install`. `fields` are those of `ModuleInfo`."""
    functions = {
        symbol: FunctionInfo(symbol, each, 8) for symbol, each in signatures(PtxModule(body)).items()
    }
    return ModuleInfo(name, "", (6, 0), functions=functions)._replace(**fields), body, only_on


MODULES = (
    module("store", storing("PTXWHEEL_CONSTANT_VALUE"), constants={"VALUE": Constant(7)}),
    module("other", storing(1234)),
    module(
        "hopper",
        storing(90, "setmaxnreg.dec.sync.aligned.u32 24;", ".maxntid 384, 1, 1 .minnctapersm 1"),
        only_on="9.0a",
        whole_program=True,
    ),
)


def bundle_bytes(modules=MODULES, targets=TARGETS, release="1.0", interface=None):
    entries = [
        ShippedModule(
            target, info._replace(ptx_version=max(info.ptx_version, first_ptx_version(target))), body
        )
        for target in parse_targets(targets)
        for info, body, only_on in modules
        if only_on in (None, str(target))
    ]
    return write_bundle(
        entries, kernel="toy", package="toys", distribution="toys", release=release, interface=interface
    )


def install(site, *arguments, **keywords):
    """Put the kernel in a folder of `sys.path`, in place of any earlier one. Returns its bundle's path."""
    path = site / "toys" / "_ptx" / "toy.ptxb"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bundle_bytes(*arguments, **keywords))
    (site / "toys.ptxwheel.json").write_text(json.dumps({"package": "toys", "bundles": "toys/_ptx"}))
    return path
