// Compiled against both the stand-in and torch itself. like_torch.py calls it, and the two must agree.
#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <torch/extension.h>

using torch::Tensor;
using namespace torch::indexing;
using namespace py::literals;

// An expression's text, the tensors that it gave, and how its other results or its exception print.
using Outcome = std::tuple<std::string, std::vector<Tensor>, std::string>;

void record(Outcome& outcome, const Tensor& tensor) { std::get<1>(outcome).push_back(tensor); }
void record(Outcome& outcome, const std::vector<Tensor>& tensors) { std::get<1>(outcome) = tensors; }
void record(Outcome& outcome, const std::tuple<Tensor, Tensor>& two) {
  std::get<1>(outcome) = {std::get<0>(two), std::get<1>(two)};
}
template <class T>
void record(Outcome& outcome, const T& value) {
  std::get<2>(outcome) = c10::str(value);
}

Outcome attempt(const char* text, const std::function<void(Outcome&)>& run) {
  Outcome outcome{text, {}, ""};
  try {
    run(outcome);
  } catch (const c10::Error& error) {
    std::get<2>(outcome) = c10::str("threw ", error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    std::get<2>(outcome) = c10::str("threw ", error.what());
  }
  return outcome;
}
#define CASE(...) \
  all.push_back(attempt(#__VA_ARGS__, [&](Outcome& outcome) { record(outcome, (__VA_ARGS__)); }));

// clang-format off
// x is float32 of [2, 3, 4] and not contiguous, n is int32 of [4], and m is float32 of [4, 4].
std::vector<Outcome> tensors(const Tensor& x, const Tensor& n, const Tensor& m) {
  std::vector<Outcome> all;
  Tensor none, order = n.argsort();
  auto like = x.options();
  CASE(x.sizes()) CASE(x.strides()) CASE(x.size(-1)) CASE(x.stride(1)) CASE(x.size(3)) CASE(x.sum().size(0))
  CASE(x.dim()) CASE(x.numel()) CASE(x[1].storage_offset()) CASE(x.nbytes()) CASE(n.element_size())
  CASE(x.is_contiguous()) CASE(x.unsqueeze(0).is_contiguous(at::MemoryFormat::ChannelsLast))
  CASE(x.is_floating_point()) CASE(n.is_complex()) CASE(x.requires_grad()) CASE(x.is_same_size(m))
  CASE(x.sizes() == at::IntArrayRef({2, 3, 4})) CASE(x.sizes().slice(1)) CASE(x.sizes().vec())
  CASE(x.sizes().back()) CASE(x.dtype() == torch::kFloat32) CASE(x.dtype() != n.dtype())
  CASE(none.defined()) CASE(none.numel()) CASE(none.is_cuda()) CASE(none.data_ptr()) CASE(none.device())
  CASE(none) CASE(n.data_ptr<float>()) CASE(n.data_ptr<int>()[1]) CASE(n.const_data_ptr<int>()[2])
  CASE(x.accessor<float, 3>()[1][2][3]) CASE(x.accessor<float, 2>().size(0))
  CASE(x.packed_accessor32<float, 3>()[1][0][2])
  CASE(n.sum().item<int>()) CASE(x.sum().item<float>()) CASE(n.item<int>()) CASE(n.any().item<bool>())
  CASE(at::Scalar(3.9).toInt()) CASE(at::Scalar(-1).to<uint8_t>() + 0) CASE(at::Scalar(1e10).toInt())
  CASE(at::Scalar(true).isIntegral(false)) CASE(torch::Device("cuda:1")) CASE(torch::Device(torch::kCPU))
  for (auto t : {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kHalf, at::kFloat, at::kDouble,
                 at::kComplexFloat, at::kComplexDouble, at::kBool, at::kBFloat16, at::kFloat8_e5m2,
                 at::kFloat8_e4m3fn, at::kUInt16, at::kUInt32, at::kUInt64}) {
    Tensor z = torch::zeros({2}, like.dtype(t));
    CASE(z)
    CASE(c10::str(t, z.dtype(), int(t), z.itemsize(), at::isFloatingType(t), at::isIntegralType(t, false)))
    CASE(AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBool, t, "all", [&] { return sizeof(scalar_t); }))
    CASE(AT_DISPATCH_FLOATING_TYPES_AND_HALF(t, "floats",
         [&] { return sizeof(at::acc_type<scalar_t, true>); }))
    CASE(AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(t, "both", [&] { return sizeof(at::opmath_type<scalar_t>); }))
    CASE(AT_DISPATCH_INDEX_TYPES(t, "index", [&] { return sizeof(index_t); }))
  }

  CASE(torch::empty({2, 0, 3}, like)) CASE(torch::empty({}, like).zero_()) CASE(torch::empty({-1}, like))
  CASE(torch::empty({2, 3, 4, 5}, like, at::MemoryFormat::ChannelsLast).zero_())
  CASE(torch::empty_strided({2, 3}, {1, 2}, like).zero_()) CASE(torch::zeros({2})) CASE(torch::ones({2}))
  CASE(torch::full({2}, 3)) CASE(torch::full({2}, 2.5)) CASE(torch::full({2}, true))
  CASE(torch::full({2}, 2.5, n.options())) CASE(torch::full({1}, -1, torch::kUInt8))
  CASE(torch::full({1}, 300, torch::kInt8)) CASE(torch::full({1}, (int64_t(1) << 60) + 1, torch::kInt64))
  CASE(torch::zeros({2}, like.requires_grad(true))) CASE(torch::ones({2}, n.options().requires_grad(true)))
  CASE(torch::empty_like(x).zero_()) CASE(torch::zeros_like(m.slice(1, 0, 2))) CASE(torch::ones_like(n))
  CASE(torch::zeros_like(x, torch::kFloat16)) CASE(torch::zeros_like(x, like, at::MemoryFormat::Contiguous))
  CASE(torch::full_like(n, 7.5)) CASE(n.new_zeros({2})) CASE(n.new_full({2}, 1.5, torch::kFloat64))
  CASE(x.new_ones({1})) CASE(torch::arange(4)) CASE(torch::arange(1, 2.5, 0.5))
  CASE(torch::arange(1, 4, like))
  CASE(torch::from_blob(m.data_ptr(), {2, 8}, like)) CASE(torch::from_blob(m.data_ptr(), {2}, {4}, like))

  CASE(x.contiguous()) CASE(m.contiguous()) CASE(x.to(torch::kFloat32)) CASE(x.to(torch::kBFloat16))
  CASE(x.to(n.dtype())) CASE(x.to(n.options())) CASE(x.to(x.device())) CASE(x.to(like, false, true))
  CASE(x.to(x.device(), torch::kInt64)) CASE(x.toType(at::kHalf)) CASE(x.type_as(n)) CASE(x.clone())
  CASE(x.clone(at::MemoryFormat::Contiguous)) CASE(x.detach()) CASE(m.as_strided({2, 2}, {1, 2}, 1))
  CASE(n.expand({2, 4})) CASE(n.expand_as(m)) CASE(x.flatten()) CASE(x.flatten(0, 1)) CASE(x.flip({0, 2}))
  CASE(n.gather(0, order)) CASE(m.index_select(1, order)) CASE(m.masked_select(m > 0)) CASE(n.nonzero())
  CASE(x.narrow(2, 1, 2)) CASE(x.permute({2, 0, 1})) CASE(n.repeat({2, 2})) CASE(x.reshape({-1, 2}))
  CASE(m.flatten().reshape_as(m)) CASE(x.select(1, -1)) CASE(x.slice(2, 1)) CASE(x.slice(2, 0, 4, 2))
  CASE(x.unsqueeze(1).squeeze()) CASE(x.unsqueeze(1).squeeze(1)) CASE(m.t()) CASE(x.transpose(0, -1))
  CASE(m.view({2, 8})) CASE(x.view({-1})) CASE(m.view(torch::kInt32)) CASE(m.view_as(m)) CASE(x[5])
  CASE(m.chunk(3)) CASE(m.split(3, 1)) CASE(x.unbind(1)) CASE(torch::cat({m, m}, 1))
  CASE(torch::stack({n, n}))
  CASE(torch::cat({m, n})) CASE(torch::constant_pad_nd(n, {1, 2}, 9)) CASE(torch::where(m > 0, m, -m))
  namespace F = torch::nn::functional;
  CASE(F::pad(x, F::PadFuncOptions({0, 3}))) CASE(F::pad(n, F::PadFuncOptions({1, -1}).value(2.5)))
  CASE(x.index({1, Slice(None, None, 2), None, Ellipsis})) CASE(m.index({order, 1})) CASE(m.index({m > 0}))
  CASE(m.clone().index_put_({Slice(1), 2}, 5)) CASE(m.clone().index_put_({0}, m[3]))
  CASE([&] { Tensor y = m.clone(); y[0] = m[3]; y[1][1] = 7; y.slice(0, 2) = m[0]; return y; }())
  CASE([&] { Tensor y = m.clone(), z = y; y = n; z += 1; z *= m; z -= m; z /= 2; return z; }())
  CASE([&] { Tensor y = n.clone(), z = y; y.resize_({2}); return z; }())
  CASE(m.clone().copy_(n)) CASE(m.clone().masked_fill_(m < 0, 1)) CASE(n.clone().fill_(-2.5))

#define UNARY(name) CASE(x.name()) CASE(x.clone().name##_()) CASE(torch::name(m))
  UNARY(abs) UNARY(ceil) UNARY(cos) UNARY(exp) UNARY(floor) UNARY(log) UNARY(neg) UNARY(reciprocal)
  UNARY(relu) UNARY(round) UNARY(rsqrt) UNARY(sigmoid) UNARY(sin) UNARY(sqrt) UNARY(square) UNARY(tanh)
#define BINARY(name, op) \
  CASE(m op n) CASE(n op 2) CASE(n op 2.5) CASE(2.5 op m) CASE(3 op n) CASE(torch::name(m, n)) \
  CASE(m.clone().name##_(n)) CASE(m.clone().name##_(2))
  BINARY(add, +) BINARY(sub, -) BINARY(mul, *) BINARY(div, /) BINARY(eq, ==) BINARY(ne, !=) BINARY(lt, <)
  BINARY(le, <=) BINARY(gt, >) BINARY(ge, >=)
  CASE(m.add(n, 3)) CASE(n.clone().add_(m)) CASE(m.clamp(-0.5, 0.5)) CASE(m.clamp(std::nullopt, 0))
  CASE(m.clamp_min(0)) CASE(n.pow(2)) CASE(x.sum()) CASE(x.sum(0)) CASE(x.sum({0, 1})) CASE(x.sum(1, true))
  CASE(n.sum(torch::kFloat64)) CASE(x.mean()) CASE(x.mean({1}, true, torch::kFloat64)) CASE(n.all())
  CASE(x.amax({1})) CASE(x.argmax()) CASE(x.argmax(1, true)) CASE(m.argsort(0, true)) CASE(n.cumsum(0))
  CASE(n.cumsum(0, torch::kInt32)) CASE(x.matmul(m)) CASE(x.bmm(x.transpose(1, 2))) CASE(m.mm(m))
  CASE(m.mm(x)) CASE(m.argsort(true, -1)) CASE(m.argsort(false)) CASE(torch::argsort(m, true, 0, true))
  CASE(m.sort(true, 0, true)) CASE(m.sort(true, -1)) CASE(m.sort(std::optional(true)))
  CASE(m.split({3})) CASE(m.unsqueeze(0).squeeze({0}))
  CASE(torch::addmm(m, m, m, 2, 0.5)) CASE(x.max()) CASE(x.min()) CASE(x.max(1)) CASE(x.min(0, true))
  CASE(m.softmax(1)) CASE(m.sort()) CASE(m.topk(2, 0, false)) CASE(m.equal(m)) CASE(torch::equal(m, m.t()))
  CASE([&] { Tensor out = m.new_empty({4}); return at::sum_out(out, m, {0}); }())
  CASE([&] { torch::NoGradGuard guard; return torch::ones({1}, like.requires_grad(true)) * 2; }())
  CASE(torch::ones({1}, like.requires_grad(true)) * 2) CASE(at::globalContext().deterministicAlgorithms())
  CASE([&] { c10::OptionalDeviceGuard a(at::device_of(x)); c10::DeviceGuard b(x.device()); return 0; }())
  return all;
}

template <class T>
std::string typed(T value) {
  std::ostringstream text;
  text << sizeof(T) << " bytes, " << std::hexfloat << double(value);
  return text.str();
}

template <class T>
void addFloats(std::vector<Outcome>& all, const std::vector<float>& values) {
  using Limits = std::numeric_limits<T>;
  CASE(typed(Limits::min())) CASE(typed(Limits::max())) CASE(typed(Limits::lowest()))
  CASE(typed(Limits::epsilon())) CASE(typed(Limits::denorm_min())) CASE(typed(Limits::quiet_NaN()))
  CASE(c10::str(Limits::digits, Limits::has_infinity, alignof(T), std::is_trivially_copyable_v<T>))
  for (float value : values) {
    T a = value, b = 0.3f;
#define MIXED(op) \
  CASE(typed(a op b)) CASE(typed(a op 0.1f)) CASE(typed(0.1 op a)) CASE(typed(a op 7)) \
  CASE(typed(int64_t(19) op a)) \
  CASE([&] { T c = a; float f = 1.1f; c op##= b; f op##= a; return typed(c) + typed(f); }())
    CASE(typed(a)) CASE(typed(-a)) CASE(a < b) CASE(a)
    CASE(typed(std::exp(a))) MIXED(+) MIXED(-) MIXED(*) MIXED(/)
  }
}

std::vector<Outcome> numbers() {
  std::vector<Outcome> all;
  std::vector<float> ordinary = {1.00048828125f, -2.71828f, 0.4f, 13.37f}, extreme = ordinary;
  extreme.insert(extreme.end(), {0.f, 3e-8f, 1e-40f, 65520.f, 3.4e38f, -INFINITY});
  addFloats<at::Half>(all, extreme);
  addFloats<at::BFloat16>(all, extreme);
  addFloats<at::Float8_e5m2>(all, extreme);
  addFloats<at::Float8_e4m3fn>(all, ordinary);  // torch's releases differ in what overflows to
  using Complex = c10::complex<float>;
  auto exact = [](Complex z) { return typed(z.real()) + typed(z.imag()); };
  for (Complex a : {Complex(1.5f, -0.3f), Complex(1e30f, 2e30f)}) {
    for (Complex b : {Complex(0.7f, 0.1f), Complex(-0.1f, 3e20f), Complex()}) {
#define PAIRED(op) CASE(exact(a op b)) CASE(exact(a op 0.3f)) CASE(exact(2 op a)) \
  CASE(exact(Complex(a) op##= b))
      PAIRED(+) PAIRED(-) PAIRED(*) PAIRED(/) CASE(a == b) CASE(std::conj(b)) CASE(std::norm(a))
    }
  }
  CASE(alignof(Complex)) CASE(sizeof(c10::scalar_value_type<Complex>::type))
  CASE([] { int sum = 0; for (auto i : c10::irange(2, 5)) sum += i;
       for (auto i : c10::irange(-1)) sum += i; return sum; }())
  return all;
}

void fail(int kind, const Tensor& x) {
  TORCH_CHECK(kind != 0, "sizes ", x.sizes(), " of ", x.scalar_type(), ' ', 1.5)
  TORCH_CHECK(kind != 1);
  TORCH_CHECK_VALUE(kind != 2, "value");
  TORCH_CHECK_TYPE(kind != 3, "type");
  TORCH_CHECK_INDEX(kind != 4, "index");
  TORCH_CHECK_NOT_IMPLEMENTED(kind != 5, "not implemented");
  if (kind == 6) AT_ERROR("at ", 6);
  if (kind == 7) throw std::invalid_argument("invalid");
  if (kind == 8) throw std::out_of_range("range");
  if (kind == 9) throw std::logic_error("logic");
  if (kind == 10) throw py::value_error("pybind");
  if (kind == 11) x.select(7, 0);
  if (kind == 12) x.size(7);
  if (kind == 13) x.view({7});
  if (kind == 14) AT_DISPATCH_INTEGRAL_TYPES(x.scalar_type(), "kernel", [] {});
}
// clang-format on

template <class T>
T same(T value) {
  return value;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "Like torch";
  m.attr("limit") = 7;
  m.def("tensors", &tensors).def("numbers", numbers).def("fail", &fail, "Throws");
  m.def("bool", same<bool>).def("int8", same<int8_t>).def("int", same<int>).def("size", same<size_t>);
  m.def("float", same<float>).def("str", same<std::string>).def("tensor", same<Tensor>);
  m.def("dtype", same<at::ScalarType>).def("device", same<at::Device>);
  m.def("optional", same<std::optional<Tensor>>).def("list", same<std::vector<double>>);
  m.def("pair", same<std::pair<int, bool>>).def("array", same<std::array<int, 2>>);
  m.def("shape", [](at::IntArrayRef shape) { return shape.vec(); });
  m.def("strict", same<double>, py::arg("x").noconvert());
  m.def("overloaded", [](double) { return "float"; }).def("overloaded", [](int) { return "int"; });
  m.def("unlocked", [](Tensor& x) { return x.clone().add_(1); }, py::call_guard<py::gil_scoped_release>());
  m.def_submodule("inner").def(
      "keywords",
      [](int a, int b, std::optional<float> c, const std::string& d) { return std::tuple(a, b, c, d); },
      "a"_a, py::pos_only(), py::arg("b") = 2, py::arg("c") = py::none(), py::kw_only(), "d"_a = "four");
}

std::tuple<Tensor, int64_t, double, bool, std::string> everything(
    const Tensor& x, const std::optional<Tensor>& y, at::IntArrayRef shape, std::optional<int64_t> n,
    double d, bool b, c10::string_view text, std::optional<at::ScalarType> dtype) {
  Tensor sum = (y ? x + *y : x).reshape(shape).to(dtype.value_or(at::kDouble));
  return {sum, n.value_or(-1), 2 * d, !b, std::string(text) + "!"};
}
std::vector<Tensor> reversed(at::TensorList tensors) { return {tensors.rbegin(), tensors.rend()}; }
Tensor& bump(Tensor& x) { return x.add_(1); }
void refuse(Tensor x) { TORCH_CHECK(false, "refused ", x.sizes()); }

TORCH_LIBRARY(like_torch, m) {
  m.def(
      "everything(Tensor x, Tensor? y, SymInt[] shape, int? n=None, float d=0.5, *, bool b=True, str "
      "text='a', "
      "ScalarType? dtype=None) -> (Tensor, int, float, bool, str)");
  m.def("reversed", reversed);
  m.def("bump(Tensor(a!) x) -> Tensor(a!)", {at::Tag::needs_fixed_stride_order});
  m.impl("bump", torch::kCPU, &bump);
  m.def("refuse(Tensor x) -> ()", &refuse);
}
TORCH_LIBRARY_IMPL(like_torch, CompositeExplicitAutograd, m) { m.impl("everything", TORCH_FN(everything)); }
