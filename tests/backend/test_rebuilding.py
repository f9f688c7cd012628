"""The build cache, and compiles shared between targets."""

import os
import subprocess

import pytest

from ptxwheel.targets import parse_targets
from ptxwheel_build.compile import nvrtc, sharing
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.ptx import read_body
from ptxwheel_build.compile.sources import SourceTree
from ptxwheel_build.compile.toolchain import find_toolchain
from ptxwheel_build.config.kernel_spec import read_kernel
from ptxwheel_build.config.project import DEFAULT_TARGETS
from tests.backend.projects import CHECKOUT, assert_mentions, stored, storing


@pytest.fixture
def built(sample, compiles, assemblies):
    sample.kernel('#include "a.cuh"\n' + storing("N + M"), 'include = ["../common"]\ndefines = { M = 0 }')
    sample.write(
        {
            "kernels/k/a.cuh": '#include "t.inc"',
            "kernels/common/t.inc": "#define N 1",
            "kernels/k/other.cu": storing(9),
        }
    ).bundle()
    assert len(compiles) == 2
    compiles.clear()
    assemblies.clear()
    return sample


def test_an_unchanged_rebuild_runs_no_tool_even_elsewhere(built, compiles, assemblies, tmp_path):
    built.root = built.root.rename(tmp_path / "moved")
    (built.root / "kernels/k/k.cu").touch()
    assert stored(built.bundle()) == 1
    assert compiles == assemblies == []


def test_an_edit_that_keeps_size_and_time_rebuilds_only_what_it_touches(built, compiles):
    header = built.root / "kernels/common/t.inc"
    before = header.stat()
    header.write_text("#define N 2")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stored(built.bundle()) == 2
    assert compiles == [("kernels/k/k.cu", "80")]


@pytest.mark.parametrize(
    ("change", "value"),
    [
        ({"kernels/k/t.inc": "#define N 3"}, 3),
        ({"kernels/k/kernel.toml": 'include = ["../common"]\ndefines = { M = 10 }'}, 11),
        ({"kernels/k/kernel.toml": 'include = ["../common"]\noptions = ["-DM=20"]'}, 21),
    ],
    ids=["a nearer header", "a define", "an option"],
)
def test_nothing_stale_ships(built, change, value):
    assert stored(built.write(change).bundle()) == value


def test_a_deleted_header_is_missed(built):
    assert_mentions(built.write({"kernels/common/t.inc": None}).error(), "kernels/k/a.cuh(1)", "t.inc")


def test_another_toolchain_compiles_again(built, compiles, monkeypatch):
    monkeypatch.setitem(vars(find_toolchain()), "identity", "another release")
    built.bundle()
    assert len(compiles) == 2


def test_an_edited_comment_assembles_nothing(built, compiles, assemblies):
    built.write({"kernels/common/t.inc": "#define N 1 // one"}).bundle()
    assert (len(compiles), assemblies) == (1, [])


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-9] + b"?" * 9]
)
def test_a_damaged_entry_is_a_miss_that_heals(built, build_cache, compiles, damage):
    for path in build_cache.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert stored(built.bundle()) == stored(built.bundle()) == 1
    assert len(compiles) == 2


def test_a_cache_that_cannot_be_written_costs_one_warning(sample, build_cache, capsys):
    build_cache.write_text("a file in the way")
    assert stored(sample.kernel(storing(4)).bundle()) == 4
    assert capsys.readouterr().err.count("cannot write to the build cache") == 1


def test_a_killed_assembler_is_not_remembered(sample, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, -9, b""))
        assert_mentions(sample.kernel().error(), "status -9")
    assert sample.bundle().info("8.0", "k").ptx_version == (7, 0)


def test_trimming_drops_what_was_used_longest_ago(tmp_path):
    cache = BuildCache(tmp_path)
    (tmp_path / "not ours").write_bytes(bytes(9000))
    for name in "abc":
        cache.get(name, lambda: os.urandom(1000))
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    kept = cache.get("a", bytes)
    cache.trim(1500)
    assert [cache.get(name, bytes) for name in "abc"] == [kept, b"", b""]
    assert len(kept) == 1000
    assert (tmp_path / "not ours").exists()


def groups(sample, text, archs="8.0 8.6 8.9 9.0 9.0a", options=()):
    kernel = read_kernel(sample.kernel(text).root / "kernels/k")
    sources = SourceTree(sample.root, kernel).sources(kernel.modules[0].source)
    found = sharing.share_compiles(sources, options, parse_targets(archs))
    return " | ".join(" ".join(map(str, group)) for group in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#include <cstdint>\n#ifdef __CUDA_ARCH__\n// __CUDA_ARCH__ is set", "8.0 8.6 8.9 9.0 9.0a"),
        ("#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ >= 890) // Ada", "8.0 8.6 | 8.9 9.0 9.0a"),
        ("#if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ > 890", "8.0 8.9 | 8.6 | 9.0 9.0a"),
    ],
)
def test_targets_that_read_the_same_source_share_a_compile(sample, text, expected):
    assert groups(sample, text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "int arch = __CUDA_ARCH__;",
        "#if __CUDA_ARCH__ >= 800 + 60",
        "#if __CUDA_ARCH__ >= 800 \\\n + 60",
        "#if __CUDA_ARCH__ >= 800 /* */ + 60 /* */",
        "#if 100 + __CUDA_ARCH__ >= 960",
        "#if __CUDA_ARCH__ >= MINIMUM",
        "#ifdef __CUDA_ARCH_FEAT_SM90_ALL",
        "#define ARCH(x) __CUDA_##x",
        "#include <cuda_bf16.h>",
        "#include <type_traits>",
        "#include HEADER",
        "int m = __vimax3_s32(a, b, c);",
    ],
)
def test_any_other_dependence_on_the_target_compiles_for_each(sample, text):
    assert groups(sample, text) == "8.0 | 8.6 | 8.9 | 9.0 | 9.0a"


def test_defines_generations_and_suffixes_split_groups(sample):
    assert groups(sample, "", "8.0 8.6", ["-DARCH=__CUDA_ARCH__"]) == "8.0 | 8.6"
    assert (
        groups(sample, "", "6.1 7.0 7.5 9.0 10.0a 12.0 12.0f") == "6.1 | 7.0 7.5 | 9.0 | 10.0a | 12.0 12.0f"
    )


def test_each_distinct_body_is_compiled_and_fully_assembled_once(sample, compiles, assemblies):
    sample.kernel("#if __CUDA_ARCH__ >= 890\n#define N 2\n#else\n#define N 1\n#endif\n" + storing("N"))
    bundle = sample.bundle(archs="7.5 8.0 8.6 8.9 9.0")
    assert [stored(bundle, target=target) for target in bundle.targets] == [1, 1, 1, 2, 2]
    assert sorted(arch for _, arch in compiles) == ["75", "80", "89"]
    assert sorted(assemblies) == [f"compute_{n}" for n in (75, 80, 86, 89, 90)] + ["sm_75", "sm_89"]


@pytest.mark.parametrize("name", ["merge", "append", "decode_bf16_64"])
def test_a_shared_compile_is_what_the_last_target_would_get_by_itself(build_cache, name):
    kernel = read_kernel(CHECKOUT / "kernels/fattn")
    (module,) = (module for module in kernel.modules_for("8.0") if module.name == name)
    sources = SourceTree(CHECKOUT, kernel).sources(module.source)
    options = [f"-D{define}={value}" for define, value in module.defines.items()]
    targets = [target for target in DEFAULT_TARGETS if target in module.targets]
    shared = [group for group in sharing.share_compiles(sources, options, targets) if len(group) > 1]
    assert len(shared) >= 2
    for group in shared:
        first, last = (
            read_body(
                nvrtc.compile_ptx(find_toolchain(), BuildCache(build_cache), sources, options, target).ptx
            )
            for target in (group[0], group[-1])
        )
        assert first == last
