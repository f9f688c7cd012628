// torch's current device and stream.
#include <ptxwheel/aten/cuda.h>

#include "torch_c.h"

using namespace ptxwheel::aten;

namespace {
constexpr const char* kNoDevice = "torch has no such CUDA device";

std::string describe(cudaError_t error) { return c10::str("CUDA error: ", cudaGetErrorString(error)); }
}  // namespace

void ptxwheel::aten::failInCuda(cudaError_t error) {
  std::string message = describe(error);
  cudaGetLastError();  // as in torch, or the next check would find this error again
  throw c10::Error(message);
}

// In the usual build torch's next check finds such an error. Here torch has another runtime, and never would.
void ptxwheel::aten::checkLaunches() { C10_CUDA_KERNEL_LAUNCH_CHECK(); }

// For STD_CUDA_CHECK. torch's own functions would ask its libcudart, which knows nothing of this library's
// errors.
#pragma GCC visibility push(hidden)
extern "C" int torch_c10_cuda_check_msg(int32_t error, const char*, const char*, uint32_t, bool,
                                        char** message) {
  *message = error ? strdup(describe(cudaError_t(error)).c_str()) : nullptr;
  if (error) cudaGetLastError();
  return 0;
}
extern "C" void torch_c10_cuda_free_error_msg(char* message) { std::free(message); }
#pragma GCC visibility pop

namespace c10 {
void OptionalDeviceGuard::reset_device(Device device) {
  if (!device.is_cuda() || !device.has_index()) return;
  check(guard_ ? aoti_torch_cuda_guard_set_index(guard_, device.index())
               : aoti_torch_create_cuda_guard(device.index(), &guard_),
        kNoDevice, ": ", device);
}

void OptionalDeviceGuard::reset() {
  if (guard_) aoti_torch_delete_cuda_guard(std::exchange(guard_, nullptr));
}

namespace cuda {
DeviceIndex current_device() { return get<int32_t>(kNoDevice, aoti_torch_get_current_device_index); }

DeviceIndex device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count)) cudaGetLastError();
  return count;
}

CUDAStream getCurrentCUDAStream(DeviceIndex device) {
  if (device == -1) device = current_device();
  return {cudaStream_t(get<void*>(kNoDevice, aoti_torch_get_current_cuda_stream, device)), device};
}

CUDAStream getStreamFromPool(bool high_priority, DeviceIndex device) {
  if (device == -1) device = current_device();
  return {cudaStream_t(get<void*>(kNoDevice, torch_get_cuda_stream_from_pool, high_priority, device)),
          device};
}

void setCurrentCUDAStream(CUDAStream stream) {
  check(torch_set_current_cuda_stream(stream.stream(), stream.device_index()), kNoDevice);
}

void CUDAStream::synchronize() const {
  CUDAGuard guard(device_);
  C10_CUDA_CHECK(cudaStreamSynchronize(stream_));
}

CUDAStreamGuard::CUDAStreamGuard(CUDAStream stream) {
  check(aoti_torch_create_cuda_stream_guard(stream.stream(), stream.device_index(), &guard_), kNoDevice);
}
CUDAStreamGuard::~CUDAStreamGuard() { aoti_torch_delete_cuda_stream_guard(guard_); }
}  // namespace cuda
}  // namespace c10

cudaDeviceProp* at::cuda::getDeviceProperties(DeviceIndex device) {
  if (device == -1) device = current_device();
  TORCH_CHECK(device >= 0, kNoDevice);
  // With no lock, since the first call needs the GIL.
  static std::atomic<cudaDeviceProp*> known[INT8_MAX + 1];
  if (!known[device]) {
    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    known[device] = new cudaDeviceProp(properties);
  }
  return known[device];
}

cublasHandle_t at::cuda::getCurrentCUDABlasHandle() {
  return cublasHandle_t(
      get<void*>("torch could not make a cuBLAS handle", torch_get_current_cuda_blas_handle));
}
