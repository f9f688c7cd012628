// Each scenario is a C function that throws at the first thing that is not as CUDA documents it.
#pragma once
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <vector>

#define EXPECT(condition) \
  if (!(condition)) throw std::runtime_error(__FILE__ ":" + std::to_string(__LINE__) + ": " #condition)
#define OK(call)                   \
  if (cudaError_t status = (call)) \
  throw std::runtime_error(std::string(#call ": ") + cudaGetErrorString(status))

struct Ints {
  int* data;
  size_t count;
  explicit Ints(const std::vector<int>& values) : count(values.size()) {
    OK(cudaMalloc(&data, count * sizeof(int)));
    OK(cudaMemcpy(data, values.data(), count * sizeof(int), cudaMemcpyHostToDevice));
  }
  ~Ints() { cudaFree(data); }
  bool are(const std::vector<int>& expected) const {
    std::vector<int> values(count);
    OK(cudaMemcpy(values.data(), data, count * sizeof(int), cudaMemcpyDeviceToHost));
    return values == expected;
  }
};

// launches.cu instantiates it, and other files launch it.
template <class T>
__global__ void add(T* values, T amount);
