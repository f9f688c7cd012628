#include <cooperative_groups.h>
#include <cuda.h>
#include <cudaTypedefs.h>

#include "expect.h"

template <class T>
__global__ void add(T* values, T amount) {
  values[blockIdx.x * blockDim.x + threadIdx.x] += amount;
}
template __global__ void add(int*, int);

struct Scaling {
  char unused;
  double factor;
  int* values;
};

namespace {
__global__ void scale(short offset, Scaling by) {
  by.values[threadIdx.x] = by.values[threadIdx.x] * by.factor + offset;
}
}  // namespace

template <class Work>
static __global__ void apply(Work work) {
  work(threadIdx.x);
}

__global__ void __launch_bounds__(64) through_shared(int* values, int index) {
  extern __shared__ int dynamic[];
  __shared__ int fixed[4];
  dynamic[index] = fixed[threadIdx.x] = 9;
  __syncthreads();
  *values = dynamic[index] + fixed[index % 1];
}

__global__ void count_the_cluster(int* values) {
#if __CUDA_ARCH__ >= 900
  values[blockIdx.x] = cooperative_groups::this_cluster().num_blocks();
#endif
}

__global__ void racing(int* values) {
  __shared__ int slot;
  slot = threadIdx.x;
  values[threadIdx.x] = *(volatile int*)&slot;
}

// Copies a row of 8 from the tensor's second.
__global__ void load_tile(const __grid_constant__ CUtensorMap map, int* values) {
#if __CUDA_ARCH__ >= 900
  __shared__ alignas(128) int tile[8];
  __shared__ alignas(8) unsigned long long barrier;
  const unsigned to = __cvta_generic_to_shared(tile), at = __cvta_generic_to_shared(&barrier);
  asm volatile(
      "{ .reg .pred done; mbarrier.init.shared.b64 [%1], 1; fence.proxy.async;"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 32;"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4}], "
      "[%1];"
      "again: mbarrier.try_wait.parity.shared.b64 done, [%1], 0; @!done bra again; }" ::"r"(to),
      "r"(at), "l"(&map), "r"(0), "r"(1)
      : "memory");
  for (int i = 0; i < 8; ++i) values[i] = tile[i];
#endif
}

static int launching_amount(int* values) {
  add<<<1, 1>>>(values, 100);
  return 1;
}

extern "C" {

int add_to(int* values, int count, int amount, cudaStream_t stream) {
  add<<<1, count, 0, stream>>>(values, amount);
  return cudaGetLastError();
}

// As much host code does, it never asks whether the launch worked.
void race_unchecked() { racing<<<1, 64>>>(Ints(std::vector<int>(64)).data); }

void overrun_and_throw() {
  Ints values({1, 2});
  add<<<1, 3>>>(values.data, 1);
  OK(cudaDeviceSynchronize());
}

void every_form_of_launch() {
  Ints values({1, 2});
  add<<<2, 1>>>(values.data, launching_amount(values.data));
  EXPECT(values.are({102, 3}));
  scale<<<1, 2>>>(-4, {0, 2.0, values.data});
  EXPECT(values.are({200, 2}));
  int amount = 5;
  void* arguments[] = {&values.data, &amount};
  OK(cudaLaunchKernel((void*)add<int>, 1, 2, arguments, 0, nullptr));
  OK(cudaLaunchCooperativeKernel((void*)add<int>, 2, 1, arguments, 0, cudaStreamPerThread));
  cudaLaunchConfig_t config{1, 2};
  OK(cudaLaunchKernelEx(&config, add<int>, values.data, 10));
  apply<<<1, 2>>>([data = values.data] __device__(int i) { data[i] += i; });
  EXPECT(values.are({220, 23}));
  CUfunction function;
  OK(cudaGetFuncBySymbol(&function, (void*)add<int>));
  EXPECT(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr) == CUDA_SUCCESS);
  EXPECT(values.are({225, 23}));
}

void graphs_built_by_hand() {
  Ints values({0, 0});
  int amount = 1, read[2];
  void* arguments[] = {&values.data, &amount};
  cudaMemsetParams fill{values.data, 0, 1000, sizeof(int), 2, 1};
  cudaKernelNodeParams launch{(void*)add<int>, 1, 1, 0, arguments};
  cudaHostNodeParams negate{[](void* read) { *(int*)read *= -1; }, read};
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaGraphNode_t nodes[4];
  OK(cudaGraphCreate(&graph, 0));
  OK(cudaGraphAddMemsetNode(nodes, graph, nullptr, 0, &fill));
  OK(cudaGraphAddKernelNode(nodes + 1, graph, nodes, 1, &launch));
  OK(cudaGraphAddMemcpyNode1D(nodes + 2, graph, nodes + 1, 1, read, values.data, sizeof read,
                              cudaMemcpyDefault));
  OK(cudaGraphAddHostNode(nodes + 3, graph, nodes + 2, 1, &negate));
  OK(cudaGraphInstantiate(&executable, graph));
  amount = 2;
  EXPECT(values.are({0, 0}));
  for (int expected : {-1001, -1002}) {
    OK(cudaGraphLaunch(executable, nullptr));
    OK(cudaDeviceSynchronize());
    EXPECT(read[0] == expected && read[1] == 1000);
    OK(cudaGraphExecKernelNodeSetParams(executable, nodes[1], &launch));
  }
}

void clusters() {
  Ints values({0, 0, 0, 0});
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t config{4, 1, 0, nullptr, &attribute, 1};
  OK(cudaLaunchKernelEx(&config, count_the_cluster, values.data));
  EXPECT(values.are({2, 2, 2, 2}));
}

void errors_of_launches() {
  Ints values({0});
  add<<<0, 1>>>(values.data, 1);
  EXPECT(cudaPeekAtLastError() == cudaErrorInvalidConfiguration);
  EXPECT(cudaGetLastError() == cudaErrorInvalidConfiguration && cudaGetLastError() == cudaSuccess);
  add<<<1, 2048>>>(values.data, 1);
  EXPECT(cudaGetErrorString(cudaGetLastError()) == std::string("invalid configuration argument"));
  EXPECT(cudaLaunchKernel((void*)launching_amount, 1, 1, nullptr, 0, nullptr) ==
         cudaErrorInvalidDeviceFunction);
  EXPECT(cudaGetErrorName(cudaGetLastError()) == std::string("cudaErrorInvalidDeviceFunction"));
  EXPECT(cudaGetErrorString(cudaErrorInvalidDeviceFunction) == std::string("invalid device function"));
  EXPECT(values.are({0}));
}

void attributes_and_occupancy() {
  cudaFuncAttributes attributes;
  OK(cudaFuncGetAttributes(&attributes, through_shared));
  EXPECT(attributes.maxThreadsPerBlock == 64 && attributes.sharedSizeBytes == 16 && attributes.numRegs > 0);
  EXPECT(attributes.ptxVersion == 90 && attributes.binaryVersion == 90);
  Ints values({0});
  const int large = 100 << 10;
  through_shared<<<1, 1, large>>>(values.data, large / 4 - 1);
  EXPECT(cudaGetLastError() == cudaErrorInvalidValue);
  EXPECT(cudaFuncSetAttribute(through_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 20));
  OK(cudaFuncSetAttribute(through_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, large));
  through_shared<<<1, 1, large>>>(values.data, large / 4 - 1);
  EXPECT(values.are({18}));
  int blocks, grid, threads;
  OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, through_shared, 64, large));
  EXPECT(blocks == 2);
  OK(cudaOccupancyMaxPotentialBlockSize(&grid, &threads, add<int>));
  EXPECT(threads == 1024 && grid == 2 * 132);
  cudaGetLastError();
}

void tensor_maps() {
  PFN_cuTensorMapEncodeTiled_v12000 encode;
  cudaDriverEntryPointQueryResult found;
  OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, cudaEnableDefault,
                                      &found));
  EXPECT(found == cudaDriverEntryPointSuccess);
  Ints tensor({0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8});
  for (auto function : {encode, cuTensorMapEncodeTiled}) {
    const auto describe = [&](CUtensorMap* map, cuuint64_t stride) {
      const cuuint64_t shape[] = {8, 2};
      const cuuint32_t box[] = {8, 1}, steps[] = {1, 1};
      return function(map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, tensor.data, shape, &stride, box, steps, {}, {},
                      {}, {});
    };
    CUtensorMap map;
    EXPECT(describe(&map, 33) == CUDA_ERROR_INVALID_VALUE && describe(&map, 32) == CUDA_SUCCESS);
    Ints row(std::vector<int>(8));
    load_tile<<<1, 1>>>(map, row.data);
    EXPECT(row.are({1, 2, 3, 4, 5, 6, 7, 8}));
  }
}

}  // extern "C"
