// The replacement for libcudart, which is linked into each extension. It is written on the driver's API.
//
// No function named cu* or ptxwheelPython* is linked. Each is a jump through a slot that Python fills at the
// first call, with an address in libcuda or in the CPU device. Only what CUDA 12.0's driver has is used.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <ptxwheel/host.h>

// Installed wheels call these, so src/ptxwheel/host/extension.py must keep each name and signature.
extern "C" {
CUresult ptxwheelPythonDeviceCount(int* count);
CUresult ptxwheelPythonFunction(const char* module, const char* symbol, int device, CUfunction* function,
                                int* ptx_version);
CUresult ptxwheelPythonVariable(const char* module, const char* symbol, int device, CUdeviceptr* address);
CUresult ptxwheelPythonOnCpu(int* on_cpu);
}

namespace ptxwheel {

struct ThreadState {
  cudaError_t last_error;
  int device;                  // counts only while the thread has no context
  int calls;                   // from Python, that have not returned
  cudaError_t failure_status;  // not cudaSuccess while Python holds an exception for this thread
  char failure[2048];
};
inline thread_local ThreadState thread;

// The driver and the runtime number their errors alike.
inline cudaError_t noted(int status) {
  if (status && status != cudaErrorNotReady) thread.last_error = cudaError_t(status);
  return cudaError_t(status);
}

#define TRY(call) \
  if (int status_ = (call)) return ptxwheel::noted(status_)

// Makes the device's primary context current.
cudaError_t select_device(int device);
cudaError_t primary_context(int device, CUcontext* context);

// The ID of the thread's context, which it is given if it has none. A reset changes the ID but not the
// handle.
inline cudaError_t current_context(unsigned long long* id) {
  CUresult status = cuCtxGetId(nullptr, id);
  if (status == CUDA_ERROR_INVALID_CONTEXT || status == CUDA_ERROR_CONTEXT_IS_DESTROYED ||
      status == CUDA_ERROR_INVALID_VALUE) {
    TRY(select_device(thread.device));
    status = cuCtxGetId(nullptr, id);
  }
  return noted(status);
}

inline cudaError_t require_context() {
  unsigned long long id;
  return current_context(&id);
}

// Defines a runtime function that is one call of the driver, in the thread's context.
#define FORWARD(name, parameters, ...)     \
  extern "C" cudaError_t name parameters { \
    TRY(ptxwheel::require_context());      \
    return ptxwheel::noted(__VA_ARGS__);   \
  }

}  // namespace ptxwheel
