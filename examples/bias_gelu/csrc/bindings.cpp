#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#include "bias_gelu.h"

namespace {

// Checks the inputs, and gives the bias as the kernels take it.
at::Tensor checked_bias(const at::Tensor& x, const std::optional<at::Tensor>& bias) {
  TORCH_CHECK(x.is_cuda() && x.dim() >= 1, "x must be a CUDA tensor with at least one dimension");
  if (!bias) return {};
  TORCH_CHECK(bias->device() == x.device() && bias->dtype() == x.dtype(),
              "bias must have the device and dtype of x");
  TORCH_CHECK(bias->dim() == 1 && bias->size(0) == x.size(-1), "bias has shape ", bias->sizes(),
              ", but x has ", x.sizes());
  return bias->contiguous();
}

at::Tensor forward(const at::Tensor& x, const std::optional<at::Tensor>& bias, bool approximate) {
  at::Tensor shift = checked_bias(x, bias), y = torch::empty(x.sizes(), x.options());
  c10::cuda::CUDAGuard guard(x.device());
  if (x.numel()) launch_forward(x.contiguous(), shift, y, approximate);
  return y;
}

std::tuple<at::Tensor, at::Tensor> backward(const at::Tensor& y_grad, const at::Tensor& x,
                                            const std::optional<at::Tensor>& bias, bool approximate) {
  at::Tensor shift = checked_bias(x, bias), x_grad = torch::empty(x.sizes(), x.options());
  TORCH_CHECK(y_grad.device() == x.device() && y_grad.sizes() == x.sizes(),
              "y_grad must have the device and shape of x");
  c10::cuda::CUDAGuard guard(x.device());
  auto sum_type = x.scalar_type() == torch::kFloat64 ? torch::kFloat64 : torch::kFloat32;
  at::Tensor bias_grad = torch::zeros({x.size(-1)}, x.options().dtype(sum_type));
  if (x.numel()) launch_backward(y_grad.contiguous(), x.contiguous(), shift, x_grad, bias_grad, approximate);
  return {x_grad, bias_grad.to(x.dtype())};
}

}  // namespace

// The quickest call, for inference.
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", &forward, "gelu(x + bias), with no gradient", py::arg("x"), py::arg("bias") = py::none(),
        py::kw_only(), py::arg("approximate") = false);
}

// Operators, which autograd and torch.compile can see.
TORCH_LIBRARY(bias_gelu, m) {
  m.def("forward(Tensor x, Tensor? bias, bool approximate) -> Tensor");
  m.def("backward(Tensor y_grad, Tensor x, Tensor? bias, bool approximate) -> (Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(bias_gelu, CUDA, m) {
  m.impl("forward", &forward);
  m.impl("backward", &backward);
}
