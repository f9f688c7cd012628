"""Modules of several source files, and `.ptx` sources."""

import numpy as np
import pytest

from ptxwheel.errors import TargetError
from ptxwheel_build.compile.link import link
from ptxwheel_build.errors import BuildError
from tests.support.projects import SAXPY, assert_mentions, stored, storing
from tests.support.samples import LINKED, SEVERAL_FILES, run_linked


@pytest.mark.parametrize("options", ["", "-lineinfo"])
def test_files_are_linked_and_keep_their_static_names_apart(sample, on_cpu, capsys, options):
    sample.write(SEVERAL_FILES | {"kernels/k/kernel.toml": f'{LINKED}options = "{options}"'})
    bundle = sample.bundle(archs="8.0 10.0")
    for target in bundle.targets:
        functions = bundle.info(target, "k").functions
        assert [info.declaration(name) for name, info in functions.items()] == [
            "k(int* p)",
            "second(float* values)",
        ]
    run_linked(on_cpu, bundle)
    assert "in no module" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("declaration", "use", "name"),
    [("__device__ int far(int);", "far(1)", "far"), ("__device__ int far(int) { return 1; }", "1", None)],
)
def test_a_function_that_no_file_or_both_files_define(sample, declaration, use, name):
    sample.kernel(f"{declaration}\n{storing(use)}", LINKED).write({"kernels/k/helpers.cu": declaration})
    expected = (
        "No file of the module defines far(int)" if name else "far(int) is defined in both kernels/k/k.cu"
    )
    assert_mentions(sample.error(), expected)


def test_a_variable_that_no_file_defines(sample):
    sample.kernel("extern __device__ int far;\n" + storing("far"), LINKED).write({"kernels/k/helpers.cu": ""})
    assert_mentions(sample.error(), "No file of the module defines far")


def test_a_function_from_a_file_that_is_not_listed_says_what_to_change(sample):
    sample.kernel("extern __device__ int far(int);\n" + storing("far(1)"), '[[module]]\nname = "k"')
    assert_mentions(sample.error(), "defines far(int)", 'source = ["kernel.cu", "helpers.cu"]')


PTX = """\
// Made elsewhere. .target sm_10
.version {version}
.target {target}
.address_size 64

.visible .entry k (
    .param .u64 .ptr .global .align 1 k_param_0  /* é */
) .reqntid 32
{{
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [k_param_0];
    mov.b32 %r1, {value};
    st.global.b32 [%rd1], %r1;
    ret;
}}
"""


def with_ptx(sample, target="sm_80", version="8.0", value="7", text=None, toml=""):
    text = PTX.format(target=target, version=version, value=value) if text is None else text
    return sample.write(
        {"kernels/k/k.ptx": text, "kernels/k/kernel.toml": f'[[module]]\nsource = "k.ptx"\n{toml}'}
    )


@pytest.mark.parametrize(
    ("target", "version", "shipped"),
    [
        ("sm_80, debug", "7.0", "8.0 9.0 9.0a 10.0 10.3a"),
        ("sm_90a", "9.1", "9.0a"),
        ("sm_100f", "8.8", "10.3a"),
        ("sm_35", "4.0", "7.5 8.0 9.0 9.0a 10.0 10.3a"),
    ],
)
def test_ptx_ships_for_the_targets_that_can_run_it(sample, capsys, target, version, shipped):
    bundle = with_ptx(sample, target, version).bundle(archs="7.5 8.0 9.0 9.0a 10.0 10.3a")
    assert " ".join(map(str, bundle.targets)) == shipped
    assert {stored(bundle, target=each) for each in bundle.targets} == {7}
    assert bundle.info(bundle.targets[0], "k").function("k").parameters[0].size == 8
    assert ("k/k: not shipped for 7.5" in capsys.readouterr().err) == (target != "sm_35")
    with pytest.raises(TargetError):
        bundle.modules("5.0")


def test_ptx_gets_its_floor_and_may_have_constants(sample):
    bundle = with_ptx(sample, version="8.7", value="PTXWHEEL_CONSTANT_N", toml="constants.N = 3").bundle()
    assert (bundle.info("8.0", "k").ptx_version, stored(bundle, N=4)) == ((7, 0), 4)


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        ({"target": "sm_90a"}, ["No module is built for 8.0", "written for 9.0a"]),
        ({"value": "oops oops"}, ["k/k (kernels/k/k.ptx) does not assemble", "line 13"]),
        ({"text": SAXPY}, ["kernels/k/k.ptx", "does not start with `.version`"]),
        ({"text": ".version 7.0\n.target sm_80\n"}, ["32-bit pointers"]),
        ({"target": "sm_80, texmode_independent"}, ["texmode_independent"]),
        ({"target": "sm_13"}, ["`.target sm_13` is unknown"]),
        ({"toml": "defines.N = 1"}, ["module[1].defines", "not compiled"]),
        ({"toml": "options = '--use_fast_math'"}, ["module[1].options", "not compiled"]),
    ],
)
def test_ptx_that_cannot_ship_says_why(sample, change, parts):
    assert_mentions(with_ptx(sample, **change).error(), *parts)


def test_ptx_that_no_module_names_is_not_dropped_silently(sample, capsys):
    sample.kernel().write({"kernels/k/b.ptx": "", "kernels/alone/c.ptx": ""}).bundle()
    assert_mentions(
        capsys.readouterr().err, "kernels/k/b.ptx is in no module", "kernels/alone/c.ptx is in no"
    )


@pytest.mark.parametrize("name", ["mul", "add", "ld", "mov", "ret", "generic", "t1", "u32"])
def test_a_static_name_may_be_a_word_of_ptx(sample, on_cpu, name):
    def source(first, rest):
        return f"""
            extern "C" {{ static __constant__ int {name}[2] = {{{first}, {first + 1}}}; }}
            static __device__ const int* volatile last = &{name}[1];
            static __device__ int own(int i) {{
              asm("{{ .reg .b32 t<2>; mov.b32 t1, %0; add.s32 %0, t1, 0; }}" : "+r"(i));
              return {name}[i] * (i + 1) + *last;
            }}
            {rest}
        """

    kernel = '__device__ int far(int); extern "C" __global__ void k(int* p) { *p = own(*p) + far(*p); }'
    sample.kernel(source(10, kernel), LINKED)
    sample.write({"kernels/k/helpers.cu": source(1000, "__device__ int far(int i) { return own(i); }")})
    value = np.array([1], np.int32)
    on_cpu(sample.bundle(), "k")(value, grid=1, block=1)
    assert value[0] == 3 * 11 + 3 * 1001


def test_malformed_inline_assembly_is_quoted():
    with pytest.raises(BuildError, match=r"malformed at `\.file oops`"):
        link(dict.fromkeys("ab", ".version 8.0\n.target sm_80\n.entry k() {\n.file oops\n}"))
