// A classic extension's kernels, some of them wrong on purpose.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>
#include <unistd.h>

#include <ATen/cuda/Atomic.cuh>
#include <thread>

using torch::Tensor;

template <class T>
__global__ void sum_rows(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x, T* sums) {
  gpuAtomicAdd(sums + blockIdx.x, x[blockIdx.x][threadIdx.x]);
}

Tensor row_sums(const Tensor& x) {
  TORCH_CHECK(x.is_cuda(), "x must be on a GPU");
  c10::cuda::CUDAGuard guard(x.device());
  Tensor sums = torch::zeros({x.size(0)}, torch::dtype(x.dtype()).device(torch::kCUDA));
  AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND3(
      at::kHalf, at::kBFloat16, at::kBool, x.scalar_type(), "row_sums", [&] {
        sum_rows<<<x.size(0), x.size(1), 0, at::cuda::getCurrentCUDAStream()>>>(
            x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(), sums.data_ptr<scalar_t>());
      });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return sums;
}

template <class T>
__global__ void mix(const T* x, T* y) {
  T value = __ldg(x + threadIdx.x);
  CUDA_KERNEL_ASSERT(value != 13);
  y[threadIdx.x] = -value * value + 3;
}

Tensor mixed(const Tensor& x) {
  Tensor y = torch::empty_like(x);
  AT_DISPATCH_REDUCED_FLOATING_TYPES(x.scalar_type(), "mixed", [&] {
    mix<<<1, x.numel()>>>(x.const_data_ptr<scalar_t>(), y.mutable_data_ptr<scalar_t>());
  });
  return y;
}

__global__ void mark(float* x) { x[threadIdx.x] = 1; }

// It does not check the launch.
void mark_first(Tensor x, int64_t count) { mark<<<1, count>>>(x.data_ptr<float>()); }
void mark_on_cpu(Tensor x, int64_t) { x.fill_(-1); }

__global__ void nothing() {}

__global__ void add_to(float* sums, const float* x) { sums[threadIdx.x] += x[threadIdx.x]; }

// It forgets to clear the sums, unless it is told when to.
Tensor add_to_new(Tensor x, std::string clear) {
  Tensor sums = torch::empty_like(x);
  if (clear == "before") sums.zero_();
  float* address = sums.data_ptr<float>();
  if (clear == "after") sums.zero_();
  if (clear == "memset") cudaMemsetAsync(address, 0, x.numel() * sizeof(float));
  add_to<<<1, x.numel()>>>(address, x.data_ptr<float>());
  return sums;
}

__global__ void copy_bytes(char* to, const char* from) { to[threadIdx.x] = from[threadIdx.x]; }

template <class T>
__global__ void store_garbage(T* to) {
  __shared__ T never_written[32];
  to[threadIdx.x] = static_cast<volatile T*>(never_written)[threadIdx.x] + 1;
}

Tensor unchecked(Tensor x, int64_t rows, int64_t shared_bytes) {
  nothing<<<dim3(1, rows), 1, shared_bytes>>>();
  TORCH_CHECK(x.numel(), "x is empty");
  return x;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("row_sums", row_sums).def("mixed", mixed).def("mark_first", mark_first);
  m.def("address", [](Tensor x) { return reinterpret_cast<size_t>(x.data_ptr()); });
  m.def("mark_at", [](size_t address) {
    mark<<<1, 1>>>(reinterpret_cast<float*>(address));
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  m.def("grow", [](Tensor x, bool use_old_address) {
    float* old = x.data_ptr<float>();
    x.resize_({64});
    mark<<<1, use_old_address ? 1 : 64>>>(use_old_address ? old : x.data_ptr<float>());
  });
  m.def("launch", [](int threads) {
    nothing<<<1, threads, 0, at::cuda::getCurrentCUDAStream()>>>();
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  m.def("launch_on", [](int device) {
    c10::cuda::CUDAGuard guard(device);
    nothing<<<1, 1, 0, at::cuda::getCurrentCUDAStream()>>>();
  });
  m.def("launch_once", [] {
    static int once = (nothing<<<1, 1>>>(), 1);
    return once;
  });
  m.def("unchecked", unchecked);
  m.def("in_thread", [](Tensor x) { std::thread([&] { mark_first(x.mul_(2), 1); }).join(); });
  m.def("with_objects", [](py::object given) {
    std::vector<py::object> all{given, py::cast(std::vector{1.5}), py::none()};
    py::gil_scoped_release release;
    py::gil_scoped_acquire acquire;
    { py::gil_scoped_release again; }
    return all;
  });
  m.def("echo", [](int to, int from) {
    char byte = 0;
    return write(to, &byte, 1) + read(from, &byte, 1);
  });
  m.def("new_tensors", [](Tensor x) {
    return std::vector{x.new_empty({2}), torch::empty_like(x.t()),
                       torch::zeros({2}, x.options().pinned_memory(true))};
  });
  m.def("add_to_new", add_to_new);
  m.def("copy_through_new", [](Tensor x, Tensor y) {
    Tensor staged = torch::empty_like(x).copy_(x);
    const int bytes = x.numel() * x.element_size();
    copy_bytes<<<1, bytes>>>(static_cast<char*>(y.data_ptr()), static_cast<char*>(staged.data_ptr()));
  });
  m.def("store_garbage", [](Tensor x, int bytes) {
    if (bytes == 1) store_garbage<<<1, 32>>>(static_cast<char*>(x.data_ptr()));
    else store_garbage<<<1, 32>>>(static_cast<int*>(x.data_ptr()));
  });
  m.def("to_host", [](Tensor x) { return x.cpu(); });
  m.def("major", [] { return at::cuda::getCurrentDeviceProperties()->major; });
  m.def("cublas", [] { return bool(at::cuda::getCurrentCUDABlasHandle()); });
}

TORCH_LIBRARY(classic, m) {
  m.def("row_sums(Tensor x) -> Tensor");
  for (const char* name : {"cpu_first", "cuda_first", "cpu_only"})
    m.def(c10::str(name, "(Tensor(a!) x, int count) -> ()"));
  m.def("unchecked", unchecked);
  m.def("mistyped(Tensor(a!) x, float count) -> ()");
  m.impl("cpu_first", torch::kCPU, mark_on_cpu).impl("cpu_only", torch::kCPU, mark_on_cpu);
}
TORCH_LIBRARY_IMPL(classic, CUDA, m) {
  m.impl("row_sums", row_sums)
      .impl("cpu_first", mark_first)
      .impl("cuda_first", mark_first)
      .impl("mistyped", mark_first);
}
TORCH_LIBRARY_IMPL(classic, CPU, m) { m.impl("cuda_first", mark_on_cpu); }
