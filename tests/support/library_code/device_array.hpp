// Host code for the libraries' device-wide algorithms. Their outputs and workspaces start unwritten.
#pragma once
#include <cuda_runtime.h>

template <class T>
struct DeviceArray {
  T* data = nullptr;
  size_t count;

  explicit DeviceArray(size_t count) : count(count) { cudaMalloc(&data, count * sizeof(T) + !count); }
  DeviceArray(const T* from, size_t count) : DeviceArray(count) {
    cudaMemcpy(data, from, count * sizeof(T), cudaMemcpyHostToDevice);
  }
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data); }

  void copy_to(T* to, size_t first) const { cudaMemcpy(to, data, first * sizeof(T), cudaMemcpyDeviceToHost); }
  void copy_to(T* to) const { copy_to(to, count); }
};
