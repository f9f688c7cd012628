// Each function sets c, m by n, to a times b, with a by rows and b by columns. It returns CUTLASS's status.
#include <cutlass/gemm/device/gemm_splitk_parallel.h>
#include <cutlass/gemm/device/gemm_universal.h>

#include "device_array.hpp"

namespace {

using namespace cutlass::gemm;
using Half = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;

template <class Schedule>
using OnTensorCores = device::GemmUniversal<
    Half, Rows, Half, Columns, float, Rows, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    GemmShape<64, 64, 32>, GemmShape<32, 32, 32>, GemmShape<16, 8, 16>,
    cutlass::epilogue::thread::LinearCombination<float, 4>, Schedule, 3>;

struct Operands {
  DeviceArray<Half> a, b;
  DeviceArray<float> c;

  Operands(const Half* a, const Half* b, int m, int n, int k) : a(a, m * k), b(b, n * k), c(m * n) {}
};

template <class Gemm>
int run(const typename Gemm::Arguments& arguments, const Operands& operands, float* c) {
  DeviceArray<char> workspace(Gemm::get_workspace_size(arguments));
  const cutlass::Status status = Gemm()(arguments, workspace.data);
  operands.c.copy_to(c);
  return int(status);
}

template <class Schedule>
int universal(const Half* a, const Half* b, float* c, int m, int n, int k, int splits) {
  const Operands on(a, b, m, n, k);
  const int64_t wide_k = k, wide_n = n;
  return run<OnTensorCores<Schedule>>(
      {GemmUniversalMode::kGemm, {m, n, k}, splits, {1, 0}, on.a.data, on.b.data, on.c.data, on.c.data, 0, 0, 0,
       0, wide_k, wide_k, wide_n, wide_n},
      on, c);
}

}  // namespace

// Blocks take turns at a semaphore, and add into c.
extern "C" int serial_split_k(const Half* a, const Half* b, float* c, int m, int n, int k) {
  return universal<threadblock::GemmIdentityThreadblockSwizzle<>>(a, b, c, m, n, k, 3);
}

extern "C" int stream_k(const Half* a, const Half* b, float* c, int m, int n, int k) {
  return universal<threadblock::ThreadblockSwizzleStreamK>(a, b, c, m, n, k, 1);
}

// On CUDA cores, with a second kernel that sums the splits.
extern "C" int parallel_split_k(const Half* a, const Half* b, float* c, int m, int n, int k) {
  const Operands on(a, b, m, n, k);
  return run<device::GemmSplitKParallel<Half, Rows, Half, Columns, float, Rows, float>>(
      {{m, n, k}, {on.a.data, k}, {on.b.data, k}, {on.c.data, n}, {on.c.data, n}, {1, 0}, 3}, on, c);
}
