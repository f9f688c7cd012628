import itertools
import json
import lzma
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptxwheel import load_kernel
from ptxwheel.bundle import (
    Bundle,
    Constant,
    FunctionInfo,
    ModuleInfo,
    compact,
    packing,
    parts,
    read_bundle,
    writer,
)
from ptxwheel.bundle import reader as format_
from ptxwheel.bundle.atomic import write_atomically
from ptxwheel.bundle.writer import ShippedModule, write_bundle
from ptxwheel.errors import ArgumentError, BundleError
from ptxwheel.ptx.signatures import Parameter
from ptxwheel.targets import Target
from tests.support import toys
from tests.support.frozen_bundle import frozen
from tests.support.projects import CHECKOUT
from tests.support.strategies import seeded, targets

AMPERE, HOPPER = Target(8, 0), Target(9, 0, "a")

names = st.text(min_size=1, max_size=8)
counts = st.integers(0, 2**31 - 1)
int32 = st.integers(-(2**31), 2**31 - 1)
parameters = st.builds(Parameter, st.sampled_from(["integer", "float", "struct"]), counts, counts, counts)
infos = st.builds(
    ModuleInfo,
    name=names,
    digest=st.just(""),
    ptx_version=st.tuples(st.integers(6, 9), st.integers(0, 9)),
    whole_program=st.booleans(),
    assembler_options=st.lists(names, max_size=2).map(tuple),
    constants=st.dictionaries(
        names, st.builds(Constant, int32, st.none() | st.tuples(int32, int32), st.booleans()), max_size=2
    ),
    exports=st.dictionaries(names, st.integers(-(2**63), 2**63 - 1), max_size=2),
    functions=st.dictionaries(
        names,
        st.builds(FunctionInfo, names, st.lists(parameters, max_size=2).map(tuple), counts, counts, counts),
        max_size=2,
    ),
    ptx_bytes=st.just(0),
    measured_on=names,
    int64_type=names,
    constant_ids=st.dictionaries(names, counts, max_size=2),
)
bodies = st.lists(
    st.sampled_from([*"ac \n{};019_%\0\5õ", "%r", "%rd", "%f", "%b", "$L__BB", "$L__BB0_", "99999"]),
    max_size=30,
)
entries = st.builds(ShippedModule, targets(), infos, bodies.map("".join), st.sampled_from("xy"))


def written(entries):
    return write_bundle(entries, kernel="k", package="p", distribution="d", release="1")


def read_everything(data):
    bundle = Bundle(data, "some.ptxb")
    return [
        (bundle.kernel, bundle.release, target, info, bundle.ptx(target, name))
        for target in bundle.targets
        for name, info in bundle.modules(target).items()
    ]


@seeded
@given(st.lists(entries, min_size=1, max_size=4, unique_by=lambda entry: (entry.target, entry.info.name)))
def test_what_is_written_is_read(entries):
    bundle = Bundle(written(entries), "k.ptxb")
    assert set(bundle.targets) == {entry.target for entry in entries if not entry.is_addon}
    assert set(bundle.addon_targets) == {entry.target for entry in entries if entry.is_addon}
    for target, info, body, *_ in entries:
        assert bundle.info(target, info.name)._replace(digest="", ptx_bytes=0) == info
        assert bundle.ptx(target, info.name) == packing.with_header(body, info.ptx_version, target)


@seeded
@given(st.data())
def test_a_changed_byte_is_an_error_or_changes_nothing(data):
    damaged = bytearray(frozen())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        contents = read_everything(bytes(damaged))
    except BundleError as error:
        assert "some.ptxb" in str(error)
    else:
        assert contents == read_everything(frozen())


@seeded
@given(st.data())
def test_a_manifest_of_the_wrong_shape_is_our_error(data):
    record = ModuleInfo("m", "", (7, 0)).to_json() | {"body": [0, 0, 1]}
    key = data.draw(st.sampled_from(["name", "ptx_version", "constants", "functions", "exports", "body"]))
    record[key] = data.draw(st.recursive(st.none() | st.integers() | names, st.lists, max_leaves=4))
    with pytest.raises(BundleError, match="damaged"):
        read_everything(forged(record, {}))


def forged(record, index):
    manifest = zlib.compress(json.dumps([record]).encode())
    usual = dict.fromkeys(["kernel", "package", "distribution", "release", "interface"], "x")
    usual |= {"blocks": [], "manifests": {"8.0": [0, len(manifest)]}}
    packed = zlib.compress(json.dumps(usual | index).encode())
    header = format_.HEADER.pack(format_.MAGIC, 1, len(packed), format_.HEADER.size + len(packed + manifest))
    return header + packed + manifest


@pytest.mark.parametrize(
    ("record", "index"),
    [
        ({}, {"release": None}),
        ({}, {"sources": []}),
        ({}, {"sources": {"root": ".", "files": None, "folders": {}}}),
        ({"digest": None}, {}),
        ({"ptx_version": [None, 0]}, {}),
        ({"assembler_options": [[]]}, {}),
        ({"functions": {"k": ["k", [["integer", None, 4, 0]], 0, 0, 0]}}, {}),
        ({"functions": {"k": ["k", [], 0, 0, 0, [], []]}}, {}),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_before_it_is_used(record, index):
    sound = ModuleInfo("m", "", (7, 0)).to_json() | {"body": [0, 0, 1]}
    assert Bundle(forged(sound, {}), "").info("8.0", "m").name == "m"
    with pytest.raises(BundleError, match=f"damaged.*'{next(iter(record | index))}' is missing or malformed"):
        Bundle(forged(sound | record, index), "").info("8.0", "m")


@pytest.mark.parametrize("size", [0, 7, 24, 100, -1])
def test_a_file_cut_short(size):
    with pytest.raises(BundleError, match=r"damaged.*Reinstall"):
        Bundle(frozen()[:size], "some.ptxb")


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(BundleError, match=r"format 4.*Upgrade ptxwheel"):
        Bundle(frozen()[:8] + b"\4" + frozen()[9:], "some.ptxb")


def test_fields_that_a_later_release_adds_are_ignored():
    info = Bundle(frozen(), "").info("8.0", "scale")
    record = json.loads(json.dumps(info.to_json())) | {"novelty": 1}
    for value in [*record["constants"].values(), *record["functions"].values()]:
        value.append("novelty")
    assert ModuleInfo.from_json(record) == info


def test_a_body_is_stored_once_and_a_load_unpacks_one_block(monkeypatch):
    bodies = {family: "".join(f"{family}{i * i};\n" for i in range(5000)) for family in "ab"}
    modules = [
        ShippedModule(AMPERE, ModuleInfo(name, "", (7, 0)), body, name) for name, body in bodies.items()
    ]
    data = written(modules + [entry._replace(target=HOPPER) for entry in modules])
    assert len(data) < len(written(modules)) + 400

    unpacked = []
    real = packing.unpack
    monkeypatch.setattr(packing, "unpack", lambda *place: unpacked.append(real(*place)) or unpacked[-1])
    assert Bundle(data, "").ptx(HOPPER, "b").endswith(bodies["b"])
    assert [(b"a49;" in block, b"b49;" in block) for block in unpacked] == [(False, True)]


def test_a_module_may_be_larger_than_a_block(monkeypatch):
    monkeypatch.setattr(writer, "_BLOCK_BYTES", 4000)
    monkeypatch.setattr(format_, "MAX_BLOCK_BYTES", 20_000)
    body = "".join(f".entry k{n}()\n{{\n// {str(n) * 1000}\nret;\n}}\n" for n in range(40))
    module = [ShippedModule(AMPERE, ModuleInfo("m", "", (7, 0)), body)]
    assert Bundle(written(module), "").ptx(AMPERE, "m").endswith(body) and len(body) > 60_000
    monkeypatch.setattr(format_, "MAX_MODULE_BYTES", 60_000)
    with pytest.raises(BundleError, match=r"Module 'm' takes.*Split it"):
        written(module)


def test_a_real_module_takes_far_less_room_than_under_xz_alone():
    body = (
        read_bundle(CHECKOUT / "src/ptxwheel/_ptx/fattn.ptxb").ptx("8.0", "prefill_f16_128").split("\n", 2)[2]
    )
    data = written([ShippedModule(AMPERE, ModuleInfo("m", "", (7, 0)), body)])
    assert Bundle(data, "").ptx(AMPERE, "m").endswith(body)
    assert len(data) < 0.6 * len(lzma.compress(body.encode()))


@pytest.mark.parametrize(
    "numbers", ["", "[]", "[[0],[]]", "[[1],[1]]", "[[0,0],[1,1]]", "[[0],[1e99]]", "[[0],[9999999999]]", "7"]
)
def test_damaged_numbers_of_a_compact_module(monkeypatch, numbers):
    digest = packing.digest(packing.with_header("%r1", (7, 0), AMPERE))
    record = ModuleInfo("m", digest, (7, 0)).to_json() | {"body": [0, 0, 1], "compact": True}
    bundle = Bundle(forged(record, {"blocks": [[0, 0]]}), "")

    def store(kind):
        stored = f"%r\5\0[{'[[],[]],' * 4}{kind},[[],[]]]"
        monkeypatch.setattr(packing, "unpack", lambda *_: stored.encode())

    store("[[0],[1]]")
    assert bundle.ptx(AMPERE, "m").endswith("%r1")
    store(numbers)
    with pytest.raises(BundleError, match="damaged"):
        bundle.ptx(AMPERE, "m")


def test_any_changed_byte_of_an_unpacked_block_is_an_error_or_changes_nothing(monkeypatch):
    """A load stops unpacking before xz's own checksum."""
    switched = ".reg .pred %p<2>; setp.eq.s32 %p1, PTXWHEEL_CONSTANT_ON, 0; @%p1 bra END; trap; END:"
    module = toys.module("m", toys.storing(1, switched), constants={"ON": Constant(0, (0, 1))})
    bundle, real = Bundle(toys.bundle_bytes([module], "8.0"), ""), packing.unpack

    def read():
        return [bundle.live_ptx(AMPERE, bundle.info(AMPERE, "m"), {"ON": on}, "") for on in (0, 1)]

    sound, refused = read(), 0
    assert ["trap" in text for text in sound] == [False, True]
    for place, change in itertools.product(range(600), (1, 0x80, 0xFF)):

        def damaged(*arguments, place=place, change=change):
            block = bytearray(real(*arguments))
            block[place % len(block)] ^= change
            return bytes(block)

        monkeypatch.setattr(packing, "unpack", damaged)
        try:
            assert read() == sound
        except BundleError:
            refused += 1
    assert refused > 1700


def test_a_wheel_of_the_first_release_still_loads(tmp_path, monkeypatch):
    (tmp_path / "old/_ptx").mkdir(parents=True)
    (tmp_path / "old/_ptx/frozen.ptxb").write_bytes(frozen())
    (tmp_path / "old.ptxwheel.json").write_text('{"package": "old", "bundles": "old/_ptx"}\n')
    monkeypatch.syspath_prepend(tmp_path)

    kernel = load_kernel("frozen", arch="9.0")
    assert (kernel.target, kernel.modules) == ("9.0a", ("scale",))
    info = kernel.info("scale")
    assert info.exports == {"threads": 64}
    assert info.constants == {"NEGATE": Constant(0, (0, 1), True)}
    assert info.function("scale<float>").parameters == (
        Parameter("integer", 8, 8, 0),
        Parameter("float", 4, 4, 8),
    )
    assert kernel.ptx("scale", NEGATE=True).startswith(".version 8.0\n.target sm_90a\n")
    assert kernel.module("scale", NEGATE=True).cubin.startswith(b"\x7fELF")
    with pytest.raises(ArgumentError, match="one of 0, 1"):
        kernel.ptx("scale", NEGATE=2)


@pytest.mark.parametrize(
    "option", ["-arch=sm_90", "--options-file=x", "--version", "-O2 -e k", "--maxrregcount"]
)
def test_a_wheel_built_with_an_unknown_assembler_option_is_refused_by_name(option):
    ModuleInfo(
        "m", "", (7, 0), assembler_options=("-O2", "-dlcm=cg", "--opt-level", "3")
    ).check_assembler_options()
    with pytest.raises(BundleError, match=f"assembler option {option}, .*build the wheel again"):
        ModuleInfo("m", "", (7, 0), assembler_options=("-lineinfo", option)).check_assembler_options()


def test_an_atomic_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def refuse(status):
        raise OSError(f"{status.st_size} bytes")

    write_atomically(tmp_path / "file", b"old")
    with pytest.raises(OSError, match="5 bytes"):
        write_atomically(tmp_path / "file", b"newer", check=refuse)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_each_stored_form_is_the_documented_one():
    body = "@%p7 add.s32 %r12, %r10, %r12;\nbra $L__BB2_3;\n@%p7 add.s32 %r0, %r10, %r010;\nbra $L__BB2_3;"
    lines = b"@%p\xf5 add.s32 %r\xf8, %r\xf8, %r\xf8;\nbra $L__BB\xfb_\xfc;\n"
    lines += b"@%p\xf5 add.s32 %r\xf8, %r\xf8, %r010;\xff"
    predicates, words = [b"\0\1", b"\x0e"], [b"\0\0\2\0\3", b"\x18\3\x13"]
    labels = [b"\0\1", b"\4", b"\0\1", b"\6"]
    part = b"\xff".join([b"", b"[]", b"\0\1\2\1", *predicates, *[b""] * 4, *words, *[b""] * 4, *labels])
    assert parts.encode([parts.Part(body.encode())]) == [lines, part]
    assert parts.Decoder(lines + part).part(len(lines), len(part)).original() == body

    in_format_2 = (
        "@%p\1 add.s32 %r\5, %r\5, %r\5;\0[[[0],[7]],[[],[]],[[],[]],[[],[]],[[0,0,2],[12,-2]],[[],[]]]"
    )
    assert compact.decode(in_format_2) == body.partition("\n")[0]


def test_a_templates_instances_take_little_more_room_than_one():
    def instance(number):
        name = f"_Z9normaliseILi{number}EEvPKf"
        steps = (f"ld.param.u32 %r{n * 7 % 999}, [{name}_param_0]; $L__BB{number}_{n}:\n" for n in range(999))
        return f".entry {name}(.param .u32 {name}_param_0)\n{{\n{''.join(steps)}}}\n"

    def size(count):
        body = "".join(map(instance, range(count)))
        data = written([ShippedModule(AMPERE, ModuleInfo("m", "", (7, 0)), body)])
        assert Bundle(data, "").ptx(AMPERE, "m").endswith(body)
        return len(data)

    assert size(41) - size(1) < 40 * 50


@pytest.mark.parametrize(("stored", "symbol"), [("long", "l"), ("long long", "x"), (None, "x")])
def test_int64_names_the_instance_for_the_type_that_the_bundle_states(stored, symbol):
    functions = {"k<long>": ["l", [], 0, 0, 0], "k<long long>": ["x", [], 0, 0, 0]}
    record = ModuleInfo("m", "", (7, 0)).to_json() | {"functions": functions, "body": [0, 0, 1]}
    info = Bundle(forged(record | {"int64_type": stored}, {}), "").info("8.0", "m")
    assert info.function("k<int64_t>").symbol == symbol
