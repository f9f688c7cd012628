// c10::cuda and at::cuda: torch's current device and stream.
#pragma once

#include <ptxwheel/aten/cuda_errors.h>
#include <ptxwheel/aten/tensor.h>

typedef struct cublasContext*
    cublasHandle_t;  // as in cuBLAS's headers, which a source that calls it includes

namespace c10::cuda {
DeviceIndex current_device();
DeviceIndex device_count();

class CUDAStream {
 public:
  CUDAStream(cudaStream_t stream, DeviceIndex device) : stream_(stream), device_(device) {}
  cudaStream_t stream() const { return stream_; }
  operator cudaStream_t() const { return stream_; }
  DeviceIndex device_index() const { return device_; }
  Device device() const { return {kCUDA, device_}; }
  void synchronize() const;
  bool operator==(const CUDAStream& other) const {
    return stream_ == other.stream_ && device_ == other.device_;
  }
  bool operator!=(const CUDAStream& other) const { return !(*this == other); }

 private:
  cudaStream_t stream_;
  DeviceIndex device_;
};

// An index of -1 is the current device.
CUDAStream getCurrentCUDAStream(DeviceIndex device = -1);
CUDAStream getStreamFromPool(bool high_priority = false, DeviceIndex device = -1);
inline CUDAStream getDefaultCUDAStream(DeviceIndex device = -1) {
  return {nullptr, device == -1 ? current_device() : device};
}
inline CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex device) { return {stream, device}; }
void setCurrentCUDAStream(CUDAStream stream);
inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }

class OptionalCUDAGuard {
 public:
  OptionalCUDAGuard() = default;
  explicit OptionalCUDAGuard(optional<Device> device) {
    if (device) set_device(*device);
  }
  explicit OptionalCUDAGuard(optional<DeviceIndex> index) {
    if (index) set_index(*index);
  }
  void set_device(Device device) {
    TORCH_CHECK(device.is_cuda(), "A CUDA guard needs a CUDA device, but got ", device);
    guard_.reset_device(device);
  }
  void set_index(DeviceIndex index) { set_device({kCUDA, index}); }
  void reset() { guard_.reset(); }

 private:
  OptionalDeviceGuard guard_;
};

struct CUDAGuard : OptionalCUDAGuard {
  explicit CUDAGuard(Device device) { set_device(device); }
  explicit CUDAGuard(DeviceIndex index) { set_index(index); }
};

class CUDAStreamGuard {
 public:
  explicit CUDAStreamGuard(CUDAStream stream);
  CUDAStreamGuard(const CUDAStreamGuard&) = delete;
  ~CUDAStreamGuard();

 private:
  void* guard_ = nullptr;
};
}  // namespace c10::cuda

namespace at::cuda {
cudaDeviceProp* getDeviceProperties(DeviceIndex device);
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(current_device()); }
cublasHandle_t getCurrentCUDABlasHandle();
inline int warp_size() { return 32; }
inline int64_t getNumGPUs() { return device_count(); }
}  // namespace at::cuda
