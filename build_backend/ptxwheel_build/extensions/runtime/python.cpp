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
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
int PyCallable_Check(PyObject*);
int PyException_SetTraceback(PyObject*, PyObject*);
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
  const Outcome outcome = !thread.calls ? NO_CALLER : thread.failure_status ? LATER : FIRST;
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

// Hands the current exception to Python, which keeps it for the caller. It is caught here and not there,
// because Ctrl-C can strike a Python function before its `try`. Returns the status that stands for it.
long keep_exception() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback) PyException_SetTraceback(value, traceback);
  PyObject* answer = ask("fail", "(O)", value);
  const long status = answer ? long(PyLong_AsVoidPtr(answer)) : cudaErrorInitializationError;
  if (!answer) {  // as when ptxwheel is not installed
    PyErr_Clear();
    answer = PyObject_Str(value);
    const char* message = answer ? PyUnicode_AsUTF8AndSize(answer, nullptr) : nullptr;
    if (note_failure(status, message ? message : "it cannot start") == NO_CALLER)
      fprintf(stderr, "ptxwheel: %s\n", thread.failure);
  }
  for (PyObject* each : {type, value, traceback, answer}) Py_DecRef(each);
  PyErr_Clear();
  return status;
}

// An import that has been dealt with already jumps here for its result.
thread_local long result;
long give_result() { return result; }
void* returning(long value) {
  result = value;
  return (void*)give_result;
}

// Static destructors outlive Python. What they release, the end of the process releases.
void* after_python(const char* name) {
  for (const char* verb :
       {"Free", "Destroy", "Release", "Unmap", "Unregister", "Synchronize", "Ctx", "Revoke"})
    if (strstr(name, verb)) return returning(cudaSuccess);
  return returning(cudaErrorCudartUnloading);
}

// Host code that calls `exit` on an error would take the explanation with it.
__attribute__((destructor)) void explain_at_exit() {
  if (thread.calls && thread.failure_status) fprintf(stderr, "ptxwheel: %s\n", thread.failure);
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
  PyObject* in_python;  // a function that is written in Python never gets into the slot
};

// As x86_64.S saves them.
struct Registers {
  uint64_t integers[6], count;
  const uint64_t* on_stack;
  double vectors[8][2];
};

namespace {

void* call_python(PyObject* function, const Registers& registers) {
  struct {
    uint64_t integers[24];
    double reals[8];
  } arguments;
  memcpy(arguments.integers, registers.integers, sizeof registers.integers);
  memcpy(arguments.integers + 6, registers.on_stack, sizeof arguments.integers - sizeof registers.integers);
  for (int i = 0; i < 8; ++i) arguments.reals[i] = registers.vectors[i][0];
  PyObject* answer = PyObject_CallFunction(function, "(K)", &arguments);
  const long status = answer ? long(PyLong_AsVoidPtr(answer)) : keep_exception();
  Py_DecRef(answer);
  return returning(status);
}

void* bind(Import& import, const Registers& registers) {
  if (PyObject* known = __atomic_load_n(&import.in_python, __ATOMIC_ACQUIRE))
    return call_python(known, registers);
  PyObject* found = ask("resolve", "(s)", import.name);
  if (!found) {
    const long status = keep_exception();
    // Host code asks a library to describe the status that it just got, and prints the answer.
    const bool gives_text = strstr(import.name, "String") || strstr(import.name, "StatusName");
    return returning(gives_text && strncmp(import.name, "cuGet", 5) ? long(thread.failure) : status);
  }
  if (PyCallable_Check(found)) {
    __atomic_store_n(&import.in_python, found, __ATOMIC_RELEASE);
    return call_python(found, registers);
  }
  void* address = PyLong_AsVoidPtr(found);
  Py_DecRef(found);
  __atomic_store_n(&import.slot, address, __ATOMIC_RELEASE);
  return address;
}

}  // namespace

// Returns where the call of an import is to go on.
extern "C" void* ptxwheel_bind(Import* import, const Registers* registers) {
  if (!Py_IsInitialized()) return after_python(import->name);
  // As on a GPU, no kernel runs after one has failed. That also lets Ctrl-C end a loop of launches.
  if (thread.calls && thread.failure_status && strstr(import->name, "Launch"))
    return returning(thread.failure_status);
  const int state = PyGILState_Ensure();
  PyObject *type, *value, *traceback;  // a destructor may get here while an exception is set
  PyErr_Fetch(&type, &value, &traceback);
  void* next = bind(*import, *registers);
  const long kept = result;  // releasing the GIL may run destructors that call imports
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
  result = kept;
  return next;
}

extern "C" void ptxwheelBeginCall() {
  if (!thread.calls++) thread.failure_status = cudaSuccess;
}

extern "C" const char* ptxwheelFailure() { return thread.failure_status ? thread.failure : nullptr; }

extern "C" int ptxwheelEndCall() {
  if (thread.calls) --thread.calls;
  if (!thread.failure_status) return 0;
  thread.failure_status = thread.last_error = cudaSuccess;  // the exception reports it, and no later call
  PyErr_Clear();
  ask("raise_failure", "(y)", thread.failure);
  return 1;
}

extern "C" void ptxwheel_invoke(void* function, Registers* registers);

// `load_library` calls each function through this, with the GIL, so that ctypes sees the exception it sets.
extern "C" void ptxwheel_guard(void* function, Registers* registers) {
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

// For sources that define no module. Python makes the definition, whose layout differs between its builds.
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
