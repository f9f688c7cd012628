// An extension on torch's stable ABI, with the empty module that such projects define to be importable.
#include <Python.h>
#include <c10/cuda/CUDAException.h>  // which some of them mix in
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }

std::tuple<Tensor, Tensor, Tensor> doubled(const Tensor& given, int64_t count) {
  STD_TORCH_CHECK(given.is_cuda() && given.dim() == 1, "x must be a vector on a GPU");
  torch::stable::accelerator::DeviceGuard guard(given.get_device_index());
  Tensor x = torch::stable::contiguous(given);
  Tensor y = torch::stable::empty(x.sizes(), x.scalar_type(), std::nullopt, x.device());
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
  twice<<<1, count, 0, cudaStream_t(stream)>>>(x.const_data_ptr<float>(), y.mutable_data_ptr<float>());
  STD_CUDA_KERNEL_LAUNCH_CHECK();
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  return {y, torch::stable::new_zeros(x, {2}),
          torch::stable::full({2}, 1.5, x.scalar_type(), std::nullopt, x.device())};
}

STABLE_TORCH_LIBRARY(stable, m) { m.def("doubled(Tensor x, int count) -> (Tensor, Tensor, Tensor)"); }
STABLE_TORCH_LIBRARY_IMPL(stable, CUDA, m) { m.impl("doubled", TORCH_BOX(&doubled)); }

PyMODINIT_FUNC PyInit_stable_c() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stable_c"};
  return PyModule_Create(&definition);
}
