// Conversions between C++ and Python values, by pybind11's rules. All of this needs the GIL.
#pragma once

#include <ptxwheel/aten/tensor.h>

struct _object;  // PyObject, whose layout differs between builds of Python

namespace ptxwheel::aten {

// Takes the GIL for a scope, if a bound function's body has let go of it unasked. Its author may count on it.
class BodysGil {
 public:
  BodysGil();
  BodysGil(const BodysGil&) = delete;
  ~BodysGil();

 private:
  std::optional<int> state_;
};

class Object {
 public:
  Object() = default;
  Object(const Object& other) : Object(share(other.pointer_)) {}
  Object(Object&& other) noexcept : pointer_(other.release()) {}
  Object& operator=(Object other) noexcept { return std::swap(pointer_, other.pointer_), *this; }
  ~Object();

  static Object own(_object* result);  // of a function of Python's; null throws the error that it set
  static Object share(_object* borrowed);
  static Object none();
  _object* ptr() const { return pointer_; }
  _object* release() { return std::exchange(pointer_, nullptr); }
  bool is_none() const;

 private:
  _object* pointer_ = nullptr;
};

// `load` is false for a value of another type. `convert` also admits one that only converts, as an int to a
// float.
bool load(_object* from, bool convert, bool& to);
bool load(_object* from, bool convert, int64_t& to);
bool load(_object* from, bool convert, uint64_t& to);
bool load(_object* from, bool convert, double& to);
bool load(_object* from, bool convert, std::string& to);
bool load(_object* from, bool convert, at::Tensor& to);
bool load(_object* from, bool convert, c10::Scalar& to);
bool load(_object* from, bool convert, c10::ScalarType& to);
bool load(_object* from, bool convert, c10::Device& to);
bool load(_object* from, bool convert, std::vector<Object>& to);
Object toPython(const Argument& value);
Object toPython(uint64_t value);
Object toPython(const std::vector<Object>& items, bool as_tuple);
bool isNone(_object* value);
bool isListOrTuple(_object* value);

// Holds a parameter of type T for the length of a call, and converts results of that type.
template <class T, class = void>
struct Caster {
  static_assert(never<T>,
                "ptxwheel's stand-in for pybind11 cannot convert this type. It converts tensors, numbers, "
                "strings, dtypes "
                "and devices, and optionals, vectors, arrays, pairs and tuples of these");
};

template <class T, class Held = T, class Sent = const T&>
struct SimpleCaster {
  Held value{};
  bool load(_object* from, bool convert) { return aten::load(from, convert, value); }
  static Object cast(const T& value) { return toPython(Argument(static_cast<Sent>(value))); }
};
#define PTXWHEEL_CASTER(T, python_name, ...)          \
  template <>                                         \
  struct Caster<T> : SimpleCaster<T, ##__VA_ARGS__> { \
    static std::string name() { return python_name; } \
  };
PTXWHEEL_CASTER(bool, "bool")
PTXWHEEL_CASTER(double, "float")
PTXWHEEL_CASTER(float, "float", double, double)
PTXWHEEL_CASTER(std::string, "str", std::string, std::string_view)
PTXWHEEL_CASTER(std::string_view, "str", std::string)
PTXWHEEL_CASTER(at::Tensor, "torch.Tensor")
PTXWHEEL_CASTER(c10::Scalar, "Scalar")
PTXWHEEL_CASTER(c10::ScalarType, "torch.dtype")
#undef PTXWHEEL_CASTER

template <>
struct Caster<c10::Device> {
  c10::Device value = c10::kCPU;
  static std::string name() { return "torch.device"; }
  bool load(_object* from, bool convert) { return aten::load(from, convert, value); }
  static Object cast(c10::Device value) { return toPython(value); }
};

// These are only for results and defaults.
template <>
struct Caster<const char*> {
  static std::string name() { return "str"; }
  static Object cast(const char* text) { return text ? toPython(text) : Object::none(); }
};
template <class T>
struct Caster<T, std::enable_if_t<std::is_void_v<T> || std::is_null_pointer_v<T> ||
                                  std::is_same_v<T, std::nullopt_t>>> {
  static std::string name() { return "None"; }
  static Object cast(...) { return Object::none(); }
};

template <class T>
struct Caster<T, std::enable_if_t<std::is_base_of_v<Object, T>>> {
  Object value;
  static std::string name() { return "object"; }
  bool load(_object* from, bool) { return value = Object::share(from), true; }
  static Object cast(const Object& value) { return value; }
};

// pybind11 takes a plain char for a string, so that one is left out.
template <class T>
struct Caster<T, std::enable_if_t<std::is_integral_v<T> && !std::is_same_v<T, char>>> {
  T value;
  static std::string name() { return "int"; }
  bool load(_object* from, bool convert) {
    std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t> wide;
    return aten::load(from, convert, wide) && (value = T(wide)) == wide;
  }
  static Object cast(T value) {
    return std::is_signed_v<T> ? toPython(Argument(int64_t(value))) : toPython(uint64_t(value));
  }
};

template <class T>
Object cast(const T& value) {
  BodysGil gil;
  return Caster<std::decay_t<const T>>::cast(value);
}

template <class T>
struct Caster<std::optional<T>> {
  Caster<T> inner;  // `value` may point into it
  std::optional<T> value;
  static std::string name() { return Caster<T>::name() + " | None"; }
  bool load(_object* from, bool convert) {
    return isNone(from) || (inner.load(from, convert) && (value.emplace(std::move(inner.value)), true));
  }
  static Object cast(const std::optional<T>& value) { return value ? aten::cast(*value) : Object::none(); }
};

template <class T>
struct Caster<std::vector<T>> {
  std::vector<T> value;
  static std::string name() { return "list[" + Caster<T>::name() + "]"; }
  bool load(_object* from, bool convert) {
    std::vector<Object> items;
    if (!aten::load(from, convert, items)) return false;
    casters_ = std::vector<Caster<T>>(items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      if (!casters_[i].load(items[i].ptr(), convert)) return false;
      value.emplace_back(std::move(casters_[i].value));
    }
    return true;
  }
  template <class Range>
  static Object cast(const Range& values, bool as_tuple = false) {
    std::vector<Object> items;
    for (const T& item : values) items.push_back(aten::cast(item));
    return toPython(items, as_tuple);
  }

 private:
  std::vector<Caster<T>> casters_;
};

template <>
struct Caster<c10::IntArrayRef> {
  Caster<std::vector<int64_t>> items;
  c10::IntArrayRef value;
  static std::string name() { return "tuple[int, ...]"; }
  bool load(_object* from, bool convert) {
    return isListOrTuple(from) && items.load(from, convert) && (value = items.value, true);
  }
  static Object cast(c10::IntArrayRef values) { return decltype(items)::cast(values, true); }
};

template <class T, size_t n>
struct Caster<std::array<T, n>> : Caster<std::vector<T>> {
  std::array<T, n> value;
  bool load(_object* from, bool convert) {
    auto& items = Caster<std::vector<T>>::value;
    if (!Caster<std::vector<T>>::load(from, convert) || items.size() != n) return false;
    return std::move(items.begin(), items.end(), value.begin()), true;
  }
};

template <class Tuple, class... T>
struct TupleCaster {
  std::tuple<Caster<T>...> casters;
  Tuple value;
  static std::string name() {
    std::string text;
    ((text += (text.empty() ? "" : ", ") + Caster<T>::name()), ...);
    return "tuple[" + text + "]";
  }
  bool load(_object* from, bool convert) {
    std::vector<Object> items;
    if (!aten::load(from, convert, items) || items.size() != sizeof...(T)) return false;
    auto item = items.begin();
    auto loadAll = [&](auto&... each) {
      return (each.load(item++->ptr(), convert) && ...) && (value = Tuple(std::move(each.value)...), true);
    };
    return std::apply(loadAll, casters);
  }
  static Object cast(const Tuple& value) {
    return std::apply([](const auto&... items) { return toPython({aten::cast(items)...}, true); }, value);
  }
};
template <class... T>
struct Caster<std::tuple<T...>> : TupleCaster<std::tuple<T...>, std::decay_t<T>...> {};
template <class A, class B>
struct Caster<std::pair<A, B>> : TupleCaster<std::pair<A, B>, A, B> {};

}  // namespace ptxwheel::aten
