// Values and exceptions, between C++ and Python.
#include "python_c.h"
#include "torch_c.h"

namespace ptxwheel::aten {
namespace {

// An exception of Python's on its way through C++, where it may be caught as a c10::Error.
struct PythonError : c10::Error {
  std::shared_ptr<PyObject> exception;
  PythonError(const std::string& message, PyObject* owned) : Error(message), exception(owned, drop) {}

  static void drop(PyObject* exception) {
    if (!Py_IsInitialized()) return;
    pybind11::gil_scoped_acquire gil;
    Py_DecRef(exception);
  }
};

Object attribute(PyObject* owner, const char* name) {
  return Object::own(PyObject_GetAttrString(owner, name));
}

// These are not statics with initializers: importing lets go of the GIL, and their locks could then deadlock.
PyObject* imported(Helpers helpers) {
  static constexpr const char* names[] = {"ptxwheel.host.torch_calls", "ptxwheel.host.torch_module",
                                          "ptxwheel.host.torch_operators"};
  static std::atomic<PyObject*> modules[std::size(names)];
  auto& module = modules[int(helpers)];
  if (!module) module = Object::own(PyImport_ImportModule(names[int(helpers)])).release();
  return module;
}

PyObject* remembered(std::atomic<PyObject*>& slot, const char* name) {
  if (!slot) slot = attribute(imported(Helpers::Calls), name).release();
  return slot;
}

bool isInstance(PyObject* value, PyObject* type) {
  return PyType_IsSubtype(Object::own(PyObject_Type(value)).ptr(), type);
}

// Whether the conversion that has just ended succeeded.
bool converted() { return !PyErr_Occurred() || (PyErr_Clear(), false); }

template <class Integer, class Read>
bool loadInteger(PyObject* from, bool convert, Integer& to, Read read) {
  if (!PyIndex_Check(from) && !(convert && PyNumber_Check(from) && !isInstance(from, &PyFloat_Type)))
    return false;
  PyObject* whole = convert ? PyNumber_Long(from) : PyNumber_Index(from);
  if (whole) to = read(Object::own(whole).ptr());
  return converted();
}

// The rarer conversions are functions in Python, which give None for a value of another type.
template <class T>
bool loadWith(const char* function, PyObject* from, T& to) {
  Object plain = helper(Helpers::Calls, function, {Object::share(from), cast(bool(ptxwheelOnCpu()))});
  return !plain.is_none() && (to = resultOf<T>(plain), true);
}

template <class... Kinds>
bool isAny(const std::exception& error) {
  return (dynamic_cast<const Kinds*>(&error) || ...);
}

const char* pythonClassOf(const std::exception& error) {
  if (isAny<std::domain_error, std::invalid_argument, std::length_error, std::range_error>(error))
    return "ValueError";
  if (isAny<std::out_of_range>(error)) return "IndexError";
  if (isAny<std::overflow_error>(error)) return "OverflowError";
  return isAny<std::bad_alloc>(error) ? "MemoryError" : "RuntimeError";
}

void raise(const char* builtin, std::string_view message) {
  PyErr_SetObject(attribute(Object::own(PyImport_ImportModule("builtins")).ptr(), builtin).ptr(),
                  Object::own(PyUnicode_DecodeUTF8(message.data(), message.size(), "replace")).ptr());
}

}  // namespace

Object::~Object() {
  if (!pointer_) return;
  BodysGil gil;
  Py_DecRef(pointer_);
}
Object Object::own(PyObject* result) {
  if (!result) throwPythonError();
  Object object;
  object.pointer_ = result;
  return object;
}
Object Object::share(PyObject* borrowed) {
  BodysGil gil;
  return borrowed ? (Py_IncRef(borrowed), own(borrowed)) : Object();
}
Object Object::none() { return share(&_Py_NoneStruct); }
bool Object::is_none() const { return isNone(pointer_); }
bool isListOrTuple(PyObject* value) {
  return isInstance(value, &PyTuple_Type) || isInstance(value, &PyList_Type);
}
bool isNone(PyObject* value) { return value == &_Py_NoneStruct; }

Object helper(Helpers module, const char* function, const std::vector<Object>& arguments) {
  Object callable = attribute(imported(module), function);
  return Object::own(PyObject_CallObject(callable.ptr(), toPython(arguments, true).ptr()));
}

void throwPythonError() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  std::string message;
  load(Object::own(PyObject_Str(value)).ptr(), false, message);
  throw PythonError(message, value);
}

void raiseInPython() {
  try {
    throw;
  } catch (const PythonError& error) {
    PyErr_SetObject(Object::own(PyObject_Type(error.exception.get())).ptr(), error.exception.get());
  } catch (const c10::Error& error) {
    raise(error.python_class, error.what());
  } catch (const std::exception& error) {
    raise(pythonClassOf(error), error.what());
  } catch (...) {
    if (!std::current_exception()) throw;  // Python is ending this thread
    raise("RuntimeError", "Caught an unknown exception!");
  }
}

bool load(PyObject* from, bool convert, bool& to) {
  if (from == &_Py_TrueStruct || from == &_Py_FalseStruct) return to = from == &_Py_TrueStruct, true;
  Object truth = helper(Helpers::Module, "truth_of", {Object::share(from), cast(convert)});
  return !truth.is_none() && load(truth.ptr(), false, to);
}

bool load(PyObject* from, bool convert, int64_t& to) {
  return loadInteger(from, convert, to, PyLong_AsLongLong);
}
bool load(PyObject* from, bool convert, uint64_t& to) {
  return loadInteger(from, convert, to, PyLong_AsUnsignedLongLong);
}

bool load(PyObject* from, bool convert, double& to) {
  if (!convert && !isInstance(from, &PyFloat_Type)) return false;
  to = PyFloat_AsDouble(from);
  return converted();
}

bool load(PyObject* from, bool, std::string& to) {
  ptrdiff_t size;
  char* text = const_cast<char*>(PyUnicode_AsUTF8AndSize(from, &size));
  if (!converted()) PyBytes_AsStringAndSize(from, &text, &size);
  return converted() && (to.assign(text, size), true);
}

bool load(PyObject* from, bool, at::Tensor& to) {
  static std::atomic<PyObject*> type, to_handle;
  if (!isInstance(from, remembered(type, "Tensor"))) return false;
  Object capsule =
      Object::own(PyObject_CallFunctionObjArgs(remembered(to_handle, "handle_of"), from, nullptr));
  to = at::Tensor::adopt(static_cast<Handle>(PyCapsule_GetPointer(capsule.ptr(), nullptr)));
  return true;
}

bool load(PyObject* from, bool, c10::Scalar& to) {
  auto as = [&](auto value) { return load(from, false, value) && (to = value, true); };
  if (from == &_Py_TrueStruct || from == &_Py_FalseStruct) return as(false);
  return isInstance(from, &PyLong_Type) ? as(int64_t()) : as(0.0);
}

bool load(PyObject* from, bool, c10::ScalarType& to) {
  int8_t number;
  return loadWith("number_of_dtype", from, number) && (to = c10::ScalarType(number), true);
}

bool load(PyObject* from, bool, c10::Device& to) {
  std::string name;
  return loadWith("name_of_device", from, name) && (to = name, true);
}

bool load(PyObject* from, bool, std::vector<Object>& to) {
  if (!PySequence_Check(from) || isInstance(from, &PyUnicode_Type) || isInstance(from, &PyBytes_Type))
    return false;
  PyObject* tuple = PySequence_Tuple(from);
  if (!converted()) return false;
  Object items = Object::own(tuple);
  for (ptrdiff_t i = 0; i < PyTuple_Size(items.ptr()); ++i)
    to.push_back(Object::share(PyTuple_GetItem(items.ptr(), i)));
  return true;
}

Object toPython(uint64_t value) { return Object::own(PyLong_FromUnsignedLongLong(value)); }

Object toPython(const std::vector<Object>& items, bool as_tuple) {
  Object tuple = Object::own(PyTuple_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i) PyTuple_SetItem(tuple.ptr(), i, Object(items[i]).release());
  return as_tuple ? tuple : Object::own(PySequence_List(tuple.ptr()));
}

Object toPython(const Argument& value) {
  using Kind = Argument::Kind;
  switch (value.kind) {
    case Kind::None:
      return Object::none();
    case Kind::Bool:
      return Object::share(value.word ? &_Py_TrueStruct : &_Py_FalseStruct);
    case Kind::Integer:
      return Object::own(PyLong_FromLongLong(value.word));
    case Kind::Real:
      return Object::own(PyFloat_FromDouble(unboxReal(value.word)));
    case Kind::Scalar: {
      auto& scalar = *static_cast<const c10::Scalar*>(value.address);
      return scalar.isBoolean()         ? cast(scalar.toBool())
             : scalar.isFloatingPoint() ? cast(scalar.toDouble())
                                        : cast(scalar.toLong());
    }
    case Kind::Dtype:
      return helper(Helpers::Calls, "dtype_numbered", {cast(value.word)});
    case Kind::Device:
      return helper(Helpers::Calls, "device_named",
                    {cast(unboxDevice(value.word).str()), cast(bool(ptxwheelOnCpu()))});
    case Kind::Format:
      return helper(Helpers::Calls, "memory_format_numbered", {cast(value.word)});
    case Kind::Text:
      return Object::own(PyUnicode_DecodeUTF8(static_cast<const char*>(value.address), value.word, nullptr));
    case Kind::Tensor: {
      static std::atomic<PyObject*> from_handle;
      auto& tensor = *static_cast<const at::Tensor*>(value.address);
      if (!tensor.defined()) return Object::none();
      PyObject* convert = remembered(from_handle, "tensors_of");
      Object capsule = Object::own(PyCapsule_New(tensor.share(), nullptr, nullptr));
      Object list = Object::own(PyList_New(1));
      PyList_SetItem(list.ptr(), 0, capsule.release());
      list = Object::own(PyObject_CallFunctionObjArgs(convert, list.ptr(), nullptr));
      return Object::share(PyList_GetItem(list.ptr(), 0));
    }
    case Kind::Integers:
      return cast(c10::IntArrayRef(static_cast<const int64_t*>(value.address), value.word));
    case Kind::Tensors:
      return Caster<std::vector<at::Tensor>>::cast(
          at::TensorList(static_cast<const at::Tensor*>(value.address), value.word));
  }
  __builtin_unreachable();
}

}  // namespace ptxwheel::aten

namespace pybind11 {
gil_scoped_acquire::gil_scoped_acquire() : state_(PyGILState_Ensure()) {}
gil_scoped_acquire::~gil_scoped_acquire() { PyGILState_Release(state_); }
}  // namespace pybind11
