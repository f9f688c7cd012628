// The part of CPython's stable C interface that the stand-in calls, and its helpers in Python. Python.h is
// not used, since its macros tie a library to builds of Python that have the GIL.
#pragma once

#include <ptxwheel/aten/pybind.h>

using PyObject = _object;

extern "C" {
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* values, ptrdiff_t positional, PyObject* keywords);
  int flags;
  const char* doc;
};
extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct, _Py_EllipsisObject;
extern PyObject PyBytes_Type, PyFloat_Type, PyList_Type, PyLong_Type, PyTuple_Type, PyUnicode_Type;

void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);

PyObject* PyErr_Occurred();
void PyErr_Clear();
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_NormalizeException(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_SetObject(PyObject* type, PyObject* value);
void PyErr_WriteUnraisable(PyObject*);

PyObject* PyImport_ImportModule(const char*);
PyObject* PyObject_GetAttrString(PyObject*, const char*);
int PyObject_SetAttrString(PyObject*, const char*, PyObject*);
PyObject* PyObject_CallObject(PyObject*, PyObject* arguments);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyObject_Type(PyObject*);
PyObject* PyObject_Repr(PyObject*);
PyObject* PyObject_Str(PyObject*);
int PyType_IsSubtype(PyObject*, PyObject*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyCapsule_New(void*, const char* name, void (*destructor)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char* name);

int PyIndex_Check(PyObject*);
int PyNumber_Check(PyObject*);
PyObject* PyNumber_Index(PyObject*);
PyObject* PyNumber_Long(PyObject*);
long long PyLong_AsLongLong(PyObject*);
unsigned long long PyLong_AsUnsignedLongLong(PyObject*);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyLong_FromUnsignedLongLong(unsigned long long);
double PyFloat_AsDouble(PyObject*);
PyObject* PyFloat_FromDouble(double);
const char* PyUnicode_AsUTF8AndSize(PyObject*, ptrdiff_t*);
PyObject* PyUnicode_DecodeUTF8(const char*, ptrdiff_t, const char* errors);
int PyUnicode_CompareWithASCIIString(PyObject*, const char*);
int PyBytes_AsStringAndSize(PyObject*, char**, ptrdiff_t*);
PyObject* PyTuple_New(ptrdiff_t);
ptrdiff_t PyTuple_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ptrdiff_t);
int PyTuple_SetItem(PyObject*, ptrdiff_t, PyObject*);
PyObject* PyList_New(ptrdiff_t);
PyObject* PyList_GetItem(PyObject*, ptrdiff_t);
int PyList_SetItem(PyObject*, ptrdiff_t, PyObject*);
int PySequence_Check(PyObject*);
PyObject* PySequence_Tuple(PyObject*);
PyObject* PySequence_List(PyObject*);
PyObject* PySlice_New(PyObject* start, PyObject* stop, PyObject* step);
}

namespace ptxwheel::aten {
enum class Helpers { Calls, Module, Operators };  // ptxwheel.host.torch_calls, and so on

// These need the GIL.
Object helper(Helpers module, const char* function, const std::vector<Object>& arguments);
// Makes the C++ exception that is being handled Python's current one.
void raiseInPython();
// And the reverse.
[[noreturn]] void throwPythonError();

template <class Result>
Result resultOf(const Object& object) {
  Caster<Result> caster;
  TORCH_CHECK_TYPE(caster.load(object.ptr(), true), "Expected ", caster.name(), " from torch");
  return std::move(caster.value);
}

// For what torch's C interface lacks: a function of ptxwheel.host.torch_calls, with or without the GIL.
template <class Result, class... Values>
Result askTorch(const char* function, const Values&... values) {
  pybind11::gil_scoped_acquire gil;
  return resultOf<Result>(helper(Helpers::Calls, function, {toPython(Argument(values))...}));
}

// Why an operator could not be registered while the library loaded. The import raises it. This is a
// pointer because other files' initializers set it, and a constructor here could run after them.
extern std::exception_ptr* registration_failure;
}  // namespace ptxwheel::aten
