// A thread owns one column of a band of rows, so that it adds to the bias's gradient once.
#include <ATen/AccumulateType.h>
#include <ATen/cuda/CUDAContext.h>

#include <ATen/cuda/Atomic.cuh>

#include "bias_gelu.h"

namespace {

constexpr int kColumns = 128, kRows = 16;

// gelu(z) is z times the gate, a normal distribution function or its approximation by tanh.
template <class Real>
struct Gate {
  Real value, slope;

  __device__ Gate(Real z, bool approximate) {
    constexpr Real half = 0.5, root_half = 0.7071067811865476, root_two_over_pi = 0.7978845608028654,
                   cubic = 0.044715;
    if (approximate) {
      Real t = tanh(root_two_over_pi * (z + cubic * z * z * z));
      value = half * (1 + t);
      slope = half * (1 - t * t) * root_two_over_pi * (1 + 3 * cubic * z * z);
    } else {
      value = half * (1 + erf(z * root_half));
      slope = half * root_two_over_pi * exp(-half * z * z);
    }
  }
};

struct Shape {
  int64_t rows, columns;

  explicit Shape(const at::Tensor& x) : rows(x.numel() / x.size(-1)), columns(x.size(-1)) {}
  __host__ __device__ int64_t tiles_across() const { return (columns + kColumns - 1) / kColumns; }
  unsigned blocks() const { return tiles_across() * ((rows + kRows - 1) / kRows); }
  __device__ int64_t column() const { return blockIdx.x % tiles_across() * kColumns + threadIdx.x; }
  __device__ int64_t first_row() const { return blockIdx.x / tiles_across() * kRows; }
  __device__ int64_t end_row() const { return min(first_row() + kRows, rows); }
};

template <class T, class Real = at::acc_type<T, true>>
__global__ void forward(Shape shape, const T* x, const T* bias, T* y, bool approximate) {
  int64_t column = shape.column();
  if (column >= shape.columns) return;
  Real shift = bias ? Real(bias[column]) : 0;
  for (int64_t row = shape.first_row(); row < shape.end_row(); ++row) {
    int64_t i = row * shape.columns + column;
    Real z = Real(x[i]) + shift;
    y[i] = z * Gate<Real>(z, approximate).value;
  }
}

template <class T, class Real>
__global__ void backward(Shape shape, const T* y_grad, const T* x, const T* bias, T* x_grad, Real* bias_grad,
                         bool approximate) {
  int64_t column = shape.column();
  if (column >= shape.columns) return;
  Real shift = bias ? Real(bias[column]) : 0, sum = 0;
  for (int64_t row = shape.first_row(); row < shape.end_row(); ++row) {
    int64_t i = row * shape.columns + column;
    Real z = Real(x[i]) + shift;
    Gate<Real> gate(z, approximate);
    Real grad = Real(y_grad[i]) * (gate.value + z * gate.slope);
    x_grad[i] = grad;
    sum += grad;
  }
  gpuAtomicAdd(bias_grad + column, sum);
}

template <class T>
const T* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}

}  // namespace

void launch_forward(const at::Tensor& x, const at::Tensor& bias, at::Tensor& y, bool approximate) {
  Shape shape(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "bias_gelu", [&] {
    forward<<<shape.blocks(), kColumns, 0, at::cuda::getCurrentCUDAStream()>>>(
        shape, x.const_data_ptr<scalar_t>(), data_or_null<scalar_t>(bias), y.data_ptr<scalar_t>(),
        approximate);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void launch_backward(const at::Tensor& y_grad, const at::Tensor& x, const at::Tensor& bias,
                     at::Tensor& x_grad, at::Tensor& bias_grad, bool approximate) {
  Shape shape(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "bias_gelu", [&] {
    backward<<<shape.blocks(), kColumns, 0, at::cuda::getCurrentCUDAStream()>>>(
        shape, y_grad.const_data_ptr<scalar_t>(), x.const_data_ptr<scalar_t>(), data_or_null<scalar_t>(bias),
        x_grad.data_ptr<scalar_t>(), bias_grad.data_ptr<at::acc_type<scalar_t, true>>(), approximate);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}
