// Runs the library's static initializers. Those that register operators or call CUDA run Python.
//
// That must not happen inside dlopen. Another thread could take the GIL, start to load a library, and wait
// for the loader's lock, which this thread holds while it waits for the GIL. So an import runs them later, in
// PyInit_NAME. A library that is opened by its path gets no such call, and runs them at once.
#include <dlfcn.h>

#include <cstring>
#include <initializer_list>

struct PyObject;
using Initializer = void (*)(int, char**, char**);

#pragma GCC visibility push(default)
extern "C" {
int Py_IsInitialized();
int PyGILState_Check();
PyObject* PyEval_GetGlobals();
PyObject* PyEval_GetLocals();
PyObject* PyMapping_GetItemString(PyObject*, const char*);
PyObject* PySequence_GetItem(PyObject*, long);
PyObject* PyObject_GetAttrString(PyObject*, const char*);
PyObject* PyUnicode_EncodeFSDefault(PyObject*);
char* PyBytes_AsString(PyObject*);
void PyErr_Clear();
void Py_DecRef(PyObject*);
}
#pragma GCC visibility push(hidden)
extern "C" {
extern const Initializer ptxwheel_first_initializer[], ptxwheel_initializers_end[];  // from start.ld
PyObject* ptxwheel_module();
[[gnu::weak]] PyObject* ptxwheel_own_module();  // the sources' PyInit_NAME, which the build renames
}

namespace {

struct {
  int count;
  char **arguments, **environment;
} process;
bool has_started;

void run_initializers() {
  if (has_started) return;
  has_started = true;
  for (const Initializer* each = ptxwheel_first_initializer; each != ptxwheel_initializers_end; ++each)
    (*each)(process.count, process.arguments, process.environment);
}

// An import loads an extension from importlib's `_call_with_frames_removed(f, *args)`, with the module's spec
// in `args`. Looking there runs no bytecode, so the GIL stays with this thread.
bool is_being_imported() {
  if (!Py_IsInitialized() || !PyGILState_Check() || !PyEval_GetGlobals()) return false;
  PyObject* importer = PyMapping_GetItemString(PyEval_GetGlobals(), "_call_with_frames_removed");
  PyObject* locals = importer ? PyEval_GetLocals() : nullptr;
  PyObject* args = locals ? PyMapping_GetItemString(locals, "args") : nullptr;
  PyObject* spec = args ? PySequence_GetItem(args, 0) : nullptr;
  PyObject* origin = spec ? PyObject_GetAttrString(spec, "origin") : nullptr;
  PyObject* path = origin ? PyUnicode_EncodeFSDefault(origin) : nullptr;
  Dl_info own;
  const bool is_own = path && dladdr(&process, &own) && !strcmp(PyBytes_AsString(path), own.dli_fname);
  for (PyObject* each : {importer, args, spec, origin, path}) Py_DecRef(each);
  PyErr_Clear();
  return is_own;
}

}  // namespace

// The dynamic loader calls this.
extern "C" void ptxwheel_loaded(int count, char** arguments, char** environment) {
  process = {count, arguments, environment};
  if (!is_being_imported()) run_initializers();
}

// PyInit_NAME jumps here.
extern "C" PyObject* ptxwheel_imported() {
  run_initializers();
  return ptxwheel_own_module ? ptxwheel_own_module() : ptxwheel_module();
}
