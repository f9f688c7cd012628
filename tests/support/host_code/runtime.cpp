// Host code with no kernel of its own, which the C++ compiler alone compiles.
#include <csignal>
#include <cstring>
#include <thread>

#include "expect.h"

extern "C" {

int add_to(int* values, int count, int amount, cudaStream_t stream);
void overrun_and_throw();
int cublasCreate_v2(void** handle);
const char* cublasGetStatusString(int status);

int device_count() {
  int count = -1;
  return cudaGetDeviceCount(&count) == cudaErrorNoDevice ? 0 : count;
}

int current_device() {
  int device;
  OK(cudaGetDevice(&device));
  return device;
}

void reset_device() { OK(cudaDeviceReset()); }

void devices() {
  cudaDeviceProp properties;
  OK(cudaSetDevice(0));
  OK(cudaGetDeviceProperties(&properties, 0));
  EXPECT(properties.major == 9 && properties.minor == 0 && strstr(properties.name, "sm_90"));
  EXPECT(properties.multiProcessorCount == 132 && properties.sharedMemPerBlockOptin == 227 << 10);
  EXPECT(properties.warpSize == 32 && properties.maxThreadsPerBlock == 1024 && properties.totalGlobalMem > 0);
  int value;
  OK(cudaDeviceGetAttribute(&value, cudaDevAttrMaxSharedMemoryPerBlock, 0));
  EXPECT(value == 48 << 10);
  EXPECT(cudaSetDevice(7) == cudaErrorInvalidDevice && cudaGetLastError() == cudaErrorInvalidDevice);
  EXPECT(current_device() == 0);
}

void memory() {
  Ints values({1, 2, 3, 4});
  OK(cudaMemcpyAsync(values.data, values.data + 3, sizeof(int), cudaMemcpyDeviceToDevice));
  OK(cudaMemset(values.data + 1, 0xff, sizeof(int)));
  OK(cudaMemsetAsync(values.data + 2, 0, sizeof(int)));
  EXPECT(values.are({4, -1, 0, 4}));
  void* nothing = &nothing;
  OK(cudaMalloc(&nothing, 0));
  OK(cudaMemcpy(nothing, nullptr, 0, cudaMemcpyHostToDevice));
  EXPECT(!nothing && cudaFree(nothing) == cudaSuccess);
  EXPECT(cudaFree(values.data + 1) == cudaErrorInvalidValue);
  cudaGetLastError();
}

void other_kinds_of_memory() {
  int *pinned, *managed, *pooled, *pitched, on_stack[4] = {1, 2, 3, 4};
  OK(cudaMallocHost(&pinned, sizeof(int)));
  OK(cudaMallocManaged(&managed, sizeof(int)));
  OK(cudaMallocAsync(&pooled, sizeof(int), nullptr));
  const auto type_of = [](void* pointer) {
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, pointer));
    return attributes.type;
  };
  EXPECT(type_of(pinned) == cudaMemoryTypeHost && type_of(managed) == cudaMemoryTypeManaged);
  EXPECT(type_of(pooled) == cudaMemoryTypeDevice && type_of(on_stack) == cudaMemoryTypeUnregistered);
  OK(cudaHostRegister(on_stack, sizeof on_stack, 0));
  *pinned = *managed = 1;
  for (int* each : {pinned, managed, on_stack}) EXPECT(!add_to(each, 1, 5, nullptr) && *each == 6);
  OK(cudaHostUnregister(on_stack));

  size_t pitch;
  OK(cudaMallocPitch(&pitched, &pitch, 8, 2));
  OK(cudaMemcpy2D(pitched, pitch, on_stack, 8, 8, 2, cudaMemcpyHostToDevice));
  OK(cudaMemset2D(pitched, pitch, 0, 4, 2));
  OK(cudaMemcpy2DAsync(on_stack, 8, pitched, pitch, 8, 2, cudaMemcpyDefault));
  EXPECT(pitch > 8 && std::vector<int>(on_stack, on_stack + 4) == std::vector<int>({0, 2, 0, 4}));

  void* huge;
  EXPECT(cudaMalloc(&huge, size_t(1) << 60) == cudaErrorMemoryAllocation && cudaGetLastError());
  EXPECT(!cudaFreeHost(pinned) && !cudaFree(managed) && !cudaFreeAsync(pooled, nullptr) &&
         !cudaFree(pitched));
}

void streams_events_and_graphs() {
  Ints values({0});
  cudaStream_t first, second;
  cudaEvent_t forked, joined;
  OK(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
  OK(cudaStreamCreate(&second));
  OK(cudaEventCreate(&forked));
  OK(cudaEventCreateWithFlags(&joined, cudaEventDisableTiming));

  OK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  EXPECT(!add_to(values.data, 1, 1, first));
  OK(cudaEventRecord(forked, first));
  OK(cudaStreamWaitEvent(second, forked));
  cudaStreamCaptureStatus capturing;
  OK(cudaStreamIsCapturing(second, &capturing));
  EXPECT(capturing == cudaStreamCaptureStatusActive && !add_to(values.data, 1, 10, second));
  OK(cudaEventRecord(joined, second));
  OK(cudaStreamWaitEvent(first, joined));
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  OK(cudaStreamEndCapture(first, &graph));
  OK(cudaGraphInstantiate(&executable, graph));
  EXPECT(values.are({0}));
  for (int i = 0; i < 2; ++i) OK(cudaGraphLaunch(executable, first));
  OK(cudaStreamSynchronize(first));
  EXPECT(values.are({22}));

  EXPECT(!cudaGraphExecDestroy(executable) && !cudaGraphDestroy(graph) && !cudaEventDestroy(forked));
  OK(cudaStreamDestroy(second));
  EXPECT(add_to(values.data, 1, 1, second) == cudaErrorInvalidResourceHandle);
}

void copies_in_three_dimensions() {
  cudaPitchedPtr cube;
  OK(cudaMalloc3D(&cube, {8, 2, 2}));
  int values[] = {0, 1, 2, 3, 4, 5, 6, 7}, column[2];
  cudaMemcpy3DParms in{}, out{};
  in.srcPtr = {values, 8, 8, 2}, in.dstPtr = cube, in.extent = {8, 2, 2}, in.kind = cudaMemcpyHostToDevice;
  out.srcPtr = cube, out.srcPos = {4, 1, 0}, out.dstPtr = {column, 4, 4, 1}, out.extent = {4, 1, 2};
  out.kind = cudaMemcpyDeviceToHost;
  OK(cudaMemcpy3DAsync(&in));
  OK(cudaMemcpy3D(&out));
  EXPECT(column[0] == 3 && column[1] == 7);
}

void threads_of_its_own() {
  Ints values({0, 0});
  int statuses[2];
  std::thread first([&] { statuses[0] = add_to(values.data, 1, 1, nullptr); });
  first.join();
  std::thread second([&] { statuses[1] = add_to(values.data + 1, 1, 2, nullptr); });
  second.join();
  EXPECT(!statuses[0] && !statuses[1] && values.are({1, 2}));
}

void overrun_on_a_thread() {
  std::thread([] {
    try {
      overrun_and_throw();
    } catch (const std::exception&) {
    }
  }).join();
}

// The signal arrives while C++ runs, so Python meets it on entering the first launch.
void launch_after_ctrl_c(int* value) {
  EXPECT(!add_to(value, 1, 1, nullptr));
  raise(SIGINT);
  for (int i = 0; i < 10; ++i) add_to(value, 1, 1, nullptr);
}

void copy_too_much() {
  Ints values({1});
  int room[2];
  cudaMemcpy(room, values.data, sizeof room, cudaMemcpyDeviceToHost);
}

int use_cublas() {
  void* handle;
  return cublasCreate_v2(&handle);
}

void use_cublas_or_exit() {
  if (const int status = use_cublas()) printf("%s\n", cublasGetStatusString(status)), exit(3);
}

void throw_one(int which) {
  if (which == 0) throw std::invalid_argument("no such thing");
  if (which == 1) throw std::out_of_range("past the end");
  if (which == 2) throw std::bad_alloc();
  if (which == 3) throw std::logic_error("déjà vu");
  throw 4;
}

struct Mixed {
  long whole;
  double part;
};
struct Large {
  long values[100];
};

// Its arguments fill both kinds of register and spill to the stack, and its result takes one of each.
Mixed sum_of_all(long a, long b, long c, long d, long e, long f, long g, double p, double q, double r,
                 double s, double t, double u, double v, double w, double x, Large large) {
  return {a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + large.values[99],
          p + 2 * q + 3 * r + 4 * s + 5 * t + 6 * u + 7 * v + 8 * w + 9 * x};
}

// Its destructor runs after Python has ended.
void keep_memory_until_exit() {
  static struct Kept {
    void* pointer;
    Kept() { OK(cudaMalloc(&pointer, 4)); }
    ~Kept() { printf("freed with status %d\n", cudaFree(pointer)); }
  } kept;
}

}  // extern "C"
