// Devices, their contexts and properties, and errors.
#include <atomic>
#include <cctype>
#include <cstring>
#include <string>
#include <vector>

#include "runtime.hpp"

using namespace ptxwheel;

namespace {

constexpr int MOST_DEVICES = 256;

struct ErrorName {
  cudaError_t status;
  const char* name;
};
#define ERROR(name) {name, #name},
constexpr ErrorName ERROR_NAMES[] = {
#include "errors.inc"  // the build lists those of driver_types.h
};

// The words that programs and their tests know.
const char* usual_description(cudaError_t status) {
  switch (status) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidSymbol:
      return "invalid device symbol";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorLaunchOutOfResources:
      return "too many resources requested for launch";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorLaunchFailure:
      return "unspecified launch failure";
    case cudaErrorNotSupported:
      return "operation not supported";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected (`ptxwheel doctor` says why, and PTXWHEEL_DEVICE=cpu needs "
             "none)";
    default:
      return nullptr;
  }
}

// "cudaErrorStreamCaptureImplicit" gives "stream capture implicit".
std::string in_words(const char* name) {
  std::string words;
  for (const char* letter = name + strnlen(name, strlen("cudaError")); *letter; ++letter) {
    if (isupper(*letter) && !words.empty() && islower(letter[-1])) words += ' ';
    words += char(tolower(*letter));
  }
  return words;
}

}  // namespace

// A primary context is retained once and never released, but a reset ends it.
cudaError_t ptxwheel::primary_context(int device, CUcontext* context) {
  static std::atomic<CUcontext> retained[MOST_DEVICES];
  if (device < 0 || device >= MOST_DEVICES) return noted(cudaErrorInvalidDevice);
  unsigned long long id;
  *context = retained[device];
  if (*context && !cuCtxGetId(*context, &id)) return cudaSuccess;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // another thread may be capturing
  TRY(cuThreadExchangeStreamCaptureMode(&mode));
  const CUresult status = cuDevicePrimaryCtxRetain(context, device);
  cuThreadExchangeStreamCaptureMode(&mode);
  if (!status) retained[device] = *context;
  return noted(status);
}

cudaError_t ptxwheel::select_device(int device) {
  CUcontext context;
  TRY(primary_context(device, &context));
  TRY(cuCtxSetCurrent(context));
  thread.device = device;
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaPeekAtLastError() { return thread.last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t status = thread.last_error;
  thread.last_error = cudaSuccess;
  return status;
}

const char* cudaGetErrorName(cudaError_t status) {
  for (const ErrorName& each : ERROR_NAMES)
    if (each.status == status) return each.name;
  return "unrecognized error code";
}

const char* cudaGetErrorString(cudaError_t status) {
  if (status && status == thread.failure_status) return thread.failure;
  if (const char* usual = usual_description(status)) return usual;
  static const auto& descriptions = *[] {
    auto* all = new std::vector<std::string>;
    for (const ErrorName& each : ERROR_NAMES) all->push_back(in_words(each.name));
    return all;
  }();
  for (const ErrorName& each : ERROR_NAMES)
    if (each.status == status) return descriptions[&each - ERROR_NAMES].c_str();
  return "unrecognized error code";
}

// Programs ask this to learn whether there is a GPU, so having none raises nothing in Python.
cudaError_t cudaGetDeviceCount(int* count) {
  static std::atomic<int> known{0};
  if ((*count = known)) return cudaSuccess;
  TRY(ptxwheelPythonDeviceCount(count));
  known = *count;
  return noted(*count ? cudaSuccess : cudaErrorNoDevice);
}

// The current context is all that runtimes share, so torch's device is ours and ours is torch's.
cudaError_t cudaGetDevice(int* device) {
  const CUresult status = cuCtxGetDevice(device);
  if (status != CUDA_ERROR_INVALID_CONTEXT && status != CUDA_ERROR_CONTEXT_IS_DESTROYED) return noted(status);
  *device = thread.device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return select_device(device); }

cudaError_t cudaSetDeviceFlags(unsigned flags) {
  int device;
  TRY(cudaGetDevice(&device));
  return noted(cuDevicePrimaryCtxSetFlags(device, flags & ~cudaDeviceMapHost));  // which is always on
}

cudaError_t cudaDeviceReset() {
  TRY(cudaGetDevice(&thread.device));
  return noted(cuDevicePrimaryCtxReset(thread.device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return noted(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  TRY(cuDeviceGetName(p.name, sizeof p.name, device));
  TRY(cuDeviceTotalMem(&p.totalGlobalMem, device));
  TRY(cuDeviceGetUuid((CUuuid*)&p.uuid, device));
  // An attribute that is newer than the driver stays 0.
  const auto get = [&](auto& field, cudaDeviceAttr attribute) {
    int value;
    if (!cuDeviceGetAttribute(&value, CUdevice_attribute(attribute), device)) field = value;
  };
#define GET(field, attribute) get(p.field, cudaDevAttr##attribute);
#include "properties.inc"
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  return noted(cuDeviceGetPCIBusId(id, size, device));
}
cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* id) {
  return noted(cuDeviceGetByPCIBusId(device, id));
}
cudaError_t cudaDriverGetVersion(int* version) { return noted(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return noted(cuDeviceCanAccessPeer(can, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context;
  TRY(require_context());
  TRY(primary_context(peer, &context));
  return noted(cuCtxEnablePeerAccess(context, flags));
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  CUcontext context;
  TRY(require_context());
  TRY(primary_context(peer, &context));
  return noted(cuCtxDisablePeerAccess(context));
}

// This is how most code finds cuTensorMapEncodeTiled. A driver refuses a version that is newer than itself.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* result) {
  int newest;
  TRY(require_context());
  TRY(cuDriverGetVersion(&newest));
  return noted(cuGetProcAddress(name, function, int(version) < newest ? version : newest, flags,
                                (CUdriverProcAddressQueryResult*)result));
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}

CUresult cuProfilerStart();
CUresult cuProfilerStop();

}  // extern "C"

FORWARD(cudaDeviceSynchronize, (), cuCtxSynchronize())
FORWARD(cudaGetDeviceFlags, (unsigned* flags), cuCtxGetFlags(flags))
FORWARD(cudaDeviceSetLimit, (cudaLimit limit, size_t value), cuCtxSetLimit(CUlimit(limit), value))
FORWARD(cudaDeviceGetLimit, (size_t* value, cudaLimit limit), cuCtxGetLimit(value, CUlimit(limit)))
FORWARD(cudaDeviceSetCacheConfig, (cudaFuncCache config), cuCtxSetCacheConfig(CUfunc_cache(config)))
FORWARD(cudaDeviceGetCacheConfig, (cudaFuncCache * config), cuCtxGetCacheConfig((CUfunc_cache*)config))
FORWARD(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest),
        cuCtxGetStreamPriorityRange(least, greatest))
FORWARD(cudaCtxResetPersistingL2Cache, (), cuCtxResetPersistingL2Cache())
FORWARD(cudaProfilerStart, (), cuProfilerStart())
FORWARD(cudaProfilerStop, (), cuProfilerStop())
