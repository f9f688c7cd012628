#include <cub/device/device_radix_sort.cuh>

#include "expect.h"

__constant__ int table[4];
static __device__ int total = 1;
__device__ int used_by_no_kernel;
__managed__ int shared_with_host = 7;

// launches.cu has a kernel of this name too.
namespace {
__global__ void scale(int index) { total += table[index], ++shared_with_host; }
}  // namespace

extern "C" {

void symbols() {
  const int values[] = {10, 20};
  OK(cudaMemcpyToSymbol(table, values, sizeof values, 2 * sizeof(int)));
  OK(cudaMemcpyToSymbolAsync(used_by_no_kernel, values, sizeof(int)));
  int read[4], *address;
  OK(cudaMemcpyFromSymbol(read, table, sizeof read));
  EXPECT(read[2] == 10 && read[3] == 20);
  OK(cudaGetSymbolAddress((void**)&address, used_by_no_kernel));
  OK(cudaMemcpy(read, address, sizeof(int), cudaMemcpyDeviceToHost));
  size_t size;
  OK(cudaGetSymbolSize(&size, table));
  EXPECT(read[0] == 10 && size == sizeof table);
  EXPECT(cudaMemcpyToSymbol(table, values, sizeof values, 3 * sizeof(int)) == cudaErrorInvalidValue);
  EXPECT(cudaMemcpyToSymbol(read, values, sizeof(int)) == cudaErrorInvalidSymbol);
  cudaGetLastError();
}

void variables_in_kernels() {
  symbols();
  shared_with_host *= 2;
  scale<<<1, 1>>>(2);
  scale<<<1, 1>>>(3);
  int sum;
  OK(cudaMemcpyFromSymbol(&sum, total, sizeof sum));
  EXPECT(sum == 31 && shared_with_host == 16);
}

void sorting_with_cub() {
  std::vector<int> shuffled, ordered;
  for (int i = 0; i < 6007; ++i) shuffled.push_back(i * 31 % 6007), ordered.push_back(i);
  Ints keys(shuffled), sorted(shuffled);
  size_t bytes;
  void* workspace = nullptr;
  OK(cub::DeviceRadixSort::SortKeys(workspace, bytes, keys.data, sorted.data, int(keys.count)));
  OK(cudaMalloc(&workspace, bytes));
  OK(cub::DeviceRadixSort::SortKeys(workspace, bytes, keys.data, sorted.data, int(keys.count)));
  OK(cudaFree(workspace));
  EXPECT(sorted.are(ordered));
}

void launching_another_files_template() {
  Ints values({1});
  add<<<1, 1>>>(values.data, 2);
  EXPECT(values.are({3}));
}

}  // extern "C"
