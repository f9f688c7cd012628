// A strict stand-in for libcuda.so.1. __init__.py says how to use it.
#include <cstdio>
#include <fstream>

#include "state.hpp"

// What the real cuda-bindings and the tests enter by.

extern "C" int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* missing) {
  *function = entry_points().count(name) ? entry_points()[name] : nullptr;
  if (!strcmp(name, "cuGetProcAddress")) *function = (void*)cuGetProcAddress_v2;  // early 12.9 bindings ask
  if (setting("FAKE_CUDA_IDLE").find(name + std::string(" ")) != std::string::npos) *function = (void*)+[] { return 0; };
  if (missing) *missing = !*function;
  return OK;
}
extern "C" void fake_on_launch(void (*hook)(const Launch*)) { state.hook = hook; }
extern "C" void fake_set_quiet(int quiet) { state.quiet = quiet; }
extern "C" void fake_set_busy(int busy) { state.busy = busy; }
extern "C" void fake_adopt(char* pointer, size_t size, int device) {
  std::lock_guard lock(state.mutex);
  state.memory.erase(state.memory.lower_bound(pointer), state.memory.lower_bound(pointer + size));
  state.memory[pointer] = {size, device};
}

// Devices

static int driver_version() { return atoi(setting("FAKE_CUDA_VERSION").c_str()); }
static int shared_per_block(int arch) {
  int kilobytes = arch < 70 ? 48 : arch == 70 ? 96 : arch == 75 ? 64 : arch == 80 || arch == 87 ? 163
                  : arch >= 90 && arch < 120 ? 227 : 99;
  return 1024 * kilobytes;
}

API(cuDriverGetVersion, (int* version), *version = driver_version())
API(cuInit, (unsigned flags),
  require(!flags);
  require(!state.started_by || state.started_by == getpid(), NOT_INITIALIZED);
  state.devices.clear();
  std::istringstream list(setting("FAKE_CUDA_DEVICES"));
  for (int arch; list >> arch;) state.devices.push_back(arch);
  require(!state.devices.empty(), NO_DEVICE);
  state.started_by = getpid())
API(cuDeviceGetCount, (int* count), *count = state.devices.size())
API(cuDeviceGet, (int* device, int index), arch_of(index); *device = index)
API(cuDeviceGetName, (char* name, int size, int device), snprintf(name, size, "Fake sm_%d", arch_of(device)))
API(cuDeviceGetAttribute, (int* value, int attribute, int device),
  int arch = arch_of(device);
  switch (attribute) {
    case 1: *value = 1024; break;                      // threads per block
    case 10: *value = 32; break;                       // the warp
    case 39: *value = 2048; break;                     // threads per multiprocessor
    case 8: *value = 48 * 1024; break;                 // shared memory per block
    case 16: *value = arch >= 90 ? 132 : 108; break;   // multiprocessors
    case 38: *value = (arch >= 90 ? 50 : 40) << 20; break;  // L2
    case 75: *value = arch / 10; break;
    case 76: *value = arch % 10; break;
    case 81: *value = shared_per_block(arch) + (arch >= 80 ? 1024 : 0); break;  // per multiprocessor
    case 97: *value = shared_per_block(arch); break;   // opt-in
    case 115: *value = arch >= 60; break;              // memory pools
    default: throw INVALID_VALUE;
  })

// Contexts

API(cuDevicePrimaryCtxRetain, (Context** context, int device),
  arch_of(device);
  unsafe_in_capture();
  Context*& primary = state.primary[device];
  if (!primary) primary = publish(Context{device, 0, false});
  if (!primary->alive) *primary = {device, ++state.last_context};  // after a reset: same handle, new ID
  *context = primary)
API(cuDevicePrimaryCtxReset, (int device), live(state.primary[device]).alive = false)
API(cuCtxPushCurrent, (Context* context), context_stack.push_back(&live(context)))
API(cuCtxPopCurrent, (Context** context),
  require(!context_stack.empty(), INVALID_CONTEXT);
  if (context) *context = context_stack.back();
  context_stack.pop_back())
API(cuCtxSetCurrent, (Context* context),
  if (!context_stack.empty()) context_stack.pop_back();
  if (context) context_stack.push_back(&live(context)))
API(cuCtxGetCurrent, (Context** context), *context = context_stack.empty() ? nullptr : context_stack.back())
API(cuCtxGetDevice, (int* device), *device = current().device)
API(cuCtxGetId, (Context* context, uint64_t* id),
  Context& found = context ? live(context) : current();
  require(found.alive, CONTEXT_IS_DESTROYED);
  *id = found.id)
// cuCtxCreate's parameters differ between releases, so tests make a second context with this.
API(fake_push_new_context, (int device), context_stack.push_back(publish(Context{device, ++state.last_context})))

// Compiling and loading. A real ptxas does the work.

struct Jit {
  char* log = nullptr;
  size_t log_size = 0;
  std::string flags, cubin;

  Jit(unsigned count, const int* options, void** values) {
    for (unsigned i = 0; i < count; ++i) {
      std::string number = std::to_string(unsigned(uintptr_t(values[i])));
      if (options[i] == 0) flags += " --maxrregcount=" + number;
      else if (options[i] == 5) log = (char*)values[i];
      else if (options[i] == 6) log_size = stoul(number);
      else if (options[i] == 7) flags += " -O" + number;
      else if (options[i] == 13) flags += " -lineinfo";
      else throw INVALID_VALUE;
    }
    note("options", flags);
  }

  void compile(const std::string& ptx) {
    require(setting("CUDA_DISABLE_PTX_JIT") != "1", JIT_COMPILATION_DISABLED);
    require(!setting("FAKE_CUDA_PTXAS").empty(), JIT_COMPILER_NOT_FOUND);
    int major = 0, minor = 0, target = 0, arch = arch_of(current().device);
    char suffix = 0;
    require(ptx.find(".version") != ptx.npos && ptx.find(".target") != ptx.npos, INVALID_IMAGE);
    sscanf(&ptx[ptx.find(".version")], ".version %d.%d", &major, &minor);
    sscanf(&ptx[ptx.find(".target")], ".target sm_%d%c", &target, &suffix);
    // CUDA 12.n knows PTX 8.n, and 13.n knows 9.n, but 12.6 brought no new PTX.
    int release = driver_version() / 1000 * 10 + driver_version() % 1000 / 10;
    require(10 * major + minor <= release - 40 - (release >= 126 && release < 130), UNSUPPORTED_PTX_VERSION);

    std::string folder = setting("FAKE_CUDA_LOG") + ".XXXXXX";
    require(mkdtemp(folder.data()), JIT_COMPILER_NOT_FOUND);
    std::ofstream(folder + "/ptx") << ptx;
    std::string command = "cd '" + folder + "' && \"$FAKE_CUDA_PTXAS\" ptx -o cubin -arch=sm_" + std::to_string(arch) +
                          (suffix == 'a' || suffix == 'f' ? std::string(1, suffix) : "") + flags + " >log 2>&1";
    bool failed = system(command.c_str());
    std::ostringstream output;
    output << std::ifstream(folder + (failed ? "/log" : "/cubin")).rdbuf();
    for (const char* file : {"/ptx", "/cubin", "/log", ""}) remove((folder + file).c_str());
    if (failed && log) snprintf(log, log_size, "%s", output.str().c_str());
    require(!failed, INVALID_PTX);
    cubin = output.str();
  }
};

API(cuLinkCreate, (unsigned count, int* options, void** values, Jit** link),
  current(); *link = publish(Jit(count, options, values)))
API(cuLinkAddData, (Jit* link, int kind, char* data, size_t size, const char*, unsigned, int*, void**),
  require(kind == 1 && size && !data[size - 1]);  // PTX, with its NUL
  unsafe_in_capture();
  live(link).compile(data))
API(cuLinkComplete, (Jit* link, void** cubin, size_t* size), *cubin = live(link).cubin.data(); *size = link->cubin.size())
API(cuLinkDestroy, (Jit* link),
  std::fill(live(link).cubin.begin(), link->cubin.end(), 0);
  state.handles.erase(link))

static Module* load(const char* image, Jit jit) {
  int arch = arch_of(current().device);
  unsafe_in_capture();
  Cubin cubin = read_cubin(image);
  note("kind", cubin.size ? "cubin" : "ptx");
  if (!cubin.size) {
    jit.compile(image);
    return publish(Module{current().id, image, read_cubin(jit.cubin.data())});
  }
  require(state.refused_cubins++ >= atoi(setting("FAKE_CUDA_REFUSED_CUBINS").c_str()), INVALID_IMAGE);
  // A cubin runs on later minors of its major, but not on Jetson's 8.7.
  require(cubin.arch == arch || (cubin.arch / 10 == arch / 10 && cubin.arch < arch && arch != 87), NO_BINARY_FOR_GPU);
  return publish(Module{current().id, std::string(image, cubin.size), cubin});
}

API(cuModuleLoadData, (Module** module, const char* image), *module = load(image, Jit(0, nullptr, nullptr)))
API(cuModuleLoadDataEx, (Module** module, const char* image, unsigned count, int* options, void** values),
  *module = load(image, Jit(count, options, values)))
API(cuModuleUnload, (Module* module), unsafe_in_capture(); state.handles.erase(&owned(module)))
API(cuModuleGetFunction, (Function** function, Module* module, const char* name),
  unsafe_in_capture();
  require(owned(module).cubin.kernels.count(name), NOT_FOUND);
  KernelInfo info = module->cubin.kernels[name];
  *function = publish(Function{module->context, name, &module->image, info, 48 * 1024 - info.static_shared,
                               module->cubin.ptx_arch}))
API(cuFuncGetAttribute, (int* value, int attribute, Function* function),
  KernelInfo& info = owned(function).info;
  switch (attribute) {
    case 0: *value = info.max_threads; break;
    case 1: *value = info.static_shared; break;
    case 4: *value = info.registers; break;
    case 5: *value = function->ptx_arch; break;
    case 6: *value = arch_of(current().device); break;
    case 8: *value = function->max_dynamic; break;
    case 2: case 3: case 7: case 9 ... 15: *value = 0; break;
    default: throw INVALID_VALUE;
  })
API(cuFuncSetAttribute, (Function* function, int attribute, int value),
  int arch = arch_of(current().device);
  if (attribute == 14 && arch >= 90) return void(owned(function).large_clusters = value);
  require(attribute == 8 && value + owned(function).info.static_shared <= shared_per_block(arch));
  function->max_dynamic = value)
API(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks, Function* function, int threads, size_t shared),
  int arch = arch_of(current().device), reserved = arch >= 80 ? 1024 : 0;
  require(threads > 0);
  int warps = (threads + 31) / 32, bytes = shared + owned(function).info.static_shared + reserved;
  int registers = (std::max(function->info.registers, 1) + 7) / 8 * 8;
  *blocks = std::min({32, 64 / warps, 2048 / registers / warps, (shared_per_block(arch) + reserved) / std::max(bytes, 1)}))

static void launch(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Stream* stream, char** parameters, void** extra, Attributes attributes = {}) {
  const std::vector<size_t>& sizes = owned(function).info.parameter_sizes;
  note("function", function->name);
  require(!extra && (parameters || sizes.empty()));
  require(gx && gy && gz && gx < 1u << 31 && gy <= 65535 && gz <= 65535);
  require(bx && by && bz && bz <= 64 && uint64_t(bx) * by * bz <= uint64_t(function->info.max_threads));
  require(shared <= unsigned(function->max_dynamic));
  require(!attributes.cooperative || uint64_t(gx) * gy * gz * bx * by * bz <= 108 * 2048, COOPERATIVE_LAUNCH_TOO_LARGE);
  std::string arguments;
  for (size_t i = 0; i < sizes.size(); ++i) arguments.append(parameters[i], sizes[i]);
  int device = current().device;
  enqueue(stream, [=, &sizes] {
    Launch launch{function->name.c_str(), function->image->data(), function->image->size(), {gx, gy, gz}, {bx, by, bz},
                  shared, device, stream, sizes.size(), sizes.data(), arguments.data(), attributes};
    // The hook takes the GIL, whose holder may be waiting for this lock.
    std::string mine = details;
    state.mutex.unlock();
    if (state.hook) state.hook(&launch);
    state.mutex.lock();
    details = mine;
  });
}

API(cuLaunchKernel, (Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                     unsigned shared, Stream* stream, char** parameters, void** extra),
  launch(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra))
API(cuLaunchCooperativeKernel, (Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                unsigned bz, unsigned shared, Stream* stream, char** parameters),
  launch(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, nullptr, {.cooperative = 1}))

struct LaunchAttribute { int id; alignas(8) unsigned value[16]; };
struct LaunchConfig { unsigned grid[3], block[3], shared; Stream* stream; LaunchAttribute* attributes; unsigned count; };

API(cuLaunchKernelEx, (const LaunchConfig* config, Function* function, char** parameters, void** extra),
  auto& [grid, block, shared, stream, list, count] = *config;
  Attributes attributes;
  for (LaunchAttribute* each = list; each < list + count; ++each) {
    if (each->id == 2) attributes.cooperative = each->value[0];
    else if (each->id == 4) std::copy_n(each->value, 3, attributes.cluster);
    else if (each->id == 6) attributes.dependent = each->value[0];
    else throw INVALID_VALUE;
  }
  unsigned* cluster = attributes.cluster;
  require(!(cluster[0] || attributes.dependent) || arch_of(current().device) >= 90, NOT_SUPPORTED);
  for (int axis = 0; cluster[0] && axis < 3; ++axis) require(cluster[axis] && grid[axis] % cluster[axis] == 0, INVALID_CLUSTER_SIZE);
  require(cluster[0] * cluster[1] * cluster[2] <= (owned(function).large_clusters ? 16 : 8), INVALID_CLUSTER_SIZE);
  launch(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared, stream, parameters, extra, attributes))

// Streams, events and graphs. Work outside a capture is done at once.

static void synchronize() {
  for (Pool* pool : state.pools) {
    uint64_t held = 0;
    for (auto& [size, block] : pool->idle) held += size;
    if (held > pool->keeps) pool->idle.clear();
  }
}

API(cuCtxSynchronize, (), current(); forbid_in_capture(CAPTURE_UNSUPPORTED); synchronize())
API(cuStreamSynchronize, (Stream* stream), if (use(stream)) forbid_in_capture(CAPTURE_UNSUPPORTED); synchronize())
API(cuEventSynchronize, (Event* event), live(event); unsafe_in_capture(); synchronize())
API(cuStreamCreate, (Stream** stream, unsigned flags), state.streams.insert(*stream = publish(Stream{current().id, !flags})))
API(cuStreamDestroy, (Stream* stream), state.handles.erase(&live(stream)); state.streams.erase(stream))
API(cuEventCreate, (Event** event, unsigned), *event = publish(Event{current().id}))
API(cuEventDestroy, (Event* event), state.handles.erase(&live(event)))
API(cuEventRecord, (Event* event, Stream* stream), note("event", uintptr_t(event)); 
  owned(event).capture = use(stream);
  if (event->capture) event->stream = stream, event->work = stream->work)
API(cuEventQuery, (Event* event), require(!live(event).capture, CAPTURED_EVENT); unsafe_in_capture(); require(!state.busy, NOT_READY))
API(cuStreamWaitEvent, (Stream* stream, Event* event, unsigned),
  note("event", uintptr_t(event));
  Graph *waiting = use(stream), *awaited = live(event).capture;
  if (waiting && waiting != awaited) forbid_in_capture(CAPTURE_ISOLATION);
  if (awaited && is_default(stream)) forbid_in_capture(CAPTURE_IMPLICIT);
  if (awaited) stream->capture = awaited, event->stream->awaited_work = event->work)
API(cuThreadExchangeStreamCaptureMode, (int* mode), std::swap(*mode, capture_mode))
API(cuStreamIsCapturing, (Stream* stream, int* status),
  uint64_t context = current().id;
  for (Stream* other : state.streams)
    require(uintptr_t(stream) > 1 || !(other->capture && other->blocking && other->context == context), CAPTURE_IMPLICIT);
  *status = is_default(stream) || !live(stream).capture ? 0 : stream->capture->invalid ? 2 : 1)
API(cuStreamBeginCapture, (Stream* stream, int), require(!owned(stream).capture, ILLEGAL_STATE); stream->capture = publish(Graph{}))
API(cuStreamEndCapture, (Stream* stream, Graph** graph),
  require((*graph = owned(stream).capture), ILLEGAL_STATE);
  bool joined = true;
  for (Stream* other : state.streams) {
    if (other->capture != *graph) continue;
    joined &= other == stream || other->work == other->awaited_work;
    other->capture = nullptr, other->work = other->awaited_work = 0;
  }
  require(!(*graph)->invalid, CAPTURE_INVALIDATED);
  require(joined, CAPTURE_UNJOINED))
API(cuGraphInstantiateWithFlags, (Graph** executable, Graph* graph, uint64_t), *executable = &live(graph))
API(cuGraphDestroy, (Graph* graph), live(graph))
API(cuGraphExecDestroy, (Graph* graph), live(graph))
API(cuGraphLaunch, (Graph* graph, Stream* stream), use(stream); for (auto& node : live(graph).nodes) node())

// Memory is the host's. It is never given back, and holds NaN whenever it is not allocated.

static char* fresh(size_t size) {
  return (char*)memset(aligned_alloc(256, (size + 255) / 256 * 256), 0xff, size);
}

API(cuMemAlloc, (char** pointer, size_t size),
  int device = current().device;
  require(size);
  unsafe_in_capture();
  note("fresh_bytes", size);
  state.memory[*pointer = fresh(size)] = {size, device})
API(cuMemFree, (char* pointer),
  unsafe_in_capture();
  require(state.memory.count(pointer));
  memset(pointer, 0xff, state.memory[pointer].size);
  state.memory.erase(pointer))
API(cuMemPoolCreate, (Pool** pool, const int* properties),
  require(properties[0] == 1 && properties[2] == 1);  // pinned, on a device
  require(arch_of(properties[3]) >= 60, NOT_SUPPORTED);
  unsafe_in_capture();
  state.pools.push_back(*pool = publish(Pool{properties[3]})))
API(cuMemPoolSetAttribute, (Pool* pool, int attribute, uint64_t* value), require(attribute == 4); live(pool).keeps = *value)
API(cuMemAllocFromPoolAsync, (char** pointer, size_t size, Pool* pool, Stream* stream),
  Graph* graph = use(stream);
  if (!graph) unsafe_in_capture();
  auto idle = graph ? live(pool).idle.end() : live(pool).idle.lower_bound(size);
  if (idle == pool->idle.end()) {
    if (!graph) note("fresh_bytes", size);
    *pointer = fresh(size);
  } else {
    std::tie(size, *pointer) = *idle;
    pool->idle.erase(idle);
  }
  note("pointer", uintptr_t(*pointer));
  state.memory[*pointer] = {size, pool->device, pool, graph})
API(cuMemFreeAsync, (char* pointer, Stream* stream),
  note("pointer", uintptr_t(pointer));
  Graph* graph = use(stream);
  require(state.memory.count(pointer));
  Memory block = state.memory[pointer];
  if (graph && !block.graph) forbid_in_capture(INVALID_VALUE);  // a graph frees only graph memory
  if (!graph) unsafe_in_capture();
  if (graph) graph->nodes.push_back([=] { memset(pointer, 0xff, block.size); }), ++stream->work;
  else if (block.pool) block.pool->idle.emplace(block.size, (char*)memset(pointer, 0xff, block.size));
  state.memory.erase(pointer))
API(cuMemsetD8Async, (char* pointer, unsigned char value, size_t size, Stream* stream),
  require(memory_at(pointer, size).device == current().device);
  enqueue(stream, [=] { memset(pointer, value, size); }))
API(cuMemcpyDtoDAsync, (char* to, char* from, size_t size, Stream* stream),
  memory_at(to, size), memory_at(from, size);
  enqueue(stream, [=] { memcpy(to, from, size); }))
API(cuMemcpyDtoH, (char* to, char* from, size_t size), use(nullptr); memory_at(from, size); memcpy(to, from, size); synchronize())
API(cuMemcpyHtoD, (char* to, char* from, size_t size), use(nullptr); memory_at(to, size); memcpy(to, from, size); synchronize())
API(cuMemcpyHtoDAsync, (char* to, char* from, size_t size, Stream* stream),
  note("pointer", uintptr_t(to));
  memory_at(to, size);
  enqueue(stream, [=] { memcpy(to, from, size); }))
API(cuModuleGetGlobal, (char** pointer, size_t* size, Module* module, const char* name),
  require(owned(module).cubin.variables.count(name), NOT_FOUND);
  *size = module->cubin.variables[name];
  if (!module->variables[name]) state.memory[module->variables[name] = fresh(*size)] = {*size, current().device};
  *pointer = module->variables[name])
API(cuPointerGetAttribute, (int* value, int attribute, char* pointer), require(attribute == 9); *value = memory_at(pointer, 1).device)

// Tensor maps, with the checks that cuda.h lists. `inside.read_tensor_map` knows this layout.

struct TensorMap { uint64_t address, rank, shape[5], strides[4]; uint16_t box[5], item_size, swizzle; };
static_assert(sizeof(TensorMap) <= 128);

static void check_map(TensorMap* map, uint64_t address) {
  require(arch_of(current().device) >= 90, NOT_SUPPORTED);
  require(uintptr_t(map) % 64 == 0 && address && address % 16 == 0);
}

API(cuTensorMapEncodeTiled, (TensorMap* map, int type, uint32_t rank, uint64_t address, uint64_t* shape, uint64_t* strides,
                             uint32_t* box, uint32_t* steps, int interleave, int swizzle, int promotion, int fill),
  check_map(map, address);
  require(type >= 0 && type <= 12 && rank >= 1 && rank <= 5 && !interleave && swizzle <= 3 && promotion <= 3 && fill <= 1);
  TensorMap made{address, rank};
  made.item_size = "\1\2\4\4\10\10\2\4\10\2\4\4\4"[type];
  made.swizzle = swizzle ? 16 << swizzle : 0;
  for (uint32_t i = 0; i < rank; ++i) {
    require(shape[i] && shape[i] <= 1ull << 32 && box[i] && box[i] <= 256 && steps[i] && steps[i] <= 8);
    if (i) require((made.strides[i - 1] = strides[i - 1]) % 16 == 0 && strides[i - 1] < 1ull << 40);
    made.shape[i] = shape[i], made.box[i] = box[i];
  }
  // Like the drivers up to 13.1, set the bit that is only right for a large tensor.
  if (driver_version() <= 13010) made.rank |= 1 << 21;
  require(box[0] * made.item_size % 16 == 0 && (!swizzle || box[0] * made.item_size <= made.swizzle));
  memcpy(memset(map, 0, 128), &made, sizeof made))
API(cuTensorMapReplaceAddress, (TensorMap* map, uint64_t address), check_map(map, address); require(map->rank); map->address = address)

// What only an extension's runtime calls. It finds functions by their symbols, which carry a version.

API(cuDeviceTotalMem, (size_t* bytes, int device), arch_of(device); *bytes = size_t(40) << 30)
API(cuDeviceGetUuid, (char* uuid, int device), arch_of(device); memset(uuid, device, 16))
API(cuMemsetD8, (char* pointer, unsigned char value, size_t size), use(nullptr); memory_at(pointer, size); memset(pointer, value, size))

#define VERSIONED(name) extern "C" decltype(name) name##_v2 __attribute__((alias(#name)));
VERSIONED(cuDeviceGetUuid) VERSIONED(cuDevicePrimaryCtxReset) VERSIONED(cuDeviceTotalMem) VERSIONED(cuEventDestroy)
VERSIONED(cuMemAlloc) VERSIONED(cuMemFree) VERSIONED(cuMemcpyDtoDAsync) VERSIONED(cuMemcpyDtoH) VERSIONED(cuMemcpyHtoD)
VERSIONED(cuMemcpyHtoDAsync) VERSIONED(cuMemsetD8) VERSIONED(cuStreamBeginCapture) VERSIONED(cuStreamDestroy)
