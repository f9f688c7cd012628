"""The Vulkan structures that ptxwheel uses. A field that it never touches is part of a gap."""

import ctypes
from ctypes import c_char, c_float, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

U32, U64, SIZE, HANDLE, POINTER, TEXT = c_uint32, c_uint64, c_size_t, c_uint64, c_void_p, c_char * 256


class Structure(ctypes.Structure):
    """A pointer field takes a ctypes object or bytes, and keeps it alive."""

    TYPE: int | None = None

    def __init__(self, **values: Any) -> None:
        self._kept = []
        if self.TYPE is not None:
            self.sType = self.TYPE
        for name, value in values.items():
            if isinstance(value, bytes):
                value = ctypes.create_string_buffer(value)
            self._kept.append(value)
            if isinstance(value, ctypes.Array | ctypes.Structure) and name.startswith("p"):
                value = ctypes.addressof(value)
            setattr(self, name, value)

    @property
    def _as_parameter_(self) -> Any:
        return ctypes.byref(self)


def structure(number: int | None, **fields: Any) -> Any:
    """`number` is its VkStructureType. With one, it starts with `sType` and `pNext`."""
    head = {} if number is None else {"sType": U32, "pNext": POINTER}
    return type("Structure", (Structure,), {"TYPE": number, "_fields_": list((head | fields).items())})


def array(kind: Any, values: Any) -> Any:
    return (kind * len(values))(*values)


def _gap(size: int) -> Any:
    return c_uint8 * size


# fmt: off
ApplicationInfo = structure(0, pApplicationName=POINTER, applicationVersion=U32, pEngineName=POINTER,
                            engineVersion=U32, apiVersion=U32)
InstanceCreateInfo = structure(1, flags=U32, pApplicationInfo=POINTER, layerCount=U32, ppLayerNames=POINTER,
                               extensionCount=U32, ppExtensionNames=POINTER)
ExtensionProperties = structure(None, name=TEXT, version=U32)

Properties = structure(1000059001, apiVersion=U32, driverVersion=U32, vendorID=U32, deviceID=U32,
                       deviceType=U32, deviceName=TEXT, pipelineCacheUUID=c_uint8 * 16, gap=_gap(220),
                       sharedMemorySize=U32, workGroupCount=U32 * 3, workGroupInvocations=U32,
                       workGroupSize=U32 * 3, rest=_gap(280))
Vulkan11Properties = structure(50, deviceUUID=c_uint8 * 16, gap=_gap(32), subgroupSize=U32,
                               subgroupStages=U32, subgroupOperations=U32, more=_gap(28),
                               maxMemoryAllocationSize=U64)
DriverProperties = structure(1000196000, driverID=U32, driverName=TEXT, driverInfo=TEXT, conformance=U32)
SubgroupSizeProperties = structure(1000225000, least=U32, most=U32, mostInWorkgroup=U32, requiredStages=U32)
HostImportProperties = structure(1000178002, alignment=U64)
NvidiaCoreProperties = structure(1000154001, count=U32, warps=U32)
AmdCoreProperties = structure(1000227000, features=U32, count=U32)
DotProductProperties = structure(1000280001, gap=_gap(20), packedMixedAccelerated=U32, rest=_gap(96))
MatrixProperties = structure(1000506001, M=U32, N=U32, K=U32, types=U32 * 4, saturates=U32, scope=U32)
QueueFamily = structure(None, flags=U32, rest=_gap(20))
MemoryType = structure(None, flags=U32, heap=U32)
MemoryProperties = structure(None, typeCount=U32, types=MemoryType * 32, heapCount=U32, heaps=U64 * 32)

QueueCreateInfo = structure(2, flags=U32, family=U32, count=U32, pPriorities=POINTER)
DeviceCreateInfo = structure(3, flags=U32, queueInfoCount=U32, pQueueInfos=POINTER, layerCount=U32,
                             ppLayerNames=POINTER, extensionCount=U32, ppExtensionNames=POINTER,
                             pFeatures=POINTER)

BufferCreateInfo = structure(12, flags=U32, size=U64, usage=U32, sharingMode=U32, familyCount=U32,
                             pFamilies=POINTER)
ExternalBufferInfo = structure(1000072000, handleTypes=U32)
MemoryRequirements = structure(None, size=U64, alignment=U64, typeBits=U32)
AllocateInfo = structure(5, size=U64, typeIndex=U32)
AllocateFlagsInfo = structure(1000060000, flags=U32, deviceMask=U32)
HostImportInfo = structure(1000178000, handleType=U32, pHost=POINTER)
HostPointerProperties = structure(1000178001, typeBits=U32)
BufferAddressInfo = structure(1000244001, buffer=HANDLE)

ShaderModuleCreateInfo = structure(16, flags=U32, size=SIZE, pCode=POINTER)
PipelineCacheCreateInfo = structure(17, flags=U32, size=SIZE, pData=POINTER)
PushConstantRange = structure(None, stages=U32, offset=U32, size=U32)
PipelineLayoutCreateInfo = structure(30, flags=U32, setCount=U32, pSets=POINTER, rangeCount=U32,
                                     pRanges=POINTER)
SpecializationEntry = structure(None, id=U32, offset=U32, size=SIZE)
SpecializationInfo = structure(None, count=U32, pEntries=POINTER, size=SIZE, pData=POINTER)
RequiredSubgroupSize = structure(1000225001, size=U32)
StageCreateInfo = structure(18, flags=U32, stage=U32, module=HANDLE, pName=POINTER, pSpecialization=POINTER)
PipelineCreateInfo = structure(29, flags=U32, stage=StageCreateInfo, layout=HANDLE, base=HANDLE,
                               baseIndex=U32)
ExecutableInfo = structure(1000269003, handle=HANDLE, index=U32)
Statistic = structure(1000269004, name=TEXT, description=TEXT, format=U32, value=U64)

CommandPoolCreateInfo = structure(39, flags=U32, family=U32)
CommandBufferAllocateInfo = structure(40, commandPool=HANDLE, level=U32, count=U32)
CommandBufferBeginInfo = structure(42, flags=U32, pInheritance=POINTER)
FenceCreateInfo = structure(8, flags=U32)
MemoryBarrier = structure(46, sourceAccess=U32, targetAccess=U32)
SubmitInfo = structure(4, waitCount=U32, pWaits=POINTER, pStages=POINTER, count=U32, pCommandBuffers=POINTER,
                       signalCount=U32, pSignals=POINTER)
# fmt: on

QUEUE_PRIORITY = array(c_float, [1.0])
