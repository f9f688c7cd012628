// The functions of a module: matching a call's arguments to an overload, and reporting what it threw.
#include <pthread.h>
#include <ptxwheel/aten/cuda_errors.h>
#include <ptxwheel/host.h>

#include <deque>

#include "python_c.h"

namespace ptxwheel::aten {

void (*module_body)(pybind11::module_&);
std::exception_ptr* registration_failure;

namespace {

constexpr int kFastCallWithKeywords = 0x80 | 0x2;

struct Call {
  PyObject* const* values;  // the positional ones, then those of the keywords
  size_t positional;
  PyObject* keywords;  // a tuple of names, or null

  size_t keywordCount() const { return keywords ? PyTuple_Size(keywords) : 0; }
};

// Puts a value in each parameter's place. False if one is missing or left over.
bool arrange(const Overload& overload, const Call& call, PyObject** values) {
  size_t count = overload.types.size(), keywords = call.keywordCount(), used = 0;
  if (call.positional > std::min(count, overload.keywords_from)) return false;
  std::copy_n(call.values, call.positional, values);
  for (size_t i = call.positional; i < count; ++i) {
    if (overload.named.empty()) return false;
    values[i] = overload.named[i].by_default.ptr();
    for (size_t k = 0; k < keywords && i >= overload.positional_only; ++k) {
      if (PyUnicode_CompareWithASCIIString(PyTuple_GetItem(call.keywords, k), overload.named[i].name) == 0) {
        values[i] = call.values[call.positional + k];
        ++used;
      }
    }
    if (!values[i]) return false;
  }
  return used == keywords;
}

std::string signatureOf(const Overload& overload) {
  std::string text;
  for (size_t i = 0; i < overload.types.size(); ++i) {
    text += c10::str(i ? ", " : "", i == overload.keywords_from ? "*, " : "");
    text += c10::str(overload.named.empty() ? c10::str("arg", i) : overload.named[i].name, ": ",
                     overload.types[i]);
    if (!overload.named.empty() && overload.named[i].by_default.ptr()) {
      text += " = " + resultOf<std::string>(Object::own(PyObject_Repr(overload.named[i].by_default.ptr())));
    }
  }
  return "(" + text + ") -> " + overload.result;
}

struct Function {
  std::string name, doc;
  std::deque<Overload> overloads;
  PyMethodDef definition;

  Object operator()(const Call& call) const {
    PyObject* values[kMostParameters];
    bool converts[kMostParameters];
    // An overload that needs no conversion wins over an earlier one that does.
    for (int convert = overloads.size() == 1; convert <= 1; ++convert) {
      for (const Overload& overload : overloads) {
        if (!arrange(overload, call, values)) continue;
        std::fill_n(converts, overload.types.size(), convert);
        for (size_t i = 0; i < overload.named.size(); ++i) converts[i] &= overload.named[i].converts;
        if (Object result = overload.invoke(values, converts); result.ptr()) return result;
      }
    }
    throw c10::TypeError(mismatch(call));
  }

  std::string mismatch(const Call& call) const {
    std::string text =
        name + "(): incompatible function arguments. The following argument types are supported:\n";
    for (size_t i = 0; i < overloads.size(); ++i)
      text += c10::str("    ", i + 1, ". ", signatureOf(overloads[i]), "\n");
    std::vector<Object> values;
    for (size_t i = 0; i < call.positional + call.keywordCount(); ++i)
      values.push_back(Object::share(call.values[i]));
    Object keywords = call.keywords ? Object::share(call.keywords) : toPython({}, true);
    return text + "\nInvoked with: " +
           resultOf<std::string>(
               helper(Helpers::Module, "describe_call", {toPython(values, true), keywords}));
  }
};

// Bound functions take turns. Their authors count on the GIL for that, but their bodies let go of it.
std::mutex turn;
thread_local bool has_turn, body_let_go;

// The thread whose turn it was does not exist in a forked child.
[[gnu::constructor]] void freeTurnInChildren() {
  pthread_atfork(nullptr, nullptr, [] {
    if (!has_turn) new (&turn) std::mutex;
  });
}

class Turn {
 public:
  Turn() : is_outermost_(!std::exchange(has_turn, true)) {
    if (!is_outermost_ || turn.try_lock()) return;
    void* thread = PyEval_SaveThread();
    turn.lock();
    PyEval_RestoreThread(thread);
  }
  ~Turn() {
    if (is_outermost_) has_turn = false, turn.unlock();
  }

 private:
  bool is_outermost_;
};

// Runs what Python called. A failed launch wins over what the C++ code made of it, and is raised even if
// ignored.
template <class Body>
PyObject* guarded(Body body) {
  Turn mine;
  ptxwheelBeginCall();
  try {
    Object result = body();
    return ptxwheelEndCall() ? nullptr : result.release();
  } catch (...) {
    cudaGetLastError();  // or a later call would be blamed for it
    if (!ptxwheelEndCall()) raiseInPython();
    return nullptr;
  }
}

PyObject* enter(PyObject* self, PyObject* const* values, ptrdiff_t positional, PyObject* keywords) {
  auto& function = *static_cast<Function*>(PyCapsule_GetPointer(self, nullptr));
  return guarded([&] {
    Object result = function({values, size_t(positional), keywords});
    checkLaunches();
    return result;
  });
}

}  // namespace

WithoutGil::WithoutGil(bool lets_go)
    : thread_(lets_go ? PyEval_SaveThread() : nullptr), before_(std::exchange(body_let_go, lets_go)) {}

WithoutGil::~WithoutGil() noexcept(false) {
  body_let_go = before_;
  if (thread_) PyEval_RestoreThread(thread_);
}

BodysGil::BodysGil() {
  if (body_let_go) state_ = PyGILState_Ensure();
}

BodysGil::~BodysGil() {
  if (state_) PyGILState_Release(*state_);
}
}  // namespace ptxwheel::aten

namespace pybind11 {
using namespace ptxwheel::aten;

gil_scoped_release::gil_scoped_release()
    : thread_(PyEval_SaveThread()), had_turn_(std::exchange(has_turn, false)) {
  if (had_turn_) turn.unlock();
}

gil_scoped_release::~gil_scoped_release() {
  if (had_turn_) turn.lock(), has_turn = true;
  PyEval_RestoreThread(thread_);
}

void module_::Attribute::set(const object& value) {
  BodysGil gil;
  if (PyObject_SetAttrString(owner.ptr(), name, value.ptr())) throwPythonError();
}

module_ module_::def_submodule(const char* name, const char* doc) {
  BodysGil gil;
  return module_(helper(Helpers::Module, "submodule", {module_object_, cast(name), cast(doc)}));
}

module_& module_::add(const char* name, Overload overload) {
  BodysGil gil;
  // A function lives as long as its library, which is never unloaded.
  static auto& functions = *new std::map<std::pair<PyObject*, std::string>, Function*>;
  Function*& function = functions[{module_object_.ptr(), name}];
  bool is_new = !function;
  if (is_new) Py_IncRef(module_object_.ptr());  // or another module could take its address
  if (is_new) function = new Function{name, "", {}, {}};
  function->doc +=
      c10::str(name, signatureOf(overload), "\n", overload.doc.empty() ? "" : "\n" + overload.doc + "\n");
  function->overloads.push_back(std::move(overload));
  function->definition = {function->name.c_str(), enter, kFastCallWithKeywords, function->doc.c_str()};
  if (is_new) {
    object self = object::own(PyCapsule_New(function, nullptr, nullptr));
    object module_name = object::own(PyObject_GetAttrString(module_object_.ptr(), "__name__"));
    attr(name) = object::own(PyCFunction_NewEx(&function->definition, self.ptr(), module_name.ptr()));
  }
  return *this;
}
}  // namespace pybind11

extern "C" __attribute__((visibility("default"))) PyObject* ptxwheel_fill_module(PyObject* module) {
  using namespace ptxwheel::aten;
  return guarded([&] {
    if (registration_failure) std::rethrow_exception(*registration_failure);
    pybind11::module_ filled(Object::share(module));
    if (module_body) module_body(filled);
    return Object::none();
  });
}
