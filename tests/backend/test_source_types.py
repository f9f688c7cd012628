"""Parameter names and element types, and templates under short names."""

import pytest

from ptxwheel.ptx.signatures import block_size
from tests.support.projects import SAXPY, assert_mentions
from tests.support.samples import INSTANCES, KERNELS, check_types


def test_names_and_types_are_recorded_and_leave_no_trace_in_the_ptx(sample, capsys):
    bundle = sample.kernel(KERNELS, INSTANCES).bundle()
    check_types(bundle.info("8.0", "k"))
    ptx = bundle.ptx("8.0", "k")
    assert "ptxwheel_type" not in ptx and "PTXWHEEL" not in ptx
    assert ptx.count(".entry") == len(bundle.info("8.0", "k").functions) == 8
    assert "warning" not in capsys.readouterr().err


def test_a_name_is_right_or_left_out(sample):
    source = r"""
        typedef float Real;
        typedef int Count;
        template <bool> struct If { typedef void type; };
        struct Box { int x; };
        constexpr int million = 1'000'000, brace = '{';
        __device__ const char* raw = R"x(")" { __global__ void typed(int no) {})x";
        __global__ void typed(Count, const Count, unsigned long, ::Box, Box box, decltype(million) n) {}
        __global__ void odd(int (bracketed), int Box::*member, [[maybe_unused]] float (*rows)[4]) {}
        __global__ void twin(const float* read) {}
        __global__ void twin(Real* written, int n) {}
        __global__ void twin(Count* counted, int n) {}
        __global__ void twin(Real* unsure) {}
        template <int N, Count M = Count{2}, bool SMALL = N < 3>
        __global__ typename If<(N > 0)>::type late(int first) {}
        template __global__ void late<1>(int);
        namespace [[deprecated]] old { inline namespace v1 { __global__ auto last(int z) -> void {} } }
    """
    functions = sample.kernel(source).bundle().info("8.0", "k").functions
    assert {name: [each.name for each in info.source_parameters] for name, info in functions.items()} == {
        "typed": ["", "", "", "", "box", "n"],
        "odd": ["", "", "rows"],
        "twin(float const*)": ["read"],
        "twin(float*, int)": ["", "n"],
        "twin(int*, int)": ["", "n"],
        "twin(float*)": [""],
        "If<(1 > 0)>::type late<1, 2, true>": ["first"],
        "old::v1::last": ["z"],
    }


def test_a_kernel_whose_type_cannot_be_asked_for_still_builds(sample):
    info = sample.kernel(SAXPY + "__device__ void saxpy() {}").bundle().info("8.0", "k")
    assert info.function("saxpy").declaration("saxpy").startswith("saxpy(integer[4 bytes], float[4 bytes], ")


@pytest.mark.parametrize(
    ("entry", "parts"),
    [
        ('a = "fil<int>"', ["instantiate.a(1)", '"fil"', "Correct that entry"]),
        ('a = "helper"', ["instantiates a = 'helper', which is no __global__ function"]),
        ('saxpy = "fill<int>"', ["already has a kernel saxpy"]),
        ('"a b" = "fill<int>"', ["instantiate.a b", "not a C identifier"]),
        ("a = 3", ["instantiate.a", "text in quotes"]),
    ],
)
def test_a_bad_instance(sample, entry, parts):
    source = SAXPY + "template <class T> __global__ void fill(T*) {}\n__device__ void helper() {}"
    assert_mentions(
        sample.kernel(source, f'[[module]]\nname = "k"\ninstantiate = {{ {entry} }}').error(), *parts
    )


def test_a_template_that_nothing_instantiates_is_warned_of(sample, capsys):
    source = "namespace a { template <int N> __global__ void idle() {} "
    source += "template <int N> __global__ void used() {} }"
    sample.kernel(source + "template __global__ void a::used<1>();").bundle()
    assert_mentions(capsys.readouterr().err, "does not ship a::idle, because", "instantiate = {")


@pytest.mark.parametrize("target", ["8.0", "10.0"])
def test_what_each_generation_of_the_compiler_writes(sample, target):
    sample.kernel("""
        struct alignas(16) Box { float x[5]; };
        __global__ void k(bool a, double b, Box c, short d, float* __restrict__ e, float f) {
          *e = c.x[d] + a + b + f;
        }
        __global__ void none() {}
    """)
    info = sample.bundle(archs=target).info(target, "k")
    found = info.function("k").parameters
    assert [(p.kind, p.size, p.offset) for p in found] == [
        ("integer", 1, 0),
        ("float", 8, 8),
        ("struct", 32, 16),
        ("integer", 2, 48),
        ("integer", 8, 56),
        ("float", 4, 64),
    ]
    assert block_size(found) == 68
    assert info.function("none").parameters == ()
