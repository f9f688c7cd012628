// Allocating, copying and setting memory.
#include <cstring>

#include "runtime.hpp"

using namespace ptxwheel;

// The header's versions of these need a driver that is newer than 12.0.
#undef cuMemAdvise
#undef cuMemPrefetchAsync
extern "C" CUresult cuMemAdvise(CUdeviceptr, size_t, CUmem_advise, CUdevice);
extern "C" CUresult cuMemPrefetchAsync(CUdeviceptr, size_t, CUdevice, CUstream);

namespace {

CUdeviceptr on_device(const void* pointer) { return CUdeviceptr(pointer); }

CUdevice device_of(cudaMemLocation location) {
  return location.type == cudaMemLocationTypeDevice ? location.id : CU_DEVICE_CPU;
}

// The driver refuses a size of 0, for which the runtime gives null.
template <class Allocate>
int allocated(void** pointer, size_t bytes, Allocate allocate) {
  if (!pointer) return cudaErrorInvalidValue;
  *pointer = nullptr;
  return bytes ? allocate((CUdeviceptr*)pointer) : CUDA_SUCCESS;
}

int copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (!bytes) return cudaSuccess;
  switch (kind) {
    case cudaMemcpyHostToDevice:
      return cuMemcpyHtoD(on_device(to), from, bytes);
    case cudaMemcpyDeviceToHost:
      return cuMemcpyDtoH(to, on_device(from), bytes);
    case cudaMemcpyDeviceToDevice:
      return cuMemcpyDtoD(on_device(to), on_device(from), bytes);
    case cudaMemcpyHostToHost:
    case cudaMemcpyDefault:
      return cuMemcpy(on_device(to), on_device(from), bytes);
    default:
      return cudaErrorInvalidMemcpyDirection;
  }
}

int copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (!bytes) return cudaSuccess;
  switch (kind) {
    case cudaMemcpyHostToDevice:
      return cuMemcpyHtoDAsync(on_device(to), from, bytes, stream);
    case cudaMemcpyDeviceToHost:
      return cuMemcpyDtoHAsync(to, on_device(from), bytes, stream);
    case cudaMemcpyDeviceToDevice:
      return cuMemcpyDtoDAsync(on_device(to), on_device(from), bytes, stream);
    case cudaMemcpyHostToHost:
    case cudaMemcpyDefault:
      return cuMemcpyAsync(on_device(to), on_device(from), bytes, stream);
    default:
      return cudaErrorInvalidMemcpyDirection;
  }
}

CUmemorytype side_of(cudaMemcpyKind kind, cudaMemcpyKind with_host) {
  if (kind == cudaMemcpyDefault) return CU_MEMORYTYPE_UNIFIED;
  return kind == with_host || kind == cudaMemcpyHostToHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
}

// The fields that the driver's copies in two and in three dimensions share.
template <class Copy>
Copy rows_of(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
             cudaMemcpyKind kind) {
  Copy rows{};
  rows.srcMemoryType = side_of(kind, cudaMemcpyHostToDevice);
  rows.dstMemoryType = side_of(kind, cudaMemcpyDeviceToHost);
  rows.srcHost = from, rows.srcDevice = on_device(from), rows.srcPitch = from_pitch;
  rows.dstHost = to, rows.dstDevice = on_device(to), rows.dstPitch = to_pitch;
  rows.WidthInBytes = width, rows.Height = height;
  return rows;
}

// With no stream, it waits for the copy.
int copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
              cudaMemcpyKind kind, const cudaStream_t* stream) {
  if (unsigned(kind) > cudaMemcpyDefault) return cudaErrorInvalidMemcpyDirection;
  if (!width || !height) return cudaSuccess;
  if (width > to_pitch || width > from_pitch) return cudaErrorInvalidPitchValue;
  const auto rows = rows_of<CUDA_MEMCPY2D>(to, to_pitch, from, from_pitch, width, height, kind);
  return stream ? cuMemcpy2DAsync(&rows, *stream) : cuMemcpy2DUnaligned(&rows);
}

template <class Use>
int with_box(const cudaMemcpy3DParms& given, Use use) {
  if (unsigned(given.kind) > cudaMemcpyDefault) return cudaErrorInvalidMemcpyDirection;
  if (given.srcArray || given.dstArray) return cudaErrorNotSupported;
  auto box = rows_of<CUDA_MEMCPY3D>(given.dstPtr.ptr, given.dstPtr.pitch, given.srcPtr.ptr,
                                    given.srcPtr.pitch, given.extent.width, given.extent.height, given.kind);
  box.srcXInBytes = given.srcPos.x, box.srcY = given.srcPos.y, box.srcZ = given.srcPos.z;
  box.dstXInBytes = given.dstPos.x, box.dstY = given.dstPos.y, box.dstZ = given.dstPos.z;
  box.srcHeight = given.srcPtr.ysize, box.dstHeight = given.dstPtr.ysize, box.Depth = given.extent.depth;
  return use(&box);
}

// A graph belongs to no context, so a node that touches memory is told one.
template <class Add>
int in_this_context(Add add) {
  CUcontext context;
  TRY(cuCtxGetCurrent(&context));
  return add(context);
}

template <class Copy>
int at_symbol(const void* symbol, size_t offset, size_t bytes, Copy copy) {
  size_t size;
  void* address;
  TRY(cudaGetSymbolSize(&size, symbol));
  if (offset > size || bytes > size - offset) return cudaErrorInvalidValue;
  TRY(cudaGetSymbolAddress(&address, symbol));
  return copy((char*)address + offset);
}

int copy_between(void* to, int to_device, const void* from, int from_device, size_t bytes,
                 const cudaStream_t* stream) {
  CUcontext to_context, from_context;
  TRY(primary_context(to_device, &to_context));
  TRY(primary_context(from_device, &from_context));
  if (!bytes) return cudaSuccess;
  return stream ? cuMemcpyPeerAsync(on_device(to), to_context, on_device(from), from_context, bytes, *stream)
                : cuMemcpyPeer(on_device(to), to_context, on_device(from), from_context, bytes);
}

int describe(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  unsigned type = 0, is_managed = 0;
  CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                  CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void* places[] = {&type, &is_managed, &attributes->device, &attributes->devicePointer,
                    &attributes->hostPointer};
  TRY(cuPointerGetAttributes(5, wanted, places, on_device(pointer)));
  attributes->type = is_managed ? cudaMemoryTypeManaged : cudaMemoryType(type);
  if (!type) attributes->device = cudaInvalidDeviceId, attributes->hostPointer = (void*)pointer;
  return cudaSuccess;
}

template <class Driver, class Runtime>
Driver same_bytes(const Runtime& handle) {
  static_assert(sizeof(Driver) == sizeof(Runtime));
  Driver result;
  memcpy(&result, &handle, sizeof result);
  return result;
}

}  // namespace

FORWARD(cudaMalloc, (void** pointer, size_t bytes),
        allocated(pointer, bytes, [&](auto* p) { return cuMemAlloc(p, bytes); }))
FORWARD(cudaMallocManaged, (void** pointer, size_t bytes, unsigned flags),
        allocated(pointer, bytes, [&](auto* p) { return cuMemAllocManaged(p, bytes, flags); }))
FORWARD(cudaMallocPitch, (void** pointer, size_t* pitch, size_t width, size_t height),
        allocated(pointer, (width * height),
                  [&](auto* p) { return cuMemAllocPitch(p, pitch, width, height, 16); }))
FORWARD(cudaMallocAsync, (void** pointer, size_t bytes, cudaStream_t stream),
        allocated(pointer, bytes, [&](auto* p) { return cuMemAllocAsync(p, bytes, stream); }))
FORWARD(cudaMallocFromPoolAsync, (void** pointer, size_t bytes, cudaMemPool_t pool, cudaStream_t stream),
        allocated(pointer, bytes, [&](auto* p) { return cuMemAllocFromPoolAsync(p, bytes, pool, stream); }))
FORWARD(cudaHostAlloc, (void** pointer, size_t bytes, unsigned flags),
        allocated(pointer, bytes, [&](auto*) { return cuMemHostAlloc(pointer, bytes, flags); }))
extern "C" cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return cudaHostAlloc(pointer, bytes, 0);
}
FORWARD(cudaFree, (void* pointer), pointer ? cuMemFree(on_device(pointer)) : CUDA_SUCCESS)
FORWARD(cudaFreeAsync, (void* pointer, cudaStream_t stream),
        pointer ? cuMemFreeAsync(on_device(pointer), stream) : CUDA_SUCCESS)
FORWARD(cudaFreeHost, (void* pointer), pointer ? cuMemFreeHost(pointer) : CUDA_SUCCESS)
FORWARD(cudaHostRegister, (void* pointer, size_t bytes, unsigned flags),
        cuMemHostRegister(pointer, bytes, flags))
FORWARD(cudaHostUnregister, (void* pointer), cuMemHostUnregister(pointer))
FORWARD(cudaHostGetDevicePointer, (void** mapped, void* pointer, unsigned flags),
        cuMemHostGetDevicePointer((CUdeviceptr*)mapped, pointer, flags))
FORWARD(cudaMemGetInfo, (size_t* available, size_t* total), cuMemGetInfo(available, total))
FORWARD(cudaPointerGetAttributes, (cudaPointerAttributes * attributes, const void* pointer),
        describe(attributes, pointer))

FORWARD(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind kind),
        copy(to, from, bytes, kind))
FORWARD(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream),
        copy(to, from, bytes, kind, stream))
FORWARD(cudaMemcpy2D,
        (void* to, size_t to_pitch, const void* from, size_t pitch, size_t width, size_t height,
         cudaMemcpyKind kind),
        copy_rows(to, to_pitch, from, pitch, width, height, kind, nullptr))
FORWARD(cudaMemcpy2DAsync,
        (void* to, size_t to_pitch, const void* from, size_t pitch, size_t width, size_t height,
         cudaMemcpyKind kind, cudaStream_t stream),
        copy_rows(to, to_pitch, from, pitch, width, height, kind, &stream))
FORWARD(cudaMemcpyPeer, (void* to, int to_device, const void* from, int device, size_t bytes),
        copy_between(to, to_device, from, device, bytes, nullptr))
FORWARD(cudaMemcpyPeerAsync,
        (void* to, int to_device, const void* from, int device, size_t bytes, cudaStream_t stream),
        copy_between(to, to_device, from, device, bytes, &stream))
FORWARD(cudaMemcpyToSymbol,
        (const void* symbol, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind),
        at_symbol(symbol, offset, bytes, [&](void* to) { return copy(to, from, bytes, kind); }))
FORWARD(cudaMemcpyFromSymbol,
        (void* to, const void* symbol, size_t bytes, size_t offset, cudaMemcpyKind kind),
        at_symbol(symbol, offset, bytes, [&](void* from) { return copy(to, from, bytes, kind); }))
FORWARD(cudaMemcpyToSymbolAsync,
        (const void* symbol, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind,
         cudaStream_t stream),
        at_symbol(symbol, offset, bytes, [&](void* to) { return copy(to, from, bytes, kind, stream); }))
FORWARD(cudaMemcpyFromSymbolAsync,
        (void* to, const void* symbol, size_t bytes, size_t offset, cudaMemcpyKind kind, cudaStream_t stream),
        at_symbol(symbol, offset, bytes, [&](void* from) { return copy(to, from, bytes, kind, stream); }))

FORWARD(cudaMemset, (void* to, int value, size_t bytes),
        bytes ? cuMemsetD8(on_device(to), value, bytes) : CUDA_SUCCESS)
FORWARD(cudaMemsetAsync, (void* to, int value, size_t bytes, cudaStream_t stream),
        bytes ? cuMemsetD8Async(on_device(to), value, bytes, stream) : CUDA_SUCCESS)
FORWARD(cudaMemset2D, (void* to, size_t pitch, int value, size_t width, size_t height),
        width&& height ? cuMemsetD2D8(on_device(to), pitch, value, width, height) : CUDA_SUCCESS)
FORWARD(cudaMemset2DAsync,
        (void* to, size_t pitch, int value, size_t width, size_t height, cudaStream_t stream),
        width&& height ? cuMemsetD2D8Async(on_device(to), pitch, value, width, height, stream) : CUDA_SUCCESS)

FORWARD(cudaMemAdvise, (const void* pointer, size_t bytes, cudaMemoryAdvise advice, cudaMemLocation location),
        cuMemAdvise(on_device(pointer), bytes, CUmem_advise(advice), device_of(location)))
FORWARD(cudaMemPrefetchAsync,
        (const void* pointer, size_t bytes, cudaMemLocation location, unsigned, cudaStream_t stream),
        cuMemPrefetchAsync(on_device(pointer), bytes, device_of(location), stream))
FORWARD(cudaStreamAttachMemAsync, (cudaStream_t stream, void* pointer, size_t bytes, unsigned flags),
        cuStreamAttachMemAsync(stream, on_device(pointer), bytes, flags))

FORWARD(cudaDeviceGetDefaultMemPool, (cudaMemPool_t * pool, int device),
        cuDeviceGetDefaultMemPool(pool, device))
FORWARD(cudaDeviceGetMemPool, (cudaMemPool_t * pool, int device), cuDeviceGetMemPool(pool, device))
FORWARD(cudaMemPoolCreate, (cudaMemPool_t * pool, const cudaMemPoolProps* properties),
        cuMemPoolCreate(pool, (const CUmemPoolProps*)properties))
FORWARD(cudaMemPoolDestroy, (cudaMemPool_t pool), cuMemPoolDestroy(pool))
FORWARD(cudaMemPoolTrimTo, (cudaMemPool_t pool, size_t bytes), cuMemPoolTrimTo(pool, bytes))
FORWARD(cudaMemPoolSetAttribute, (cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value),
        cuMemPoolSetAttribute(pool, CUmemPool_attribute(attribute), value))
FORWARD(cudaMemPoolGetAttribute, (cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value),
        cuMemPoolGetAttribute(pool, CUmemPool_attribute(attribute), value))

FORWARD(cudaIpcGetMemHandle, (cudaIpcMemHandle_t * handle, void* pointer),
        cuIpcGetMemHandle((CUipcMemHandle*)handle, on_device(pointer)))
FORWARD(cudaIpcOpenMemHandle, (void** pointer, cudaIpcMemHandle_t handle, unsigned flags),
        cuIpcOpenMemHandle((CUdeviceptr*)pointer, same_bytes<CUipcMemHandle>(handle), flags))
FORWARD(cudaIpcCloseMemHandle, (void* pointer), cuIpcCloseMemHandle(on_device(pointer)))

FORWARD(cudaMemcpy3D, (const cudaMemcpy3DParms* given), with_box(*given, cuMemcpy3D))
FORWARD(cudaMemcpy3DAsync, (const cudaMemcpy3DParms* given, cudaStream_t stream),
        with_box(*given, [&](auto* box) { return cuMemcpy3DAsync(box, stream); }))

extern "C" cudaError_t cudaMalloc3D(cudaPitchedPtr* result, cudaExtent extent) {
  *result = {nullptr, 0, extent.width, extent.height};
  return cudaMallocPitch(&result->ptr, &result->pitch, extent.width, extent.height * extent.depth);
}

FORWARD(cudaGraphAddMemcpyNode,
        (cudaGraphNode_t * node, cudaGraph_t graph, const cudaGraphNode_t* after, size_t count,
         const cudaMemcpy3DParms* given),
        in_this_context([&](CUcontext context) {
          return with_box(*given, [&](auto* box) {
            return cuGraphAddMemcpyNode(node, graph, after, count, box, context);
          });
        }))
FORWARD(cudaGraphAddMemsetNode,
        (cudaGraphNode_t * node, cudaGraph_t graph, const cudaGraphNode_t* after, size_t count,
         const cudaMemsetParams* given),
        in_this_context([&](CUcontext context) {
          const auto fill = same_bytes<CUDA_MEMSET_NODE_PARAMS>(*given);
          return cuGraphAddMemsetNode(node, graph, after, count, &fill, context);
        }))

extern "C" cudaError_t cudaGraphAddMemcpyNode1D(cudaGraphNode_t* node, cudaGraph_t graph,
                                                const cudaGraphNode_t* after, size_t count, void* to,
                                                const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpy3DParms row{};
  row.dstPtr = {to, bytes, bytes, 1}, row.srcPtr = {(void*)from, bytes, bytes, 1};
  row.extent = {bytes, 1, 1}, row.kind = kind;
  return cudaGraphAddMemcpyNode(node, graph, after, count, &row);
}
