#pragma once

#include <ATen/ATen.h>

// All tensors are contiguous and on the current device. x has at least one element, and bias may be
// undefined.
void launch_forward(const at::Tensor& x, const at::Tensor& bias, at::Tensor& y, bool approximate);
// Adds to bias_grad, which has the type that sums of x are kept in.
void launch_backward(const at::Tensor& y_grad, const at::Tensor& x, const at::Tensor& bias,
                     at::Tensor& x_grad, at::Tensor& bias_grad, bool approximate);
