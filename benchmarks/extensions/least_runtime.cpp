// The least that libcudart could do for a launch: look at the thread's context, and call the driver.
#include <cuda.h>
#include <cuda_runtime_api.h>

static const char* kernel_name;
static CUfunction kernel;
static CUcontext its_context;
static thread_local struct {
  uint3 grid, block;
  size_t shared;
  CUstream stream;
  int error;
} state;

extern "C" {

int load_cubin(const char* cubin) {
  CUmodule module;
  return cuCtxGetCurrent(&its_context) || cuModuleLoadData(&module, cubin) ||
         cuModuleGetFunction(&kernel, module, kernel_name);
}

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFunction(void**, const char*, char*, const char* name) { kernel_name = name; }
int __cudaGetKernel(void**, const void*) { return 0; }
cudaError_t cudaGetLastError() { return cudaError_t(state.error); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, CUstream stream) {
  state = {grid, block, shared, stream, state.error};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, CUstream* stream) {
  *grid = state.grid, *block = state.block, *shared = state.shared, *stream = state.stream;
  return 0;
}

int __cudaLaunchKernel(void*, dim3 grid, dim3 block, void** arguments, size_t shared, CUstream stream) {
  CUcontext context;
  if (cuCtxGetCurrent(&context) || context != its_context) return state.error = cudaErrorDeviceUninitialized;
  return state.error = cuLaunchKernel(kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared,
                                      stream, arguments, nullptr);
}
}
