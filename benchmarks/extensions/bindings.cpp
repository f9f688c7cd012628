// The host side of typical calls, up to the launch. binding_time.py builds it against torch and the stand-in.
#include <torch/extension.h>

using torch::Tensor;

volatile int64_t parameters;

void describe(const Tensor& x) {
  TORCH_CHECK(x.device().is_cpu() && x.scalar_type() == at::kFloat && x.dim() == 3 && x.stride(-1) == 1);
  parameters = x.size(0) + x.size(1) + x.size(2) + x.stride(0) + x.stride(1) + int64_t(x.data_ptr());
}

void into(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, const Tensor& out, bool) {
  for (const Tensor* each : {&x, &weight, &out}) describe(*each);
  if (bias) describe(*bias);
}

Tensor allocating(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, bool flag) {
  Tensor out = torch::empty_like(x);
  into(x.contiguous(), weight, bias, out, flag);
  return out;
}

Tensor converting(const Tensor& x) {
  return torch::zeros(x.sizes(), x.options()).transpose(0, 1).to(at::kHalf);
}

void adding(const Tensor& x) { x.add_(x); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("into", into).def("allocating", allocating).def("converting", converting).def("adding", adding);
}

#define LIBRARY(name) TORCH_LIBRARY(name, m)
LIBRARY(TORCH_EXTENSION_NAME) {
  m.def("allocating(Tensor x, Tensor weight, Tensor? bias, bool flag) -> Tensor");
  m.impl("allocating", torch::kCPU, allocating);
}
