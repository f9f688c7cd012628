"""Version floors, and what only the assembler can tell."""

import subprocess

import pytest

from ptxwheel.bundle import read_wheel
from ptxwheel.targets import PTX_RELEASES, format_version
from ptxwheel_build.compile.toolchain import find_toolchain
from ptxwheel_build.config.project import DEFAULT_TARGETS
from tests.support.projects import PYPROJECT, assert_mentions

WGMMA = '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }'
SPILLING = """
#include <ptxwheel.cuh>
__global__ void __launch_bounds__(1024, 2) k(volatile float* p) {
  if (!PTXWHEEL_CONSTANT(BUSY)) return;
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = p[i];
  for (int i = 0; i < 64; ++i) p[i] = held[63 - i];
}
"""


def assembles(ptx, target, tmp_path):
    (tmp_path / "m.ptx").write_text(ptx)
    command = [find_toolchain().ptxas, f"-arch={target.sm}", "m.ptx"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_each_target_gets_its_floor_and_assembles_there(sample, tmp_path):
    bundle = sample.kernel().write({"arch_matrix.toml": None}).bundle()
    floors = [format_version(bundle.info(target, "k").ptx_version) for target in DEFAULT_TARGETS]
    assert " ".join(floors) == "6.0 6.0 6.0 6.0 6.3 7.0 7.1 7.8 7.8 8.0 8.6 8.7"
    for target, floor in zip(DEFAULT_TARGETS, floors, strict=True):
        assert bundle.ptx(target, "k").startswith(f".version {floor}\n.target {target.sm}\n")
        assert assembles(bundle.ptx(target, "k"), target, tmp_path)


def test_family_targets(sample):
    bundle = sample.kernel().bundle(archs="10.0f;10.0a;12.0")
    assert [bundle.oldest_cuda(target) for target in ("10.0f", "10.0a", "12.0")] == [
        (12, 9),
        (12, 8),
        (12, 8),
    ]


def test_an_instruction_raises_the_floor_no_further_than_it_must(sample, tmp_path):
    sample.kernel(
        '__global__ void k(int* p) { asm("ld.global.L2::128B.s32 %0, [%1];" : "=r"(*p) : "l"(p)); }'
    )
    bundle = sample.bundle(archs="8.0;8.6;9.0")
    assert [bundle.info(target, "k").ptx_version for target in bundle.targets] == [(7, 4), (7, 4), (7, 8)]
    older = format_version(max(version for version in PTX_RELEASES if version < (7, 4)))
    assert not assembles(bundle.ptx("8.0", "k").replace("7.4", older, 1), bundle.targets[0], tmp_path)


def test_a_partly_used_wide_load_does_not_raise_the_floor(sample):
    sample.kernel("""
        struct alignas(8) Mixed { char c; int i; };
        __global__ void k(const Mixed* __restrict__ in, int* out) { const Mixed m = *in; *out = m.c + m.i; }
    """)
    assert sample.bundle().info("8.0", "k").ptx_version == (7, 0)


@pytest.mark.parametrize("archs", ["9.0", "9.0;9.0a", "9.0a;10.0"])
def test_wgmma_on_a_plain_target_fails_the_build(sample, archs):
    error = sample.kernel(WGMMA).error(archs=archs)
    assert_mentions(
        error, "k/k (kernels/k/k.cu) does not assemble", "wgmma.fence", "not supported on .target"
    )


def test_an_instruction_that_later_targets_dropped_fails_the_build(sample):
    sample.kernel('__global__ void k(int* p) { asm("shfl.bfly.b32 %0, %0, 1, 31;" : "+r"(*p)); }')
    assert sample.bundle(archs="6.0").targets
    assert_mentions(sample.error(archs="6.0;8.0"), "target 8.0", "shfl")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "extern __device__ int elsewhere(); __global__ void k(int* p) { *p = elsewhere(); }",
            "Unresolved extern",
        ),
        ("__global__ void k(int i) { __shared__ volatile int s[20000]; s[i] = 1; }", "too much shared data"),
    ],
)
def test_what_only_a_full_assembly_finds(sample, source, message):
    assert_mentions(sample.kernel(source).error(), "does not assemble for target 8.0", message)


def test_resources_are_recorded(sample):
    source = (
        "__global__ void k(int i) { __shared__ volatile int s[100]; s[i] = 1; }\n__global__ void idle() {}"
    )
    info = sample.kernel(source).bundle(archs="8.0;9.0").info("9.0", "k")
    assert (info.function("k").shared_bytes, info.function("idle").shared_bytes) == (400, 0)
    assert 0 < info.function("k").registers < 32
    assert (info.measured_on, info.whole_program) == ("8.0", False)


def test_spills_are_recorded_and_warned_of(sample, capsys):
    info = sample.kernel(SPILLING, "constants = { BUSY = true }").bundle().info("8.0", "k")
    spilt = info.function("k").spill_bytes
    assert spilt > 100
    assert f"warning: k/k on 8.0: k spills {spilt} bytes (32 registers)" in capsys.readouterr().err


def test_constants_are_also_checked_switched_on(sample, capsys):
    info = sample.kernel(SPILLING, "constants = { BUSY = false }").bundle().info("8.0", "k")
    assert info.function("k").spill_bytes == 0
    assert "with every constant on: k spills" in capsys.readouterr().err


def test_a_project_may_leave_the_spill_report_to_the_builds_that_ask(sample, assemblies, capsys, monkeypatch):
    sample.kernel(SPILLING, "constants = { BUSY = true }")
    sample.write({"pyproject.toml": f"{PYPROJECT}spill-report = false"})
    (unmeasured,) = read_wheel(sample.hook("build_wheel"))
    info, printed = unmeasured.info("8.0", "k"), capsys.readouterr()
    assert (info.measured_on, *info.function("k")[2:5]) == ("", None, None, None)
    assert assemblies == ["compute_80"] and "not measured" in printed.out + printed.err
    monkeypatch.setenv("PTXWHEEL_SPILL_REPORT", "on")
    measured = sample.bundle()
    assert measured.info("8.0", "k").function("k").spill_bytes > 100
    assert measured.ptx("8.0", "k") == unmeasured.ptx("8.0", "k")


def test_invalid_ptx_fails_the_build_without_the_spill_report_too(sample):
    assert_mentions(sample.kernel(WGMMA).error(**{"spill-report": "off"}), "not supported on .target")


def test_only_the_oldest_and_newest_plain_targets_are_checked_unless_one_fails(sample, assemblies):
    sample.kernel().bundle(archs="8.0 8.6 8.9 9.0 9.0a 12.0 12.0a", **{"spill-report": "off"})
    assert sorted(assemblies) == ["compute_120", "compute_120a", "compute_80"]


@pytest.mark.parametrize("report", ["on", "off"])
def test_setmaxnreg_marks_a_module_whole_program_and_has_it_measured(sample, capsys, report):
    sample.kernel("""
        __global__ void __launch_bounds__(384, 1) k(int* p) {
        #ifdef __CUDA_ARCH_FEAT_SM90_ALL
          asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        #endif
          *p = 1;
        }
    """)
    bundle = sample.bundle(archs="9.0;9.0a", **{"spill-report": report})
    assert bundle.info("9.0a", "k").function("k").registers > 0
    assert [bundle.info(target, "k").whole_program for target in bundle.targets] == [False, True]
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("touched_in_flight", [False, True])
def test_serialised_wgmma_is_warned_of(sample, capsys, touched_in_flight):
    product = """asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
                    "{%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                    : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "l"(tile));"""
    sample.kernel(f"""
        __global__ void __launch_bounds__(128) k(float4* p, unsigned long long tile) {{
          float4 d = p[threadIdx.x];
          asm volatile("wgmma.fence.sync.aligned;");
          {product}
          {"d.x *= 3;" if touched_in_flight else ""}
          {product}
          asm volatile("wgmma.commit_group.sync.aligned;");
          asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
          p[threadIdx.x] = d;
        }}
    """).bundle(archs="9.0a")
    assert ("wgmma.mma_async instructions are serialized" in capsys.readouterr().err) == touched_in_flight
