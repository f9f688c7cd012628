// TORCH_LIBRARY: operators whose kernels torch calls through its stable C interface.
#pragma once

#include <ptxwheel/aten/functions.h>
#include <ptxwheel/aten/tensor.h>

namespace ptxwheel::aten {

// How a kernel's parameter or result of type T crosses that interface. `take` gives what holds it for the
// call.
template <class T, class = void>
struct Boxed {
  static_assert(
      never<T>,
      "ptxwheel's stand-in for ATen lacks this type in operators. They take Tensor, int64_t, double, bool, "
      "strings, ScalarType and Device, and lists and optionals of these; use double for a Scalar");
};

#define PTXWHEEL_BOXED(T, schema, taken)                        \
  template <>                                                   \
  struct Boxed<T> {                                             \
    static std::string name() { return schema; }                \
    static auto take(uint64_t word) { return taken; }           \
    static uint64_t give(const T& value) { return box(value); } \
  };
PTXWHEEL_BOXED(at::Tensor, "Tensor", at::Tensor::adopt(reinterpret_cast<AtenTensorOpaque*>(word)))
PTXWHEEL_BOXED(int64_t, "int", int64_t(word))
PTXWHEEL_BOXED(double, "float", unboxReal(word))
PTXWHEEL_BOXED(bool, "bool", bool(uint8_t(word)))
PTXWHEEL_BOXED(c10::ScalarType, "ScalarType", c10::ScalarType(word))
PTXWHEEL_BOXED(c10::Device, "Device", unboxDevice(word))
PTXWHEEL_BOXED(std::string_view, "str", unboxText(word))
#undef PTXWHEEL_BOXED
template <>
struct Boxed<std::string> : Boxed<std::string_view> {};

template <class T>
struct Boxed<std::optional<T>> {
  static std::string name() { return Boxed<T>::name() + "?"; }
  static auto take(uint64_t word) {
    std::unique_ptr<uint64_t> value(reinterpret_cast<uint64_t*>(word));
    return value ? std::optional(Boxed<T>::take(*value)) : std::nullopt;
  }
  static uint64_t give(const std::optional<T>& value) {
    return reinterpret_cast<uint64_t>(value ? new uint64_t(Boxed<T>::give(*value)) : nullptr);
  }
};

template <class T>
struct Boxed<std::vector<T>> {
  static std::string name() { return Boxed<T>::name() + "[]"; }
  static std::vector<T> take(uint64_t word) {
    std::vector<T> items;
    for (uint64_t item : unboxList(word)) items.push_back(Boxed<T>::take(item));
    return items;
  }
  static uint64_t give(const std::vector<T>& items) {
    std::vector<uint64_t> words;
    for (const auto& item : items) words.push_back(Boxed<T>::give(item));
    return boxList(words);
  }
};
template <class T>
struct Boxed<c10::ArrayRef<T>> : Boxed<std::vector<T>> {};

// The stack holds the arguments, and then the results.
using BoxedKernel = std::function<void(uint64_t* stack, uint64_t arguments, uint64_t results)>;

struct Kernel {
  BoxedKernel run;
  std::string schema;  // as its C++ type implies, with no name; empty for a kernel that came boxed

  Kernel(BoxedKernel run, std::string schema) : run(std::move(run)), schema(std::move(schema)) {}
  template <class Function, class Signature = SignatureOf<Function>>
  Kernel(Function function) : Kernel(function, Signature(), typename Signature::Indices()) {}

 private:
  template <class... T>
  static std::string list(const std::tuple<T...>*) {
    std::string text;
    int i = 0;
    ((text += (i ? ", " : "") + Boxed<std::decay_t<T>>::name() + " _" + std::to_string(i), ++i), ...);
    return "(" + text + ")";
  }

  template <class Function, class Result, class... Parameters, size_t... i>
  Kernel(Function function, Signature<Result, Parameters...>, std::index_sequence<i...>) {
    using Results = AsTuple<std::decay_t<Result>>;
    schema = list(static_cast<std::tuple<Parameters...>*>(nullptr)) + " -> " +
             list(static_cast<Results*>(nullptr));
    run = [function](uint64_t* stack, uint64_t, uint64_t) {
      std::tuple<decltype(Boxed<std::decay_t<Parameters>>::take(0))...> held{
          Boxed<std::decay_t<Parameters>>::take(stack[i])...};
      if constexpr (std::is_void_v<Result>) {
        function(std::get<i>(held)...);
      } else {
        auto store = [&](const auto&... results) {
          checkLaunches();  // now, since nothing frees what is on the stack of a call that throws
          ((*stack++ = Boxed<std::decay_t<decltype(results)>>::give(results)), ...);
        };
        std::apply(store, Results(function(std::get<i>(held)...)));
      }
    };
  }
};
}  // namespace ptxwheel::aten

// clang-format off
#define PTXWHEEL_FOR_DISPATCH_KEYS(X) \
  X(CPU) X(CUDA) X(Meta) X(Autograd) X(AutogradCUDA) X(CompositeExplicitAutograd) X(CompositeImplicitAutograd)
#define PTXWHEEL_FOR_TAGS(X) \
  X(cudagraph_unsafe) X(flexible_layout) X(needs_contiguous_strides) X(needs_exact_strides) \
  X(needs_fixed_stride_order) X(nondeterministic_bitwise) X(nondeterministic_seeded) X(pointwise) \
  X(pt2_compliant_tag)
// clang-format on

// torch numbers these differently from release to release, so they are known by name.
#define PTXWHEEL_NAMED(name) static constexpr const char* name = #name;
namespace c10 {
struct DispatchKey {
  PTXWHEEL_FOR_DISPATCH_KEYS(PTXWHEEL_NAMED)
};
}  // namespace c10
#undef PTXWHEEL_NAMED

namespace ptxwheel::aten {
#define PTXWHEEL_ENUMERATOR(name) name,
enum class Tag { PTXWHEEL_FOR_TAGS(PTXWHEEL_ENUMERATOR) };
#undef PTXWHEEL_ENUMERATOR
}  // namespace ptxwheel::aten
#ifndef PTXWHEEL_TORCH_HEADERS
namespace at {
using ptxwheel::aten::Tag;
}
#endif

namespace torch {
class Library {
  using Kernel = ptxwheel::aten::Kernel;
  using Tags = std::vector<ptxwheel::aten::Tag>;

 public:
  Library(std::string space, std::string key) : space_(std::move(space)), key_(std::move(key)) {}

  Library& def(const std::string& schema, const Tags& tags = {});
  // `schema` may be only a name.
  template <class Function, class = ptxwheel::aten::SignatureOf<Function>>
  Library& def(const std::string& schema, Function function, const Tags& tags = {}) {
    Kernel kernel(function);
    size_t bracket = schema.find('(');
    return def(bracket == schema.npos ? schema + kernel.schema : schema, tags)
        .impl(schema.substr(0, bracket), kernel);
  }
  Library& impl(const std::string& name, Kernel kernel) {
    return impl(name, key_.c_str(), std::move(kernel));
  }
  Library& impl(const std::string& name, DeviceType device, Kernel kernel) {
    return impl(name, device == kCUDA ? "CUDA" : device == kCPU ? "CPU" : "Meta", std::move(kernel));
  }
  Library& impl(const std::string& name, const char* key, Kernel kernel);
  // torch only names this module when a fake kernel is missing.
  Library& set_python_module(const char*, const char* = "") { return *this; }

 private:
  std::string space_, key_;
};
}  // namespace torch

#define PTXWHEEL_LIBRARY(space, key, m, body)                                \
  static void body(::torch::Library&);                                       \
  static const bool C10_CONCATENATE(body, _done) = [] {                      \
    ::torch::Library library(C10_STRINGIZE(space), ::c10::DispatchKey::key); \
    return body(library), true;                                              \
  }();                                                                       \
  void body(::torch::Library& m)
#define TORCH_LIBRARY_IMPL(space, key, m) \
  PTXWHEEL_LIBRARY(space, key, m, C10_CONCATENATE(torch_library_, __COUNTER__))
#define TORCH_LIBRARY(space, m) TORCH_LIBRARY_IMPL(space, CompositeImplicitAutograd, m)
#define TORCH_LIBRARY_FRAGMENT(space, m) TORCH_LIBRARY(space, m)
#define TORCH_FN(function) (function)
#define TORCH_SELECTIVE_NAME(name) name
#define TORCH_SELECTIVE_SCHEMA(schema) schema
