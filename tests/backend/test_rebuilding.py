"""The build cache, and compiles shared between targets."""

import os
import subprocess

import pytest

from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.nvrtc import Nvrtc
from ptxwheel_build.compile.toolchain import find_toolchain, own_headers
from ptxwheel_build.config.project import DEFAULT_TARGETS
from tests.support.projects import assert_mentions, stored, storing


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


def test_an_unchanged_rebuild_runs_no_tool_even_elsewhere(built, compiles, assemblies, tmp_path, monkeypatch):
    monkeypatch.delattr(Nvrtc, "preprocess")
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


def test_an_upgrade_compiles_again_only_for_a_header_that_was_read(built, compiles, monkeypatch):
    monkeypatch.setitem(own_headers(), "complex", "edited")
    built.bundle()
    assert compiles == []
    monkeypatch.setitem(own_headers(), "math.h", "edited")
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


def leaders(sample, compiles, text, archs="8.0 8.6 8.9 9.0 9.0a", toml=None):
    """The targets that get a compile of their own."""
    compiles.clear()
    sample.kernel(f"{text}\n__global__ void k() {{}}", toml).bundle(archs=archs, jobs="1")
    return " ".join(arch for _, arch in compiles)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#include <cstdint>\n#ifdef __CUDA_ARCH__\n// __CUDA_ARCH__ is set\n#endif", "80"),
        ("#if 0\nconstexpr int arch = __CUDA_ARCH__;\n#endif", "80"),
        ("#if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ > 890\nstruct A;\n#endif", "80 86"),
        ("#if 100 + __CUDA_ARCH__ >= 900 /* */ \\\n + 90\nstruct A;\n#endif", "80 89"),
        ("#ifdef __CUDA_ARCH_FEAT_SM90_ALL\nstruct A;\n#endif", "80 90a"),
        ("#define JOIN(a, b) a##b\nstatic_assert(JOIN(__CU, DA_ARCH__));", "80 86 89 90"),
        ("__device__ int f(int a) { return __vimax3_s32(a, 1, 2); }", "80 86 89 90 90a"),
        ('__device__ void f(int* p) { _Pragma("unroll __CUDA_ARCH__") while (*p) ++p; }', "80 86 89 90 90a"),
    ],
)
def test_targets_share_a_compile_where_the_compiler_reads_the_same(sample, compiles, text, expected):
    assert leaders(sample, compiles, text) == expected


def test_defines_generations_and_suffixes_split_groups(sample, compiles):
    assert leaders(sample, compiles, "static_assert(A);", "8.0 8.6", "defines.A = '__CUDA_ARCH__'") == "80 86"
    assert leaders(sample, compiles, "", "6.1 7.0 7.5 9.0 10.0a 12.0 12.0f") == "61 70 90"
    assert leaders(sample, compiles, "", "10.0a 12.0 12.0f") == "100a 120"


def test_a_header_that_the_compiler_does_not_read_is_no_dependency(sample, compiles):
    sample.kernel('#if 0\n#include "a.h"\n#endif\n' + storing(1))
    for text in ("one", "another"):
        sample.write({"kernels/k/a.h": text}).bundle()
    assert len(compiles) == 1


def test_a_header_that_is_only_asked_after_is_a_dependency(sample):
    sample.kernel(
        '#define H "a.h"\n#if __has_include(H)\n#define N 2\n#else\n#define N 1\n#endif\n' + storing("N")
    )
    assert [stored(sample.bundle()), stored(sample.write({"kernels/k/a.h": ""}).bundle())] == [1, 2]


def test_an_edit_during_a_build_is_not_cached_under_the_old_text(sample, monkeypatch):
    real = Nvrtc.compile

    def edit_first(*arguments):
        sample.write({"kernels/k/a.h": "#define N 2"})
        return real(*arguments)

    sample.kernel('#include "a.h"\n' + storing("N")).write({"kernels/k/a.h": "#define N 1"})
    monkeypatch.setattr(Nvrtc, "compile", edit_first)
    assert [stored(sample.bundle()), stored(sample.bundle())] == [1, 2]


def test_each_distinct_body_is_compiled_and_fully_assembled_once(sample, compiles, assemblies):
    sample.kernel("#if __CUDA_ARCH__ >= 890\n#define N 2\n#else\n#define N 1\n#endif\n" + storing("N"))
    bundle = sample.bundle(archs="7.5 8.0 8.6 8.9 9.0")
    assert [stored(bundle, target=target) for target in bundle.targets] == [1, 1, 1, 2, 2]
    assert sorted(arch for _, arch in compiles) == ["75", "80", "89"]
    assert sorted(assemblies) == [f"compute_{n}" for n in (75, 86, 89, 90)] + ["sm_75", "sm_89"]


def test_a_shared_compile_is_what_the_last_target_would_get_by_itself(sample, compiles):
    sample.kernel("""
        __global__ void k(float* p, int* counter, int n) {
          __shared__ float tile[128];
          tile[threadIdx.x] = expf(p[threadIdx.x]) / n;
          __syncthreads();
          for (int i = 0; i < n; ++i) p[i] += __shfl_xor_sync(~0u, tile[i], 1) + atomicAdd(counter, 1);
        }
    """)
    shared = sample.bundle(archs=" ".join(map(str, DEFAULT_TARGETS)))
    assert len(compiles) == 3
    for last in ("6.1", "7.5", "9.0a"):
        assert shared.ptx(last, "k") == sample.bundle(archs=last).ptx(last, "k")
