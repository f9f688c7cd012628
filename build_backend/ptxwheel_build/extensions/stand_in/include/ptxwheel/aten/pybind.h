// PYBIND11_MODULE, with functions, overloads, keywords, defaults, attributes and submodules.
#pragma once

#include <ptxwheel/aten/functions.h>
#include <ptxwheel/aten/python.h>

namespace pybind11 {
using object = ptxwheel::aten::Object;
using ptxwheel::aten::cast;

struct none : object {
  none() : object(object::none()) {}
};

struct arg {
  const char* name;
  object by_default;
  bool converts = true;

  explicit arg(const char* name) : name(name) {}
  template <class T>
  arg operator=(const T& value) const {
    arg result(*this);
    result.by_default = pybind11::cast(value);
    return result;
  }
  arg& noconvert(bool strict = true) { return converts = !strict, *this; }
};
struct kw_only {};
struct pos_only {};
namespace literals {
inline arg operator""_a(const char* name, size_t) { return arg(name); }
}  // namespace literals

class gil_scoped_release {
 public:
  gil_scoped_release();
  gil_scoped_release(const gil_scoped_release&) = delete;
  ~gil_scoped_release();

 private:
  ptxwheel::aten::BodysGil gil_;
  void* thread_;
  bool had_turn_;
};

class gil_scoped_acquire {
 public:
  gil_scoped_acquire();
  gil_scoped_acquire(const gil_scoped_acquire&) = delete;
  ~gil_scoped_acquire();

 private:
  int state_;
};

template <class Guard>
struct call_guard {};

template <class... Parameters>
struct OverloadCast {
  template <class Result>
  constexpr auto operator()(Result (*function)(Parameters...)) const {
    return function;
  }
};
template <class... Parameters>
constexpr OverloadCast<Parameters...> overload_cast{};

using value_error = c10::ValueError;
using type_error = c10::TypeError;
using index_error = c10::IndexError;
}  // namespace pybind11

namespace ptxwheel::aten {
// One C++ function under a Python name.
struct Overload {
  // Takes a value and a flag for each parameter. The result is empty if they are of the wrong types.
  std::function<Object(_object* const* values, const bool* converts)> invoke;
  std::vector<std::string> types;  // of the parameters
  std::string result, doc;
  std::vector<pybind11::arg> named;
  size_t positional_only = 0, keywords_from = SIZE_MAX;

  void add(const char* text) { doc = text; }
  void add(const pybind11::arg& parameter) { named.push_back(parameter); }
  void add(pybind11::kw_only) { keywords_from = named.size(); }
  void add(pybind11::pos_only) { positional_only = named.size(); }
  template <class Guard>
  void add(pybind11::call_guard<Guard>) {}
};
constexpr size_t kMostParameters = 128;

template <class Extra>
struct GuardOf {};
template <class Guard>
struct GuardOf<pybind11::call_guard<Guard>> {
  Guard guard;
};

// A body runs without the GIL, since a thread that it waits for needs the GIL for its first calls.
class WithoutGil {
 public:
  explicit WithoutGil(bool lets_go);
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() noexcept(false);  // at exit, Python ends a daemon thread by unwinding it from here

 private:
  void* thread_;
  bool before_;
};

#ifdef Py_LIMITED_API  // some source includes Python.h, whose functions need the GIL
constexpr bool kKeepsGil = true;
#else
constexpr bool kKeepsGil = false;
#endif

// A parameter that is a reference gets the held value itself, and any other has it moved in.
template <class Parameter, class Held>
decltype(auto) pass(Held& held) {
  if constexpr (std::is_lvalue_reference_v<Parameter>) {
    return held;
  } else {
    return std::move(held);
  }
}

template <class... Extras, class Function, class Result, class... Parameters, size_t... i>
Overload overloadOf(Function function, Signature<Result, Parameters...>, std::index_sequence<i...>) {
  static_assert(sizeof...(Parameters) <= kMostParameters);
  constexpr size_t names = (std::is_same_v<Extras, pybind11::arg> + ... + 0);
  static_assert(names == 0 || names == sizeof...(Parameters), "give one py::arg for each parameter, or none");
  Overload overload;
  overload.types = {Caster<std::decay_t<Parameters>>::name()...};
  overload.result = Caster<std::decay_t<Result>>::name();
  overload.invoke = [function](_object* const* values, const bool* converts) mutable -> Object {
    std::tuple<Caster<std::decay_t<Parameters>>...> casters;
    if (!(std::get<i>(casters).load(values[i], converts[i]) && ...)) return {};
    auto run = [&]() -> Result {
      using Releasing = pybind11::call_guard<pybind11::gil_scoped_release>;
      WithoutGil unlocked(!kKeepsGil && !(std::is_same_v<Extras, Releasing> || ...));
      [[maybe_unused]] std::tuple<GuardOf<Extras>...> guards;
      return function(pass<Parameters>(std::get<i>(casters).value)...);
    };
    if constexpr (std::is_void_v<Result>) {
      return run(), Object::none();
    } else {
      return aten::cast(run());
    }
  };
  return overload;
}
}  // namespace ptxwheel::aten

namespace pybind11 {
class module_ {
 public:
  struct Attribute {
    object owner;
    const char* name;
    void set(const object& value);
    template <class T>
    void operator=(const T& value) {
      set(pybind11::cast(value));
    }
  };

  explicit module_(object module) : module_object_(std::move(module)) {}
  Attribute attr(const char* name) const { return {module_object_, name}; }
  Attribute doc() const { return attr("__doc__"); }
  module_ def_submodule(const char* name, const char* doc = nullptr);

  template <class Function, class... Extras>
  module_& def(const char* name, Function function, const Extras&... extras) {
    using Signature = ptxwheel::aten::SignatureOf<Function>;
    auto overload =
        ptxwheel::aten::overloadOf<Extras...>(function, Signature(), typename Signature::Indices());
    (overload.add(extras), ...);
    return add(name, std::move(overload));
  }

 private:
  module_& add(const char* name, ptxwheel::aten::Overload overload);
  object module_object_;
};
using module = module_;

template <class... T>
struct class_ {
  static_assert(
      ptxwheel::aten::never<T...>,
      "ptxwheel's stand-in for pybind11 lacks py::class_: bind functions, and write the class in Python");
};
template <class T>
struct enum_ {
  static_assert(ptxwheel::aten::never<T>, "ptxwheel's stand-in for pybind11 lacks py::enum_: pass integers");
};
}  // namespace pybind11

namespace py = pybind11;

namespace torch {
template <class Function>
Function wrap_pybind_function(Function function) {
  return function;
}
}  // namespace torch

namespace ptxwheel::aten {
extern void (*module_body)(pybind11::module_&);
}

#define PYBIND11_MODULE(name, m, ...)                                                             \
  static void pybind11_module_body(::pybind11::module_&);                                         \
  static const bool pybind11_module_set = (::ptxwheel::aten::module_body = pybind11_module_body); \
  void pybind11_module_body(::pybind11::module_& m)
