// at::Tensor, as an owner of a handle of torch's stable C interface, and the functions that make tensors.
#pragma once

#include <ptxwheel/aten/accessors.h>
#include <ptxwheel/aten/calls.h>
#include <ptxwheel/aten/dispatch.h>

#define PTXWHEEL_SPREAD(...) __VA_ARGS__

namespace at {
namespace indexing {
struct TensorIndex;
}

// What Tensor::type returns. Older sources pass it to AT_DISPATCH.
struct DeprecatedTypeProperties {
  ScalarType dtype;
  DeviceType device;
  ScalarType scalarType() const { return dtype; }
  bool is_cuda() const { return device == kCUDA; }
  operator ScalarType() const { return dtype; }
  operator TensorOptions() const { return TensorOptions(dtype).device(device); }
  bool operator==(DeprecatedTypeProperties other) const {
    return dtype == other.dtype && device == other.device;
  }
};

class Tensor {
 public:
  Tensor() = default;
  Tensor(const Tensor& other) : handle_(other.handle_ ? other.share() : nullptr) {}
  Tensor(Tensor&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  ~Tensor() {
    if (handle_) reset();
  }
  Tensor& operator=(const Tensor& other) & { return *this = Tensor(other); }
  Tensor& operator=(Tensor&& other) & noexcept {
    Tensor taken(std::move(other));
    std::swap(handle_, taken.handle_);
    return *this;
  }
  // Assigning to a temporary, as in x[0] = y, writes its elements.
  Tensor& operator=(const Tensor& other) && { return copy_(other); }
  Tensor& operator=(const Scalar& value) && { return fill_(value); }

  static Tensor adopt(AtenTensorOpaque* handle);
  AtenTensorOpaque* share() const;  // a new handle, which the caller owns
  void reset();
  bool defined() const { return handle_; }

  IntArrayRef sizes() const;
  IntArrayRef strides() const;
  int64_t size(int64_t dim) const;
  int64_t stride(int64_t dim) const;
  int64_t dim() const;
  int64_t ndimension() const { return dim(); }
  int64_t numel() const;
  int64_t storage_offset() const;
  int64_t element_size() const { return elementSize(scalar_type()); }
  size_t itemsize() const { return element_size(); }
  size_t nbytes() const { return numel() * element_size(); }
  ScalarType scalar_type() const;
  caffe2::TypeMeta dtype() const { return scalarTypeToTypeMeta(scalar_type()); }
  Device device() const;
  DeviceIndex get_device() const { return device().index(); }
  TensorOptions options() const { return TensorOptions(scalar_type()).device(device()); }
  DeprecatedTypeProperties type() const { return {scalar_type(), device().type()}; }
  Layout layout() const;
  bool is_cuda() const { return defined() && device().is_cuda(); }
  bool is_cpu() const { return defined() && device().is_cpu(); }
  bool is_meta() const { return defined() && device().is_meta(); }
  bool is_floating_point() const { return isFloatingType(scalar_type()); }
  bool is_complex() const { return isComplexType(scalar_type()); }
  bool is_contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  bool is_same_size(const Tensor& other) const { return sizes() == other.sizes(); }
  bool requires_grad() const;
  const Tensor& set_requires_grad(bool required) const;
  const Tensor& requires_grad_(bool required = true) const { return set_requires_grad(required); }

  void* data_ptr() const;
  void* mutable_data_ptr() const { return data_ptr(); }
  const void* const_data_ptr() const;
  template <class T>
  T* data_ptr() const {
    expect(CppTypeToScalarType<std::remove_const_t<T>>::value);
    return static_cast<T*>(data_ptr());
  }
  template <class T>
  const T* const_data_ptr() const {
    expect(CppTypeToScalarType<std::remove_const_t<T>>::value);
    return static_cast<const T*>(const_data_ptr());
  }
  template <class T>
  T* mutable_data_ptr() const {
    return data_ptr<T>();
  }
  template <class T>
  T* data() const {
    return data_ptr<T>();
  }
  Scalar item() const;
  template <class T>
  T item() const {
    return item().to<T>();
  }

  template <class T, size_t N>
  TensorAccessor<T, N> accessor() const& {
    return access<TensorAccessor<T, N>, T>(N);
  }
  template <class T, size_t N>
  TensorAccessor<T, N> accessor() && = delete;
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
  GenericPackedTensorAccessor<T, N, Traits, Index> packed_accessor() const {
    return access<GenericPackedTensorAccessor<T, N, Traits, Index>, T>(N);
  }
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
  PackedTensorAccessor32<T, N, Traits> packed_accessor32() const {
    TORCH_CHECK(numel() <= INT32_MAX,
                "numel needs to be smaller than int32_t max; otherwise, please use packed_accessor64");
    return packed_accessor<T, N, Traits, int32_t>();
  }
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
  PackedTensorAccessor64<T, N, Traits> packed_accessor64() const {
    return packed_accessor<T, N, Traits>();
  }

  Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const {
    return is_contiguous(format) ? *this : ptxwheel::aten::call("contiguous", {*this, format});
  }
  Tensor to(TensorOptions options = {}, bool non_blocking = false, bool copy = false,
            optional<MemoryFormat> format = nullopt) const;
  Tensor to(Device device, ScalarType dtype, bool non_blocking = false, bool copy = false) const {
    return to(TensorOptions(dtype).device(device), non_blocking, copy);
  }
  Tensor to(const Tensor& other) const { return to(other.options()); }
  Tensor toType(ScalarType dtype) const { return to(dtype); }
  Tensor cpu() const { return to(kCPU); }
  Tensor cuda() const { return to(kCUDA); }
  Tensor new_empty(IntArrayRef size, TensorOptions options = {}) const;
  Tensor new_full(IntArrayRef size, const Scalar& value, TensorOptions options = {}) const {
    return new_empty(size, options).fill_(value);
  }
  Tensor new_zeros(IntArrayRef size, TensorOptions options = {}) const {
    return new_empty(size, options).zero_();
  }
  Tensor new_ones(IntArrayRef size, TensorOptions options = {}) const { return new_full(size, 1, options); }
  Tensor& fill_(const Scalar& value) const;
  Tensor& zero_() const;

  Tensor operator[](int64_t index) const { return select(0, index); }
  Tensor index(std::initializer_list<indexing::TensorIndex> indices) const;
  Tensor& index_put_(std::initializer_list<indexing::TensorIndex> indices, const Tensor& value);
  Tensor& index_put_(std::initializer_list<indexing::TensorIndex> indices, const Scalar& value);
  Tensor operator-() const { return neg(); }

#define PTXWHEEL_OPERATOR(name, schema, arguments, ...) \
  Tensor name(__VA_ARGS__) const { return ptxwheel::aten::call(schema, {*this, PTXWHEEL_SPREAD arguments}); }
#define PTXWHEEL_RETURNING(Result, name, schema, arguments, ...)                        \
  Result name(__VA_ARGS__) const {                                                      \
    return ptxwheel::aten::callFor<Result>(schema, {*this, PTXWHEEL_SPREAD arguments}); \
  }
#define PTXWHEEL_IN_PLACE(name, schema, arguments, ...)               \
  Tensor& name(__VA_ARGS__) const {                                   \
    ptxwheel::aten::call(schema, {*this, PTXWHEEL_SPREAD arguments}); \
    return const_cast<Tensor&>(*this);                                \
  }
#include <ptxwheel/aten/operators.inc>
#undef PTXWHEEL_OPERATOR
#undef PTXWHEEL_RETURNING
#undef PTXWHEEL_IN_PLACE

#define PTXWHEEL_ASSIGNMENT(op, name)                              \
  Tensor& operator op(const Tensor& other) { return name(other); } \
  Tensor& operator op(const Scalar& other) { return name(other); }
  PTXWHEEL_ASSIGNMENT(+=, add_)
  PTXWHEEL_ASSIGNMENT(-=, sub_)
  PTXWHEEL_ASSIGNMENT(*=, mul_)
  PTXWHEEL_ASSIGNMENT(/=, div_)
#undef PTXWHEEL_ASSIGNMENT

 private:
  AtenTensorOpaque* handle() const;  // of an undefined tensor too
  void expect(ScalarType dtype) const;
  template <class Accessor, class T>
  Accessor access(int64_t dims) const {
    TORCH_CHECK(dim() == dims, "TensorAccessor expected ", dims, " dims but tensor has ", dim());
    return Accessor(data_ptr<T>(), sizes().data(), strides().data());
  }

  AtenTensorOpaque* handle_ = nullptr;
};
using TensorBase = Tensor;

#define PTXWHEEL_OPERATOR(name, schema, arguments, ...)                     \
  inline Tensor name(const Tensor& self, ##__VA_ARGS__) {                   \
    return ptxwheel::aten::call(schema, {self, PTXWHEEL_SPREAD arguments}); \
  }
#define PTXWHEEL_RETURNING(Result, name, schema, arguments, ...)                       \
  inline Result name(const Tensor& self, ##__VA_ARGS__) {                              \
    return ptxwheel::aten::callFor<Result>(schema, {self, PTXWHEEL_SPREAD arguments}); \
  }
#define PTXWHEEL_IN_PLACE(...)
#include <ptxwheel/aten/operators.inc>
#undef PTXWHEEL_OPERATOR
#undef PTXWHEEL_RETURNING
#undef PTXWHEEL_IN_PLACE

// `reversed` is the same operation with a number on the left.
#define PTXWHEEL_INFIX(op, name, reversed)                                          \
  inline Tensor operator op(const Tensor& a, const Tensor& b) { return a.name(b); } \
  inline Tensor operator op(const Tensor& a, const Scalar& b) { return a.name(b); } \
  inline Tensor operator op(const Scalar& a, const Tensor& b) { return reversed; }

Tensor empty(IntArrayRef size, TensorOptions options = {}, optional<MemoryFormat> format = nullopt);
Tensor empty_strided(IntArrayRef size, IntArrayRef stride, TensorOptions options = {});
Tensor zeros(IntArrayRef size, TensorOptions options = {});
Tensor ones(IntArrayRef size, TensorOptions options = {});
Tensor full(IntArrayRef size, const Scalar& value, TensorOptions options = {});
Tensor empty_like(const Tensor& like, TensorOptions options = {}, optional<MemoryFormat> format = nullopt);
Tensor full_like(const Tensor& like, const Scalar& value, TensorOptions options = {},
                 optional<MemoryFormat> format = nullopt);
Tensor zeros_like(const Tensor& like, TensorOptions options = {}, optional<MemoryFormat> format = nullopt);
inline Tensor ones_like(const Tensor& like, TensorOptions options = {},
                        optional<MemoryFormat> format = nullopt) {
  return full_like(like, 1, options, format);
}
Tensor arange(const Scalar& start, const Scalar& end, const Scalar& step, TensorOptions options = {});
inline Tensor arange(const Scalar& start, const Scalar& end, TensorOptions options = {}) {
  return arange(start, end, 1, options);
}
inline Tensor arange(const Scalar& end, TensorOptions options = {}) { return arange(0, end, 1, options); }
Tensor from_blob(void* data, IntArrayRef size, IntArrayRef stride, TensorOptions options = {});
Tensor from_blob(void* data, IntArrayRef size, TensorOptions options = {});

inline Tensor cat(TensorList tensors, int64_t dim = 0) { return ptxwheel::aten::call("cat", {tensors, dim}); }
inline Tensor stack(TensorList tensors, int64_t dim = 0) {
  return ptxwheel::aten::call("stack", {tensors, dim});
}
inline Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  return ptxwheel::aten::call("where.self", {condition, a, b});
}
inline Tensor addmm(const Tensor& bias, const Tensor& a, const Tensor& b, const Scalar& beta = 1,
                    const Scalar& alpha = 1) {
  return ptxwheel::aten::call("addmm", {bias, a, b, beta, alpha});
}
inline Tensor constant_pad_nd(const Tensor& self, IntArrayRef pad, const Scalar& value = 0) {
  return ptxwheel::aten::call("constant_pad_nd", {self, pad, value});
}
inline Tensor& sum_out(Tensor& out, const Tensor& self, IntArrayRef dims, bool keepdim = false) {
  ptxwheel::aten::call("sum.IntList_out", {self, optional<IntArrayRef>(dims), keepdim, nullopt, out});
  return out;
}

PTXWHEEL_INFIX(+, add, b.add(a))
PTXWHEEL_INFIX(*, mul, b.mul(a))
PTXWHEEL_INFIX(-, sub, full_like(b, a).sub_(b))
PTXWHEEL_INFIX(/, div, full_like(b, a).div_(b))
PTXWHEEL_INFIX(==, eq, b.eq(a))
PTXWHEEL_INFIX(!=, ne, b.ne(a))
PTXWHEEL_INFIX(<, lt, b.gt(a))
PTXWHEEL_INFIX(<=, le, b.ge(a))
PTXWHEEL_INFIX(>, gt, b.lt(a))
PTXWHEEL_INFIX(>=, ge, b.le(a))
#undef PTXWHEEL_INFIX

inline optional<Device> device_of(const Tensor& tensor) {
  return tensor.defined() ? optional<Device>(tensor.device()) : nullopt;
}
inline optional<Device> device_of(const optional<Tensor>& tensor) {
  return tensor ? device_of(*tensor) : nullopt;
}

namespace indexing {
constexpr auto None = nullopt;
constexpr struct EllipsisIndexType {
} Ellipsis;
struct Slice {
  Slice(optional<int64_t> start = None, optional<int64_t> stop = None, optional<int64_t> step = None)
      : start(start), stop(stop), step(step) {}
  optional<int64_t> start, stop, step;
};
struct TensorIndex : std::variant<nullopt_t, EllipsisIndexType, int64_t, Slice, Tensor> {
  using variant::variant;
  TensorIndex(int index) : variant(int64_t(index)) {}
  TensorIndex(bool) = delete;  // in torch it adds a dimension, and is no row's number
};
}  // namespace indexing

struct Context {
  bool deterministicAlgorithms() const;
  bool deterministicAlgorithmsWarnOnly() const;
  void alertNotDeterministic(std::string_view caller) const;
};
inline Context& globalContext() {
  static Context context;
  return context;
}
}  // namespace at

namespace c10 {
struct GradMode {
  static bool is_enabled();
  static void set_enabled(bool enabled);
};
class AutoGradMode {
 public:
  explicit AutoGradMode(bool enabled) { GradMode::set_enabled(enabled); }
  AutoGradMode(const AutoGradMode&) = delete;
  ~AutoGradMode() { GradMode::set_enabled(before_); }

 private:
  bool before_ = GradMode::is_enabled();
};
struct NoGradGuard : AutoGradMode {
  NoGradGuard() : AutoGradMode(false) {}
};

// Makes a GPU torch's current one for a scope. Any other kind of device, or none, changes nothing.
class OptionalDeviceGuard {
 public:
  OptionalDeviceGuard() = default;
  explicit OptionalDeviceGuard(optional<Device> device) {
    if (device) reset_device(*device);
  }
  OptionalDeviceGuard(const OptionalDeviceGuard&) = delete;
  ~OptionalDeviceGuard() { reset(); }
  void reset_device(Device device);
  void reset();

 private:
  void* guard_ = nullptr;
};
struct DeviceGuard : OptionalDeviceGuard {
  explicit DeviceGuard(Device device) : OptionalDeviceGuard(device) {}
};
}  // namespace c10

namespace torch::nn::functional {
// Only for padding with a constant.
struct PadFuncOptions {
  explicit PadFuncOptions(std::vector<int64_t> widths) : widths(std::move(widths)) {}
  PadFuncOptions& value(double chosen) { return constant = chosen, *this; }
  std::vector<int64_t> widths;
  double constant = 0;
};
inline Tensor pad(const Tensor& input, const PadFuncOptions& options) {
  return constant_pad_nd(input, options.widths, options.constant);
}
}  // namespace torch::nn::functional

namespace torch::autograd {
using Variable = at::Tensor;
template <class T>
struct Function {
  static_assert(ptxwheel::aten::never<T>,
                "ptxwheel's stand-in for ATen lacks torch::autograd::Function: write this class in Python");
};
}  // namespace torch::autograd
