// Each function reads n numbers from x, writes its result to y, and returns the result's length. It allocates
// a workspace unless the caller lends one.
#include <cub/cub.cuh>

#include "device_array.hpp"

using Ints = DeviceArray<int>;

static void* lent_workspace;

template <class Algorithm>
void run(Algorithm algorithm) {
  size_t bytes = 0;
  algorithm(nullptr, bytes);
  DeviceArray<char> workspace(bytes);
  algorithm(lent_workspace ? lent_workspace : workspace.data, bytes);
}

#define RUN(algorithm, ...) run([&](void* at, size_t& bytes) { cub::algorithm(at, bytes, __VA_ARGS__); })
#define ALGORITHM(name)                                               \
  static int name##_on_device(int* in, int* out, int n);              \
  extern "C" int name(const int* x, int* y, int n, void* workspace) { \
    lent_workspace = workspace;                                       \
    Ints in(x, n), out(2 * n + 256);                                  \
    const int length = name##_on_device(in.data, out.data, n);        \
    out.copy_to(y, length);                                           \
    return length;                                                    \
  }                                                                   \
  static int name##_on_device(int* in, int* out, int n)

static int read(const Ints& counter) {
  int count = 0;
  counter.copy_to(&count);
  return count;
}

// Three segments, of which the second is empty.
static Ints bounds(int n) {
  const int offsets[] = {0, n / 7, n / 7, n};
  return Ints(offsets, 4);
}

struct IsOdd {
  __device__ bool operator()(int x) const { return x & 1; }
};

ALGORITHM(sum) { return RUN(DeviceReduce::Sum, in, out, n), 1; }

ALGORITHM(argmax) { return RUN(DeviceReduce::ArgMax, in, out + 1, out, n), 1; }

ALGORITHM(scan) { return RUN(DeviceScan::InclusiveSum, in, out, n), n; }

ALGORITHM(scan_by_key) { return RUN(DeviceScan::InclusiveSumByKey, in, in, out, n), n; }

ALGORITHM(radix_sort) { return RUN(DeviceRadixSort::SortPairs, in, out, in, out + n, n, 0, 10), 2 * n; }

ALGORITHM(merge_sort) { return RUN(DeviceMergeSort::SortKeysCopy, in, out, n, cuda::std::less<>()), n; }

ALGORITHM(select_odd) {
  Ints count(1);
  RUN(DeviceSelect::If, in, out, count.data, n, IsOdd());
  return read(count);
}

ALGORITHM(partition_odd) {
  Ints count(1);
  return RUN(DevicePartition::If, in, out, count.data, n, IsOdd()), n;
}

ALGORITHM(histogram) { return RUN(DeviceHistogram::HistogramEven, in, out, 101, 0, 1000, n), 100; }

ALGORITHM(reduce_by_key) {
  Ints keys(n), count(1);
  RUN(DeviceReduce::ReduceByKey, in, keys.data, in, out, count.data, cuda::std::plus<>(), n);
  return read(count);
}

ALGORITHM(segmented_sum) {
  const Ints offsets = bounds(n);
  return RUN(DeviceSegmentedReduce::Sum, in, out, 3, offsets.data, offsets.data + 1), 3;
}

ALGORITHM(segmented_sort) {
  const Ints offsets = bounds(n);
  return RUN(DeviceSegmentedRadixSort::SortKeys, in, out, n, 3, offsets.data, offsets.data + 1, 0, 10), n;
}
