// All that passes between the library and Python: binding imports, exceptions, and the module's start.
#include <cstdio>
#include <cstring>
#include <new>
#include <stdexcept>

#include "runtime.hpp"

using ptxwheel::thread;

// Every CPython has these, and they need no layout of an object.
struct PyObject;
extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
PyObject* PyImport_ImportModule(const char*);
PyObject* PyObject_CallMethod(PyObject*, const char*, const char*, ...);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, long);
int PyObject_IsTrue(PyObject*);
void PyErr_Fetch(PyObject**, PyObject**, PyObject**);
void PyErr_Restore(PyObject*, PyObject*, PyObject*);
void PyErr_NormalizeException(PyObject**, PyObject**, PyObject**);
void PyErr_Clear();
PyObject* PyObject_Str(PyObject*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, long*);
PyObject* PyModuleDef_Init(void*);
void Py_DecRef(PyObject*);

extern const char ptxwheel_identity[];  // JSON, from the build
}

namespace {

// Python calls this when it has caught an exception on the library's behalf. A call's first one counts.
enum Outcome { NO_CALLER, FIRST, LATER };
Outcome note_failure(int status, const char* message) {
  const Outcome outcome = !thread.in_call ? NO_CALLER : thread.failure_status ? LATER : FIRST;
  if (outcome != LATER) {
    thread.failure_status = cudaError_t(status);
    snprintf(thread.failure, sizeof thread.failure, "%s", message);
  }
  return outcome;
}

PyObject* extension;  // this library's `Extension`

// Calls a method of it. The caller holds the GIL.
template <class... Arguments>
PyObject* ask(const char* method, const char* format, Arguments... arguments) {
  if (!extension) {
    PyObject* module = PyImport_ImportModule("ptxwheel.host.extension");
    if (!module) return nullptr;
    PyObject* attached = PyObject_CallMethod(module, "attach", "sK", ptxwheel_identity, &note_failure);
    Py_DecRef(module);
    if (!attached) return nullptr;
    extension = attached;  // a thread that got here first was given the same
  }
  return PyObject_CallMethod(extension, method, format, arguments...);
}

// For an exception that Python could not keep for the caller, as when ptxwheel is not installed.
void note_current_exception() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  PyObject* text = PyObject_Str(value);
  const char* message = text ? PyUnicode_AsUTF8AndSize(text, nullptr) : nullptr;
  if (note_failure(cudaErrorInitializationError, message ? message : "ptxwheel failed") == NO_CALLER)
    fprintf(stderr, "ptxwheel: %s\n", thread.failure);
  for (PyObject* each : {type, value, traceback, text}) Py_DecRef(each);
  PyErr_Clear();
}

long failed() { return thread.failure_status; }
const char* described() { return thread.failure; }
long succeeded() { return cudaSuccess; }
long unloading() { return cudaErrorCudartUnloading; }

// Static destructors outlive Python. What they release, the end of the process releases.
void* after_python(const char* name) {
  for (const char* verb :
       {"Free", "Destroy", "Release", "Unmap", "Unregister", "Synchronize", "Ctx", "Revoke"})
    if (strstr(name, verb)) return (void*)succeeded;
  return (void*)unloading;
}

// Host code that calls `exit` on an error would take the explanation with it.
__attribute__((destructor)) void explain_at_exit() {
  if (thread.in_call && thread.failure_status) fprintf(stderr, "ptxwheel: %s\n", thread.failure);
}

int fill_module(PyObject* module) {
  PyObject* result = ask("fill", "(O)", module);
  Py_DecRef(result);
  return result ? 0 : -1;
}

}  // namespace

// One imported function. x86_64.S lays these out.
struct Import {
  void* slot;  // where a call jumps: at first to the code that calls `ptxwheel_bind`
  const char* name;
  void* in_python;  // such an address never goes into the slot, since it dies with Python
};

extern "C" void* ptxwheel_bind(Import* import) {
  if (!Py_IsInitialized()) return after_python(import->name);
  if (void* known = __atomic_load_n(&import->in_python, __ATOMIC_ACQUIRE)) return known;
  const int state = PyGILState_Ensure();
  PyObject *type, *value, *traceback;  // a destructor may get here while an exception is set
  PyErr_Fetch(&type, &value, &traceback);
  void* address = nullptr;
  if (PyObject* found = ask("resolve", "(s)", import->name)) {
    address = PyLong_AsVoidPtr(PyTuple_GetItem(found, 0));
    void** place = PyObject_IsTrue(PyTuple_GetItem(found, 1)) ? &import->in_python : &import->slot;
    if (address) __atomic_store_n(place, address, __ATOMIC_RELEASE);
    Py_DecRef(found);
  } else {
    note_current_exception();
  }
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
  if (address) return address;
  // Host code asks a library to describe the status that it just got, and prints the answer.
  const char* name = import->name;
  const bool gives_text = strstr(name, "String") || strstr(name, "StatusName") || strstr(name, "ErrorName");
  return gives_text && strncmp(name, "cuGet", 5) ? (void*)described : (void*)failed;
}

extern "C" void ptxwheelBeginCall() {
  thread.in_call = true;
  thread.failure_status = cudaSuccess;
}

extern "C" const char* ptxwheelFailure() { return thread.failure_status ? thread.failure : nullptr; }

extern "C" int ptxwheelEndCall() {
  thread.in_call = false;
  if (!thread.failure_status) return 0;
  thread.failure_status = thread.last_error = cudaSuccess;  // the exception reports it, and no later call
  PyErr_Clear();
  ask("raise_failure", "(y)", thread.failure);
  return 1;
}

extern "C" void ptxwheel_invoke(void* function, void* registers);

// `load_library` calls each function through this, with the GIL, so that ctypes sees the exception it sets.
extern "C" void ptxwheel_guard(void* function, void* registers) {
  if (!PyGILState_Check()) return ptxwheel_invoke(function, registers);  // C was given it as a callback
  const char* kind = nullptr;
  char message[sizeof thread.failure];
  auto caught = [&](const char* name, const char* text) {
    kind = name;
    snprintf(message, sizeof message, "%s", text);
  };
  void* python = PyEval_SaveThread();
  ptxwheelBeginCall();
  try {
    ptxwheel_invoke(function, registers);
  } catch (const std::bad_alloc& error) {
    caught("MemoryError", error.what());
  } catch (const std::out_of_range& error) {
    caught("IndexError", error.what());
  } catch (const std::invalid_argument& error) {
    caught("ValueError", error.what());
  } catch (const std::domain_error& error) {
    caught("ValueError", error.what());
  } catch (const std::length_error& error) {
    caught("ValueError", error.what());
  } catch (const std::exception& error) {
    caught("RuntimeError", error.what());
  } catch (const char* text) {
    caught("RuntimeError", text);
  } catch (...) {
    if (!std::current_exception()) throw;  // the thread is being ended
    caught("RuntimeError", "The library threw an exception that is no std::exception.");
  }
  PyEval_RestoreThread(python);
  if (!ptxwheelEndCall() && kind) ask("raise_thrown", "sy", kind, message);
}

// PyInit_NAME jumps here. Python makes the definition, whose layout differs between its builds.
extern "C" PyObject* ptxwheel_module() {
  PyObject* address = ask("definition", "(K)", &fill_module);
  if (!address) return nullptr;
  void* definition = PyLong_AsVoidPtr(address);
  Py_DecRef(address);
  return PyModuleDef_Init(definition);
}

extern "C" int ptxwheelOnCpu() {
  static int known = -1;
  int on_cpu = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (on_cpu < 0 && !ptxwheelPythonOnCpu(&on_cpu)) __atomic_store_n(&known, on_cpu, __ATOMIC_RELAXED);
  return on_cpu > 0;
}

extern "C" uint64_t ptxwheelAllow(const void* begin, size_t bytes, const char* name) {
  uint64_t token = 0;
  if (ptxwheelOnCpu()) ptxwheelPythonAllow(begin, bytes, name, &token);
  return token;
}

extern "C" void ptxwheelRevoke(uint64_t token) {
  if (token) ptxwheelPythonRevoke(token);
}
