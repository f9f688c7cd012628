"""Struct parameters: their recorded layouts, passing them by field name, and refusing wrong ones."""

import ctypes

import numpy as np
import pytest

import ptxwheel
from ptxwheel.targets import Target
from tests.support.projects import Sample, assert_mentions
from tests.support.samples import NVCC, needs_nvcc

SOURCE = """
#include <cuda_fp16.h>
enum class Mode : short { PLAIN, NEGATED };
namespace geometry {
struct Tensor { const float* __restrict__ data; long long strides[2]; };
struct Base { char tag; };
struct alignas(16) Params : Base {
  static constexpr int RANK = 2;
  using Index = int;
  static_assert(RANK > 1, "");
  Mode mode = Mode::PLAIN;
  decltype(RANK + 1) rows, columns{1};
  Tensor inputs[RANK];
  __half bias;
  float2 scale;
  float* out;
  __device__ Index size() const { return rows * columns; }
  Params() = default;
 private:
  __device__ void unused(int* p) {}
};
}
typedef struct { int size; float* out; } Anonymous;
template <class T> struct Typed { T value; T* out; };
using Alias = Typed<short>;
struct Bits { int a; unsigned hidden : 1; void* p; };
class Private { public: int a; private: int hidden; public: void* p; };
struct Overlapping { int a; union { int b; float c; }; void* p; };
struct Derived : Bits {};
struct alignas(16) Callback { void* a; void (*f)(); };

extern "C" __global__ void combine(geometry::Params p) {
  for (int i = 0; i < p.size(); ++i) {
    const float sum = p.scale.x * p.inputs[0].data[i * p.inputs[0].strides[1]] +
                      p.scale.y * p.inputs[1].data[i * p.inputs[1].strides[1]] + __half2float(p.bias) + p.tag;
    p.out[i] = p.mode == Mode::NEGATED ? -sum : sum;
  }
}
__global__ void anonymous(const __grid_constant__ Anonymous p) { *p.out = p.size; }
template <class T> __global__ void typed(Typed<T> p) { *p.out = p.value; }
template __global__ void typed(Typed<double>);
__global__ void aliased(Alias p) { *p.out = p.value; }
__global__ void closed(Bits, Private, Overlapping, Derived, Callback) {}
"""


def module_of(bundle):
    return ptxwheel.Kernel(bundle, Target(8, 0), "cpu").module("k")


@pytest.fixture(scope="module", params=["", pytest.param(NVCC, marks=needs_nvcc)], ids=["nvrtc", "nvcc"])
def module(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return module_of(
        Sample(root / "project").kernel(SOURCE, request.param).bundle(**{"build-cache": str(root)})
    )


def parameters(out, **changes):
    x, y = np.arange(6, dtype=np.float32), np.full(3, 10, np.float32)
    inputs = [{"data": x, "strides": (6, 2)}, {"data": y, "strides": np.array([3, 1])}]
    numbers = {
        "tag": 1,
        "mode": 1,
        "rows": 1,
        "columns": 3,
        "bias": np.float16(0.5),
        "scale": {"x": 1, "y": 2},
    }
    return numbers | {"inputs": inputs, "out": out} | changes


def test_a_struct_is_passed_by_field_name_with_arrays_for_its_pointers(module):
    out = np.zeros(3, np.float32)
    module.function("combine")(parameters(out), grid=1, block=1)
    assert out.tolist() == [-21.5, -23.5, -25.5]
    with pytest.raises(ptxwheel.KernelFault, match="out of"):
        module.function("combine")(parameters(out[:2]), grid=1, block=1)


def test_the_bundle_records_each_fields_type_and_place(module):
    (declared,) = module.function("combine").info.source_parameters
    assert [(each.name, each.type, each.offset, each.shape) for each in declared.fields] == [
        ("tag", "char", 0, ()),
        ("mode", "Mode", 2, ()),
        ("rows", "int", 4, ()),
        ("columns", "int", 8, ()),
        ("inputs", "geometry::Tensor", 16, (2,)),
        ("bias", "__half", 64, ()),
        ("scale", "float2", 72, ()),
        ("out", "float*", 80, ()),
    ]


@pytest.mark.parametrize(
    ("kernel", "field", "dtype"),
    [("anonymous", "size", "f4"), ("typed", "value", "f8"), ("aliased", "value", "i2")],
)
def test_typedefs_and_templates_have_layouts_too(module, kernel, field, dtype):
    out = np.zeros(1, dtype)
    module.function(kernel)({field: 7, "out": out}, grid=1, block=1)
    assert out[0] == 7


def test_a_struct_that_could_hide_a_field_has_no_layout(module):
    closed = module.function("closed")
    assert [each.fields for each in closed.info.source_parameters] == [()] * 5
    with pytest.raises(ptxwheel.ArgumentTypeError, match="fields of Bits were not recorded"):
        closed({"a": 1, "p": 0}, *[b""] * 4, grid=1, block=1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"colums": 3}, ["no field 'colums'", "columns"]),
        ({"scale": {"x": 1}}, ["scale of p", "lacks y"]),
        ({"rows": 2**31}, ["rows of p", "cannot hold"]),
        ({"rows": 1.5}, ["rows of p", "float"]),
        ({"rows": np.zeros(1, np.int32)}, ["rows of p", "an array"]),
        ({"out": np.zeros(3)}, ["out of p", "float64", "float*"]),
        ({"inputs": []}, ["inputs of p", "array of 2"]),
        ({"bias": 0.5}, ["bias of p", "numpy.float16"]),
    ],
)
def test_a_wrong_field_is_named(module, changes, words):
    with pytest.raises(ptxwheel.Error) as caught:
        module.function("combine")(parameters(**{"out": None} | changes), grid=1, block=1)
    assert_mentions(str(caught.value), *words)


def structure(**fields):
    return type("Mine", (ctypes.Structure,), {"_fields_": list(fields.items())})()


def record(**fields):
    return np.zeros((), np.dtype(list(fields.items()), align=True))


@pytest.mark.parametrize(
    "value",
    [
        structure(size=ctypes.c_uint, out=ctypes.POINTER(ctypes.c_float)),
        structure(n=ctypes.c_int, padding=ctypes.c_int, p=ctypes.c_void_p),
        structure(raw=ctypes.c_char * 16),
        record(size="i4", out="u8"),
        record(size="i4", padding="4u1", address="i8"),
        bytes(16),
    ],
)
def test_the_callers_own_struct_passes_if_it_is_laid_out_alike(module, value):
    module.function("anonymous")(value, grid=0, block=1)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (
            structure(out=ctypes.c_void_p, size=ctypes.c_int),
            "size is an integer or pointer of 4 bytes at offset 8",
        ),
        (structure(size=ctypes.c_float, out=ctypes.c_void_p), "size is a float"),
        (structure(n=ctypes.c_long, p=ctypes.c_void_p), "n is an integer or pointer of 8 bytes"),
        (record(padding="i4", size="i4", out="u8"), "at offset 4"),
        (record(size="i4", out="f8"), "out is a float"),
        (record(size=">i4", out="u8"), "size is a value"),
    ],
)
def test_one_of_the_right_size_and_the_wrong_layout_is_refused(module, value, words):
    with pytest.raises(
        ptxwheel.ArgumentError, match=f"not laid out like the kernel's Anonymous.*here .*{words}"
    ):
        module.function("anonymous")(value, grid=0, block=1)


def test_layouts_change_no_ptx_and_never_fail_a_build(sample):
    source = "struct P { int* out; int n; };\n__global__ void k(P p) { *p.out = p.n; }\n"
    bundles = [sample.kernel(source, toml).bundle() for toml in ("", "layouts = false")]
    bundles.append(sample.kernel(source + "#define n 4 +\n", "").bundle())
    assert len({bundle.ptx("8.0", "k") for bundle in bundles}) == 1
    assert [len(b.info("8.0", "k").function("k").source_parameters[0].fields) for b in bundles] == [2, 0, 0]
