// The fake driver's objects, and the rules that every call goes through.
#pragma once
#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <set>
#include <sstream>

#include "cubin.hpp"

enum Status {
  OK = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209, INVALID_PTX = 218, JIT_COMPILER_NOT_FOUND = 221,
  UNSUPPORTED_PTX_VERSION = 222, JIT_COMPILATION_DISABLED = 223, INVALID_HANDLE = 400, ILLEGAL_STATE = 401,
  NOT_FOUND = 500, NOT_READY = 600, CONTEXT_IS_DESTROYED = 709, COOPERATIVE_LAUNCH_TOO_LARGE = 720, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901, CAPTURE_UNJOINED = 904, CAPTURE_ISOLATION = 905, CAPTURE_IMPLICIT = 906,
  CAPTURED_EVENT = 907, INVALID_CLUSTER_SIZE = 912,
};

struct Context { int device; uint64_t id; bool alive = true; };
struct Graph { std::vector<std::function<void()>> nodes; bool invalid = false; };
struct Stream { uint64_t context; bool blocking; Graph* capture = nullptr; int work = 0, awaited_work = 0; };
struct Event { uint64_t context; Graph* capture = nullptr; Stream* stream = nullptr; int work = 0; };
struct Pool { int device; uint64_t keeps = 0; std::multimap<size_t, char*> idle; };
struct Memory { size_t size; int device; Pool* pool = nullptr; Graph* graph = nullptr; };
struct Function { uint64_t context; std::string name; const std::string* image; KernelInfo info; int max_dynamic;
                  int ptx_arch; bool large_clusters = false; };
struct Module { uint64_t context; std::string image; Cubin cubin; std::map<std::string, char*> variables; };
struct Attributes { unsigned cluster[3] = {0, 0, 0}; int cooperative = 0, dependent = 0; };
struct Launch { const char* name; const char* image; size_t image_size; unsigned grid[3], block[3], shared; int device;
                void* stream; size_t count; const size_t* sizes; const char* arguments; Attributes attributes; };

inline std::string setting(const char* name) { return getenv(name) ? getenv(name) : ""; }

// Never destroyed: Python may still call in while the process exits.
struct State {
  std::recursive_mutex mutex;
  pid_t started_by = 0;
  std::vector<int> devices;
  std::map<int, Context*> primary;
  uint64_t last_context = 0;
  std::set<void*> handles;
  std::vector<Pool*> pools;
  std::map<char*, Memory> memory;
  std::set<Stream*> streams;
  std::map<std::string, int> call_counts;
  int refused_cubins = 0;
  bool busy = false, quiet = false;
  void (*hook)(const Launch*) = nullptr;
};
inline State& state = *new State;
inline thread_local std::vector<Context*> context_stack;
inline thread_local int capture_mode = 0;  // 2 is relaxed
inline thread_local std::string details;

inline void require(bool condition, Status otherwise = INVALID_VALUE) { if (!condition) throw otherwise; }
inline void note(const std::string& key, uint64_t value) { if (!state.quiet) details += ",\"" + key + "\":" + std::to_string(value); }
inline void note(const std::string& key, const std::string& value) { if (!state.quiet) details += ",\"" + key + "\":\"" + value + "\""; }

template <class T> T* publish(T value) { return static_cast<T*>(*state.handles.insert(new T(std::move(value))).first); }
template <class T> T& live(T* handle) { require(state.handles.count(handle), INVALID_HANDLE); return *handle; }

inline Context& current() {
  require(!context_stack.empty(), INVALID_CONTEXT);
  require(context_stack.back()->alive, CONTEXT_IS_DESTROYED);
  return *context_stack.back();
}

// A handle that only the context which made it may use.
template <class T> T& owned(T* handle) {
  uint64_t context = current().id;
  require(live(handle).context == context, INVALID_HANDLE);
  return *handle;
}

inline int arch_of(int device) {
  require(device >= 0 && size_t(device) < state.devices.size(), INVALID_DEVICE);
  return state.devices[device];
}

// Refuse a call, and spoil the captures that it is illegal in.
inline void forbid_in_capture(Status status, bool blocking_only = false) {
  for (Stream* stream : state.streams)
    if (stream->capture && (!blocking_only || (stream->blocking && stream->context == current().id))) {
      stream->capture->invalid = true;
      throw status;
    }
}

// Stricter than any driver: whatever is not stream work needs the relaxed mode during a capture.
inline void unsafe_in_capture() { if (capture_mode != 2) forbid_in_capture(CAPTURE_UNSUPPORTED); }

inline bool is_default(Stream* stream) { return uintptr_t(stream) <= 2; }

// Check a stream that is given work, and return the graph which that work goes into, if any.
inline Graph* use(Stream* stream) {
  note("stream", uintptr_t(stream));
  current();
  if (!is_default(stream)) return owned(stream).capture;
  if (uintptr_t(stream) != 2) forbid_in_capture(CAPTURE_IMPLICIT, true);
  return nullptr;
}

inline void enqueue(Stream* stream, std::function<void()> work) {
  if (Graph* graph = use(stream)) graph->nodes.push_back(work), ++stream->work;
  else work();
}

inline Memory& memory_at(const void* pointer, size_t size) {
  auto after = state.memory.upper_bound((char*)pointer);
  require(after != state.memory.begin());
  auto& [start, block] = *--after;
  require((char*)pointer + size <= start + block.size);
  return block;
}

// One driver call: take the lock, inject any fault, run it, and log it as a line of JSON.
inline int run_call(const std::string& name, const std::function<void()>& body) {
  std::lock_guard lock(state.mutex);
  details.clear();
  int status = OK;
  try {
    if (state.quiet) return body(), OK;
    std::string faults = setting("FAKE_CUDA_FAIL");
    if (size_t at = faults.find(name + "="); at != faults.npos) throw Status(atoi(&faults[at + name.size() + 1]));
    require(name == "cuInit" || name == "cuDriverGetVersion" || state.started_by == getpid(), NOT_INITIALIZED);
    body();
  } catch (Status failure) {
    status = failure;
  }
  if (int log = open(setting("FAKE_CUDA_LOG").c_str(), O_WRONLY | O_APPEND | O_CREAT, 0600); log >= 0) {
    std::string line = "{\"name\":\"" + name + "\",\"status\":" + std::to_string(status) + ",\"pid\":" +
                       std::to_string(getpid()) + ",\"device\":" +
                       (context_stack.empty() ? "null" : std::to_string(context_stack.back()->device)) + details + "}\n";
    if (write(log, line.data(), line.size()) < 0) abort();
    close(log);
  }
  return status;
}

inline std::map<std::string, void*>& entry_points() { static auto& all = *new std::map<std::string, void*>; return all; }

// API(cuName, (parameters), body) defines a driver function that cuGetProcAddress hands out.
#define API(name, parameters, ...)                                                 \
  extern "C" int name parameters { return run_call(#name, [&] { __VA_ARGS__; }); } \
  static void* name##_entry = entry_points()[#name] = (void*)name;
