// What nvcc's stubs register, launches, and the attributes and occupancy of kernels.
#include <atomic>
#include <unordered_map>
#include <vector>

#include "runtime.hpp"

using namespace ptxwheel;

namespace {

// A kernel or a variable, with what it is in each context that has used it.
struct Symbol {
  struct Loaded {
    unsigned long long context;
    CUfunction function;
    CUdeviceptr address;
    int ptx_version;
    const Loaded* next;
  };

  const char *module, *name;
  size_t variable_bytes;  // 0 for a kernel
  std::atomic<const Loaded*> loaded{nullptr};

  cudaError_t in_current_context(const Loaded** found) {
    unsigned long long context = 0;
    TRY(current_context(&context));
    for (*found = loaded.load(std::memory_order_acquire); *found; *found = (*found)->next)
      if ((*found)->context == context) return cudaSuccess;
    return load(context, found);
  }

  // No lock is held while Python runs. If two threads get here, it gives both the same.
  __attribute__((noinline)) cudaError_t load(unsigned long long context, const Loaded** found) {
    Loaded made{context};
    CUdevice device;
    TRY(cuCtxGetDevice(&device));
    TRY(variable_bytes ? ptxwheelPythonVariable(module, name, device, &made.address)
                       : ptxwheelPythonFunction(module, name, device, &made.function, &made.ptx_version));
    Loaded* kept = new Loaded(made);
    while (!loaded.compare_exchange_weak(kept->next, kept)) {
    }
    *found = kept;
    return cudaSuccess;
  }
};

// By the address that stands for each in host code. Only static constructors write it.
std::unordered_map<const void*, Symbol*>& symbols() {
  static auto& all = *new std::unordered_map<const void*, Symbol*>;
  return all;
}

Symbol* find(const void* on_host, bool is_variable) {
  const auto found = symbols().find(on_host);
  return found != symbols().end() && bool(found->second->variable_bytes) == is_variable ? found->second
                                                                                        : nullptr;
}

struct Managed {
  void** on_host;
  Symbol* symbol;
};
std::vector<Managed>& managed_variables() {
  static auto& all = *new std::vector<Managed>;
  return all;
}

Symbol* find_variable(const void* on_host) {
  for (const Managed& each : managed_variables())
    if (*each.on_host == on_host) return each.symbol;
  return find(on_host, true);
}

cudaError_t load_kernel(const void* stub, const Symbol::Loaded** loaded) {
  Symbol* kernel = find(stub, false);
  return kernel ? kernel->in_current_context(loaded) : noted(cudaErrorInvalidDeviceFunction);
}

// The arguments of a launch may hold launches. A ring, since an exception among them leaves an entry behind.
struct Configuration {
  unsigned grid[3], block[3];
  size_t shared;
  cudaStream_t stream;
};
constexpr unsigned RING = 16;
thread_local struct {
  Configuration ring[RING];
  unsigned top;
} pushed;

// libcudart has a status of its own for a grid or block that is out of range.
cudaError_t launched(CUresult status, dim3 grid, dim3 block) {
  const bool is_shape = !(grid.x && grid.y && grid.z && block.x && block.y && block.z) || grid.x >> 31 ||
                        grid.y > 65535 || grid.z > 65535 || block.z > 64 ||
                        1.0 * block.x * block.y * block.z > 1024;
  return noted(status == CUDA_ERROR_INVALID_VALUE && is_shape ? int(cudaErrorInvalidConfiguration) : status);
}

cudaError_t launch(Symbol* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                   cudaStream_t stream) {
  if (!kernel) return noted(cudaErrorInvalidDeviceFunction);
  if (shared >> 32) return noted(cudaErrorInvalidValue);
  const Symbol::Loaded* loaded;
  TRY(kernel->in_current_context(&loaded));
  const CUresult status = cuLaunchKernel(loaded->function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                                         shared, stream, arguments, nullptr);
  return status ? launched(status, grid, block) : cudaSuccess;
}

CUlaunchConfig for_driver(const cudaLaunchConfig_t& given) {
  static_assert(sizeof(CUlaunchAttribute) == sizeof(cudaLaunchAttribute));
  const dim3 grid = given.gridDim, block = given.blockDim;
  const unsigned shared = given.dynamicSmemBytes >> 32 ? ~0u : given.dynamicSmemBytes;
  return {grid.x,        grid.y,       grid.z,
          block.x,       block.y,      block.z,
          shared,        given.stream, (CUlaunchAttribute*)given.attrs,
          given.numAttrs};
}

template <class Use>
cudaError_t with_node_parameters(const cudaKernelNodeParams& given, Use use) {
  const Symbol::Loaded* loaded;
  TRY(load_kernel(given.func, &loaded));
  const dim3 grid = given.gridDim, block = given.blockDim;
  const CUDA_KERNEL_NODE_PARAMS node{
      loaded->function,   grid.x,     grid.y, grid.z, block.x, block.y, block.z, given.sharedMemBytes,
      given.kernelParams, given.extra};
  return noted(use(&node));
}

}  // namespace

// Defines a runtime function that is one call of the driver on `function`, the kernel that `stub` stands for.
#define ON_KERNEL(name, parameters, ...)          \
  extern "C" cudaError_t name parameters {        \
    const Symbol::Loaded* loaded;                 \
    TRY(load_kernel(stub, &loaded));              \
    const CUfunction function = loaded->function; \
    return noted(__VA_ARGS__);                    \
  }

extern "C" {

// In place of a fat binary, the build gives each source file the name of its module in the bundle.
void** __cudaRegisterFatBinary(void* module) { return (void**)module; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

void __cudaRegisterFunction(void** module, const char* stub, char*, const char* name, int, uint3*, uint3*,
                            dim3*, dim3*, int*) {
  if (!symbols().count(stub)) symbols()[stub] = new Symbol{(const char*)module, name, 0};
}

void __cudaRegisterVar(void** module, char* on_host, char*, const char* name, int, size_t bytes, int, int) {
  if (!symbols().count(on_host)) symbols()[on_host] = new Symbol{(const char*)module, name, bytes};
}

void __cudaRegisterManagedVar(void** module, void** on_host, char*, const char* name, int, size_t bytes, int,
                              int) {
  managed_variables().push_back({on_host, symbols()[on_host] = new Symbol{(const char*)module, name, bytes}});
}

// Host code calls this before it first uses a __managed__ variable, which it then reads through a pointer.
char __cudaInitModule(void** module) {
  for (const Managed& each : managed_variables()) {
    if (each.symbol->module != (const char*)module) continue;
    const Symbol::Loaded* loaded;
    if (each.symbol->in_current_context(&loaded)) {
      *each.on_host = new char[each.symbol->variable_bytes]();  // so that the caller lives to see the error
      return 0;
    }
    *each.on_host = (void*)loaded->address;
  }
  return 1;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed.ring[pushed.top++ % RING] = {{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  const Configuration& top = pushed.ring[--pushed.top % RING];
  *grid = {top.grid[0], top.grid[1], top.grid[2]};
  *block = {top.block[0], top.block[1], top.block[2]};
  *shared = top.shared, *stream = top.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  *kernel = (cudaKernel_t)find(stub, false);
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return launch((Symbol*)kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
  return launch(find(stub, false), grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* given, const void* stub, void** arguments) {
  const Symbol::Loaded* loaded;
  TRY(load_kernel(stub, &loaded));
  const CUlaunchConfig config = for_driver(*given);
  return launched(cuLaunchKernelEx(&config, loaded->function, arguments, nullptr), given->gridDim,
                  given->blockDim);
}

cudaError_t cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                                        size_t shared, cudaStream_t stream) {
  const Symbol::Loaded* loaded;
  TRY(shared >> 32 ? cudaErrorInvalidValue : load_kernel(stub, &loaded));
  return launched(cuLaunchCooperativeKernel(loaded->function, grid.x, grid.y, grid.z, block.x, block.y,
                                            block.z, shared, stream, arguments),
                  grid, block);
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* after,
                                   size_t count, const cudaKernelNodeParams* given) {
  return with_node_parameters(
      *given, [&](auto* launch) { return cuGraphAddKernelNode(node, graph, after, count, launch); });
}

cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* given) {
  return with_node_parameters(
      *given, [&](auto* launch) { return cuGraphExecKernelNodeSetParams(executable, node, launch); });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  const Symbol::Loaded* loaded;
  TRY(load_kernel(stub, &loaded));
  *attributes = {};
  CUresult status = CUDA_SUCCESS;
  const auto get = [&](auto& field, CUfunction_attribute attribute) {
    int value = 0;
    if (!status) status = cuFuncGetAttribute(&value, attribute, loaded->function);
    field = value;
  };
  get(attributes->sharedSizeBytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  get(attributes->constSizeBytes, CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES);
  get(attributes->localSizeBytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
  get(attributes->maxThreadsPerBlock, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  get(attributes->numRegs, CU_FUNC_ATTRIBUTE_NUM_REGS);
  get(attributes->binaryVersion, CU_FUNC_ATTRIBUTE_BINARY_VERSION);
  get(attributes->cacheModeCA, CU_FUNC_ATTRIBUTE_CACHE_MODE_CA);
  get(attributes->maxDynamicSharedSizeBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  get(attributes->preferredShmemCarveout, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
  if (attributes->binaryVersion >= 90) {
    get(attributes->clusterDimMustBeSet, CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET);
    get(attributes->requiredClusterWidth, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH);
    get(attributes->requiredClusterHeight, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT);
    get(attributes->requiredClusterDepth, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH);
    get(attributes->nonPortableClusterSizeAllowed, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
    get(attributes->clusterSchedulingPolicyPreference,
        CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
  }
  attributes->ptxVersion =
      loaded->ptx_version;  // CUB chooses its tiles by it, so it must be the shipped target
  return noted(status);
}

cudaError_t cudaFuncGetName(const char** name, const void* stub) {
  const Symbol* kernel = find(stub, false);
  if (kernel) *name = kernel->name;
  return noted(kernel ? cudaSuccess : cudaErrorInvalidDeviceFunction);
}

cudaError_t cudaGetSymbolAddress(void** address, const void* on_host) {
  Symbol* variable = find_variable(on_host);
  const Symbol::Loaded* loaded;
  TRY(variable ? variable->in_current_context(&loaded) : cudaErrorInvalidSymbol);
  *address = (void*)loaded->address;
  return cudaSuccess;
}

cudaError_t cudaGetSymbolSize(size_t* bytes, const void* on_host) {
  const Symbol* variable = find_variable(on_host);
  if (variable) *bytes = variable->variable_bytes;
  return noted(variable ? cudaSuccess : cudaErrorInvalidSymbol);
}

}  // extern "C"

ON_KERNEL(cudaGetFuncBySymbol, (cudaFunction_t * result, const void* stub),
          (*result = function, CUDA_SUCCESS))
ON_KERNEL(cudaFuncSetAttribute, (const void* stub, cudaFuncAttribute attribute, int value),
          cuFuncSetAttribute(function, CUfunction_attribute(attribute), value))
ON_KERNEL(cudaFuncSetCacheConfig, (const void* stub, cudaFuncCache config),
          cuFuncSetCacheConfig(function, CUfunc_cache(config)))
// Every supported GPU has banks of one size.
extern "C" cudaError_t cudaFuncSetSharedMemConfig(const void*, cudaSharedMemConfig) { return cudaSuccess; }
extern "C" cudaError_t cudaDeviceSetSharedMemConfig(cudaSharedMemConfig) { return cudaSuccess; }
ON_KERNEL(cudaOccupancyMaxActiveBlocksPerMultiprocessor,
          (int* blocks, const void* stub, int threads, size_t shared),
          cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared))
ON_KERNEL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
          (int* blocks, const void* stub, int threads, size_t shared, unsigned flags),
          flags
              ? cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared, flags)
              : cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared))
ON_KERNEL(cudaOccupancyAvailableDynamicSMemPerBlock,
          (size_t* shared, const void* stub, int blocks, int threads),
          cuOccupancyAvailableDynamicSMemPerBlock(shared, function, blocks, threads))
ON_KERNEL(cudaOccupancyMaxActiveClusters, (int* clusters, const void* stub, const cudaLaunchConfig_t* given),
          [&](CUlaunchConfig config) {
            return cuOccupancyMaxActiveClusters(clusters, function, &config);
          }(for_driver(*given)))
ON_KERNEL(cudaOccupancyMaxPotentialClusterSize,
          (int* size, const void* stub, const cudaLaunchConfig_t* given), [&](CUlaunchConfig config) {
            return cuOccupancyMaxPotentialClusterSize(size, function, &config);
          }(for_driver(*given)))
