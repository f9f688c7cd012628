// How the stand-in calls one of torch's operators.
#pragma once

#include <ptxwheel/aten/types.h>

struct AtenTensorOpaque;

namespace at {
class Tensor;
using TensorList = ArrayRef<Tensor>;
using TwoTensors = std::tuple<Tensor, Tensor>;
}  // namespace at

namespace ptxwheel::aten {

// One argument of an operator. It refers to what it was made from, which outlives the call.
struct Argument {
  enum class Kind {
    None,
    Bool,
    Integer,
    Real,
    Scalar,
    Dtype,
    Device,
    Format,
    Text,
    Tensor,
    Integers,
    Tensors
  };
  Kind kind = Kind::None;
  bool is_optional = false;
  uint64_t word = 0;  // the value as torch's C interface packs it, or the length of a list
  const void* address = nullptr;

  Argument(std::nullopt_t = std::nullopt) {}
  Argument(bool value) : kind(Kind::Bool), word(value) {}
  Argument(int64_t value) : kind(Kind::Integer), word(value) {}
  Argument(double value) : kind(Kind::Real) { std::memcpy(&word, &value, sizeof value); }
  Argument(c10::ScalarType dtype) : kind(Kind::Dtype), word(uint64_t(dtype)) {}
  Argument(c10::MemoryFormat format) : kind(Kind::Format), word(uint64_t(format)) {}
  Argument(c10::Device device)
      : kind(Kind::Device), word(uint64_t(device.type()) << 32 | uint32_t(device.index())) {}
  Argument(const c10::Scalar& value) : kind(Kind::Scalar), address(&value) {}
  Argument(const at::Tensor& tensor) : kind(Kind::Tensor), address(&tensor) {}
  Argument(std::string_view text) : kind(Kind::Text), word(text.size()), address(text.data()) {}
  Argument(const char* text) : Argument(std::string_view(text)) {}
  Argument(c10::IntArrayRef items) : kind(Kind::Integers), word(items.size()), address(items.data()) {}
  Argument(at::TensorList items) : kind(Kind::Tensors), word(items.size()), address(items.data()) {}
  template <class T>
  Argument(const std::optional<T>& value) : Argument(value ? Argument(*value) : Argument()) {
    is_optional = true;
  }
};
using Arguments = std::initializer_list<Argument>;

// `name` is an operator of aten with its overload, as in "sum.dim_IntList".
at::Tensor call(const char* name, Arguments arguments);
template <class Result>
Result callFor(const char* name, Arguments arguments);

// Throws the CUDA error that host code has left unchecked, if there is one.
void checkLaunches();

// torch's C interface passes each value as a word. A boxed word owns what it points to.
uint64_t box(const Argument& argument);
std::vector<uint64_t> unboxList(uint64_t word);
uint64_t boxList(const std::vector<uint64_t>& items);
std::string unboxText(uint64_t word);
inline double unboxReal(uint64_t word) {
  double value;
  std::memcpy(&value, &word, sizeof value);
  return value;
}
inline c10::Device unboxDevice(uint64_t word) {
  return {c10::DeviceType(word >> 32), c10::DeviceIndex(word)};
}

}  // namespace ptxwheel::aten
