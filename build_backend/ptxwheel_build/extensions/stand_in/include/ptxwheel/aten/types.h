// The small values that describe a tensor: dtypes, devices, lists, scalars and options.
#pragma once

#include <ptxwheel/aten/errors.h>
#include <ptxwheel/aten/numbers.h>

// The dtypes that have a C++ type here, with the numbers that torch's C interface gives them.
#define PTXWHEEL_FOR_SCALAR_TYPES(X)         \
  X(uint8_t, Byte, 0)                        \
  X(int8_t, Char, 1)                         \
  X(int16_t, Short, 2)                       \
  X(int, Int, 3)                             \
  X(int64_t, Long, 4)                        \
  X(c10::Half, Half, 5)                      \
  X(float, Float, 6)                         \
  X(double, Double, 7)                       \
  X(c10::complex<float>, ComplexFloat, 9)    \
  X(c10::complex<double>, ComplexDouble, 10) \
  X(bool, Bool, 11)                          \
  X(c10::BFloat16, BFloat16, 15)             \
  X(c10::Float8_e5m2, Float8_e5m2, 23)       \
  X(c10::Float8_e4m3fn, Float8_e4m3fn, 24)   \
  X(uint16_t, UInt16, 27)                    \
  X(uint32_t, UInt32, 28)                    \
  X(uint64_t, UInt64, 29)
#define PTXWHEEL_FOR_DTYPES(X) \
  PTXWHEEL_FOR_SCALAR_TYPES(X) \
  X(void, ComplexHalf, 8)      \
  X(void, Float8_e5m2fnuz, 25) \
  X(void, Float8_e4m3fnuz, 26) \
  X(void, Float8_e8m0fnu, 44)  \
  X(void, Float4_e2m1fn_x2, 45)

#ifdef PTXWHEEL_TORCH_HEADERS
#include <torch/headeronly/core/DeviceType.h>
#include <torch/headeronly/core/Layout.h>
#include <torch/headeronly/core/MemoryFormat.h>
#else
namespace c10 {
#define PTXWHEEL_ENUMERATOR(type, name, number) name = number,
enum class ScalarType : int8_t { PTXWHEEL_FOR_DTYPES(PTXWHEEL_ENUMERATOR) Undefined = 127 };
#undef PTXWHEEL_ENUMERATOR

template <class T>
struct CppTypeToScalarType;
namespace impl {
template <ScalarType>
struct ScalarTypeToCPPType;
template <ScalarType dtype>
using ScalarTypeToCPPTypeT = typename ScalarTypeToCPPType<dtype>::type;
}  // namespace impl

#define PTXWHEEL_CONVERSIONS(T, name, number)                                              \
  template <>                                                                              \
  struct CppTypeToScalarType<T> : std::integral_constant<ScalarType, ScalarType::name> {}; \
  template <>                                                                              \
  struct impl::ScalarTypeToCPPType<ScalarType::name> {                                     \
    using type = T;                                                                        \
  };
PTXWHEEL_FOR_SCALAR_TYPES(PTXWHEEL_CONVERSIONS)
#undef PTXWHEEL_CONVERSIONS

inline const char* toString(ScalarType dtype) {
#define PTXWHEEL_NAME(type, name, number) \
  if (dtype == ScalarType::name) return #name;
  PTXWHEEL_FOR_DTYPES(PTXWHEEL_NAME)
#undef PTXWHEEL_NAME
  return "UNKNOWN_SCALAR";
}
inline std::ostream& operator<<(std::ostream& out, ScalarType dtype) { return out << toString(dtype); }

enum class DeviceType : int8_t { CPU = 0, CUDA = 1, Meta = 9 };
constexpr auto kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA, kMeta = DeviceType::Meta;
enum class Layout : int8_t { Strided };
constexpr auto kStrided = Layout::Strided;
enum class MemoryFormat : int8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
}  // namespace c10
#endif

namespace c10 {
#define PTXWHEEL_CONSTANT(type, name, number) constexpr auto k##name = ScalarType::name;
PTXWHEEL_FOR_DTYPES(PTXWHEEL_CONSTANT)
#undef PTXWHEEL_CONSTANT

size_t elementSize(ScalarType dtype);
inline bool isComplexType(ScalarType t) {
  return t == kComplexHalf || t == kComplexFloat || t == kComplexDouble;
}
inline bool isFloat8Type(ScalarType t) {
  return (t >= kFloat8_e5m2 && t <= kFloat8_e4m3fnuz) || t == kFloat8_e8m0fnu;
}
inline bool isReducedFloatingType(ScalarType t) {
  return t == kHalf || t == kBFloat16 || isFloat8Type(t) || t == kFloat4_e2m1fn_x2;
}
inline bool isFloatingType(ScalarType t) { return t == kFloat || t == kDouble || isReducedFloatingType(t); }
inline bool isIntegralType(ScalarType t, bool with_bool) {
  return t <= kLong || (t >= kUInt16 && t <= kUInt64) || (with_bool && t == kBool);
}

using DeviceIndex = int8_t;
std::ostream& operator<<(std::ostream& out, DeviceType type);

class Device {
 public:
  using Type = DeviceType;
  Device(DeviceType type, DeviceIndex index = -1) : type_(type), index_(index) {}
  Device(const std::string& name);
  DeviceType type() const { return type_; }
  DeviceIndex index() const { return index_; }
  bool has_index() const { return index_ != -1; }
  bool is_cpu() const { return type_ == kCPU; }
  bool is_cuda() const { return type_ == kCUDA; }
  bool is_meta() const { return type_ == kMeta; }
  bool operator==(const Device& other) const { return type_ == other.type_ && index_ == other.index_; }
  bool operator!=(const Device& other) const { return !(*this == other); }
  std::string str() const { return has_index() ? c10::str(type_, ":", int(index_)) : c10::str(type_); }
  friend std::ostream& operator<<(std::ostream& out, const Device& device) { return out << device.str(); }

 private:
  DeviceType type_;
  DeviceIndex index_;
};

template <class T>
class ArrayRef {
 public:
  using value_type = T;
  using iterator = const T*;
  using const_iterator = const T*;

  constexpr ArrayRef() = default;
  constexpr ArrayRef(const T& one) : ArrayRef(&one, 1) {}
  constexpr ArrayRef(const T* data, size_t size) : data_(data), size_(size) {}
  constexpr ArrayRef(const T* begin, const T* end) : ArrayRef(begin, size_t(end - begin)) {}
  constexpr ArrayRef(const std::initializer_list<T>& items) : ArrayRef(items.begin(), items.size()) {}
  ArrayRef(const std::vector<T>& items) : ArrayRef(items.data(), items.size()) {}
  template <size_t n>
  constexpr ArrayRef(const std::array<T, n>& items) : ArrayRef(items.data(), n) {}
  template <size_t n>
  constexpr ArrayRef(const T (&items)[n]) : ArrayRef(items, n) {}

  constexpr const T* data() const { return data_; }
  constexpr const T* begin() const { return data_; }
  constexpr const T* end() const { return data_ + size_; }
  auto rbegin() const { return std::make_reverse_iterator(end()); }
  auto rend() const { return std::make_reverse_iterator(begin()); }
  constexpr size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const T& operator[](size_t i) const { return data_[i]; }
  const T& at(size_t i) const {
    TORCH_CHECK(i < size_, "ArrayRef: invalid index Index = ", i, "; Length = ", size_);
    return data_[i];
  }
  const T& front() const { return at(0); }
  const T& back() const { return at(size_ - 1); }
  ArrayRef slice(size_t start) const { return slice(start, size_ - std::min(start, size_)); }
  ArrayRef slice(size_t start, size_t count) const {
    TORCH_CHECK(start + count <= size_, "ArrayRef: invalid slice, N = ", start, "; M = ", count,
                "; size = ", size_);
    return {data_ + start, count};
  }
  std::vector<T> vec() const { return {begin(), end()}; }
  bool equals(ArrayRef other) const { return std::equal(begin(), end(), other.begin(), other.end()); }
  friend bool operator==(ArrayRef a, ArrayRef b) { return a.equals(b); }
  friend bool operator!=(ArrayRef a, ArrayRef b) { return !a.equals(b); }
  friend std::ostream& operator<<(std::ostream& out, ArrayRef items) {
    out << "[";
    for (const T& item : items) out << (&item == items.begin() ? "" : ", ") << item;
    return out << "]";
  }

 private:
  const T* data_ = nullptr;
  size_t size_ = 0;
};
using IntArrayRef = ArrayRef<int64_t>;

// A bool, an integer or a float. Which of them it is decides the dtype of a result.
class Scalar {
 public:
  Scalar() : Scalar(0) {}
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  Scalar(T value) : type_(std::is_same_v<T, bool> ? kBool : kLong), integer_(value), real_(value) {
    if constexpr (std::is_unsigned_v<T>) TORCH_CHECK(integer_ >= 0, value, " is too large for a Scalar");
  }
  Scalar(double value) : type_(kDouble), real_(value) {}
  Scalar(Half value) : Scalar(float(value)) {}
  Scalar(BFloat16 value) : Scalar(float(value)) {}

  ScalarType type() const { return type_; }
  bool isFloatingPoint() const { return type_ == kDouble; }
  bool isBoolean() const { return type_ == kBool; }
  bool isIntegral(bool with_bool) const { return isIntegralType(type_, with_bool); }
  template <class T>
  T to() const {
    if (!fits<T>()) overflow(CppTypeToScalarType<T>::value);
    return isFloatingPoint() ? static_cast<T>(real_) : static_cast<T>(integer_);
  }
  bool toBool() const { return to<bool>(); }
  int toInt() const { return to<int>(); }
  int64_t toLong() const { return to<int64_t>(); }
  float toFloat() const { return to<float>(); }
  double toDouble() const { return to<double>(); }

 private:
  [[noreturn]] static void overflow(ScalarType wanted);
  template <class T>
  bool fits() const {
    using Limits = std::numeric_limits<T>;
    if (std::is_same_v<T, bool> || (!std::isfinite(real_) && !Limits::is_integer)) return true;
    // torch lets a negative integer wrap into an unsigned type.
    double highest = Limits::max(), lowest = Limits::lowest();
    return real_ >= (std::is_unsigned_v<T> && !isFloatingPoint() ? -highest : lowest) && real_ <= highest;
  }

  ScalarType type_;
  int64_t integer_ = 0;
  double real_;
};

template <class Integer>
struct IntegerRange {
  struct Iterator {
    Integer at;
    constexpr Integer operator*() const { return at; }
    constexpr void operator++() { ++at; }
    constexpr bool operator!=(Iterator end) const { return at < end.at; }
  } first, last;
  constexpr Iterator begin() const { return first; }
  constexpr Iterator end() const { return last; }
};
template <class Begin, class End>
constexpr IntegerRange<End> irange(Begin begin, End end) {
  return {{End(begin)}, {end}};
}
template <class End>
constexpr IntegerRange<End> irange(End end) {
  return irange(0, end);
}
}  // namespace c10

namespace caffe2 {
// What Tensor::dtype returns. It prints as the C++ type's name.
class TypeMeta {
 public:
  static TypeMeta fromScalarType(c10::ScalarType dtype) { return TypeMeta(dtype); }
  template <class T>
  static TypeMeta Make() {
    return TypeMeta(c10::CppTypeToScalarType<T>::value);
  }
  c10::ScalarType toScalarType() const { return dtype_; }
  size_t itemsize() const { return c10::elementSize(dtype_); }
  std::string_view name() const;
  friend bool operator==(TypeMeta a, TypeMeta b) { return a.dtype_ == b.dtype_; }
  friend bool operator!=(TypeMeta a, TypeMeta b) { return a.dtype_ != b.dtype_; }
  friend bool operator==(TypeMeta a, c10::ScalarType b) { return a.dtype_ == b; }
  friend bool operator!=(TypeMeta a, c10::ScalarType b) { return a.dtype_ != b; }
  friend bool operator==(c10::ScalarType a, TypeMeta b) { return a == b.dtype_; }
  friend bool operator!=(c10::ScalarType a, TypeMeta b) { return a != b.dtype_; }
  friend std::ostream& operator<<(std::ostream& out, TypeMeta dtype) { return out << dtype.name(); }

 private:
  explicit TypeMeta(c10::ScalarType dtype) : dtype_(dtype) {}
  c10::ScalarType dtype_;
};
}  // namespace caffe2

namespace c10 {
inline ScalarType typeMetaToScalarType(caffe2::TypeMeta dtype) { return dtype.toScalarType(); }
inline caffe2::TypeMeta scalarTypeToTypeMeta(ScalarType dtype) {
  return caffe2::TypeMeta::fromScalarType(dtype);
}
caffe2::TypeMeta get_default_dtype();

// What is left unset is torch's to choose.
struct TensorOptions {
  struct Chosen {
    optional<ScalarType> dtype;
    optional<Device> device;
    optional<bool> pinned;
    optional<MemoryFormat> format;
    bool requires_grad = false;
  } chosen;

  TensorOptions() = default;
  TensorOptions(ScalarType dtype) { chosen.dtype = dtype; }
  TensorOptions(caffe2::TypeMeta dtype) { chosen.dtype = dtype.toScalarType(); }
  TensorOptions(Device device) { chosen.device = device; }
  TensorOptions(DeviceType type, DeviceIndex index = -1) { chosen.device = Device(type, index); }
  TensorOptions(MemoryFormat format) { chosen.format = format; }

  [[nodiscard]] TensorOptions dtype(optional<ScalarType> dtype) const { return with(&Chosen::dtype, dtype); }
  [[nodiscard]] TensorOptions dtype(caffe2::TypeMeta meta) const { return dtype(meta.toScalarType()); }
  [[nodiscard]] TensorOptions device(optional<Device> device) const { return with(&Chosen::device, device); }
  [[nodiscard]] TensorOptions device(DeviceType type, DeviceIndex index) const {
    return device(Device(type, index));
  }
  [[nodiscard]] TensorOptions device_index(DeviceIndex index) const { return device(kCUDA, index); }
  [[nodiscard]] TensorOptions pinned_memory(optional<bool> pinned) const {
    return with(&Chosen::pinned, pinned);
  }
  [[nodiscard]] TensorOptions memory_format(optional<MemoryFormat> format) const {
    return with(&Chosen::format, format);
  }
  [[nodiscard]] TensorOptions requires_grad(bool required) const {
    return with(&Chosen::requires_grad, required);
  }
  [[nodiscard]] TensorOptions layout(Layout layout) const {
    TORCH_CHECK(layout == kStrided, "ptxwheel's stand-in for ATen makes only strided tensors");
    return *this;
  }
  caffe2::TypeMeta dtype() const {
    return chosen.dtype ? scalarTypeToTypeMeta(*chosen.dtype) : get_default_dtype();
  }
  Device device() const { return chosen.device.value_or(kCPU); }

 private:
  template <class T>
  TensorOptions with(T Chosen::* field, T value) const {
    TensorOptions changed = *this;
    changed.chosen.*field = value;
    return changed;
  }
};
inline TensorOptions dtype(ScalarType dtype) { return dtype; }
inline TensorOptions dtype(caffe2::TypeMeta dtype) { return dtype; }
template <class T>
TensorOptions dtype() {
  return CppTypeToScalarType<T>::value;
}
inline TensorOptions device(Device device) { return device; }
inline TensorOptions requires_grad(bool required = true) { return TensorOptions().requires_grad(required); }
}  // namespace c10

namespace torch {
using Dtype = c10::ScalarType;
constexpr auto kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr auto kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
constexpr auto kU8 = kByte, kI8 = kChar, kI16 = kShort, kI32 = kInt, kI64 = kLong;
constexpr auto kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;
}  // namespace torch
