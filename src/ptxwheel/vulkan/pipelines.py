"""Has the driver compile SPIR-V, with the help of what it saved of an earlier compile."""

import contextlib
import ctypes
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ptxwheel.vulkan import structures
from ptxwheel.vulkan.adapters import Adapter
from ptxwheel.vulkan.context import Context
from ptxwheel.vulkan.structures import array

COMPUTE_STAGE = 0x20
_PUSH_CONSTANT_BYTES = 128
_FULL_SUBGROUPS, _KEEP_STATISTICS = 2, 0x40
_CACHE_HEADER = struct.Struct(
    "<IIII16s"
)  # its size, its version, the vendor, the device and the driver's UUID
_STATISTIC_FORMATS = "<I", "<q", "<Q", "<d"


class Shader(NamedTuple):
    code: bytes
    constants: Mapping[int, int]  # by SpecId
    subgroup_size: int  # 0 leaves it to the driver


class Pipeline(NamedTuple):
    handle: int
    layout: int


def suits(adapter: Adapter, saved: bytes) -> bool:
    """Whether this driver wrote the pipeline cache. A driver need not survive another's."""
    if len(saved) < _CACHE_HEADER.size:
        return False
    size, *identity = _CACHE_HEADER.unpack_from(saved)
    wanted = [1, adapter.vendor_id, adapter.device_id, adapter.cache_uuid]
    return _CACHE_HEADER.size <= size <= len(saved) and identity == wanted


class Compiler:
    def __init__(self, context: Context) -> None:
        self._context = context
        pushed = structures.PushConstantRange(stages=COMPUTE_STAGE, size=_PUSH_CONSTANT_BYTES)
        info = structures.PipelineLayoutCreateInfo(rangeCount=1, pRanges=pushed)
        self._layout = context.create("vkCreatePipelineLayout", info, None)

    def compile(
        self, shader: Shader, entries: Iterable[str], saved: bytes = b"", flags: int = 0
    ) -> tuple[dict[str, Pipeline], bytes]:
        """The pipeline of each entry point, and what to pass as `saved` in the next process."""
        context = self._context
        context.require_usable()
        saved = saved if suits(context.adapter, saved) else b""
        with contextlib.ExitStack() as cleanup:
            info = structures.ShaderModuleCreateInfo(size=len(shader.code), pCode=shader.code)
            module = context.create("vkCreateShaderModule", info, None)
            cleanup.callback(context.run, "vkDestroyShaderModule", module, None)
            info = structures.PipelineCacheCreateInfo(size=len(saved), pData=saved or None)
            cache = context.create("vkCreatePipelineCache", info, None)
            cleanup.callback(context.run, "vkDestroyPipelineCache", cache, None)
            pipelines = {name: self._pipeline(shader, module, name, cache, flags) for name in entries}
            return pipelines, saved or self._contents(cache)

    def statistics(self, shader: Shader, entry: str) -> dict[str, float]:
        """What the driver's compiler reports, such as registers and spills, under its own names."""
        if "pipelineExecutableInfo" not in self._context.adapter.features:
            return {}
        pipeline = self.compile(shader, [entry], flags=_KEEP_STATISTICS)[0][entry]
        try:
            arguments = self._context.handle, structures.ExecutableInfo(handle=pipeline.handle)
            found = self._context.vulkan.listed(
                "vkGetPipelineExecutableStatisticsKHR", structures.Statistic, *arguments
            )
        finally:
            self._context.run("vkDestroyPipeline", pipeline.handle, None)
        return {
            each.name.decode(): struct.unpack_from(
                _STATISTIC_FORMATS[each.format], struct.pack("<Q", each.value)
            )[0]
            for each in found
        }

    def _pipeline(self, shader: Shader, module: int, name: str, cache: int, flags: int) -> Pipeline:
        places = [
            structures.SpecializationEntry(id=number, offset=4 * place, size=4)
            for place, number in enumerate(shader.constants)
        ]
        specialization = structures.SpecializationInfo(
            count=len(places),
            pEntries=array(structures.SpecializationEntry, places),
            size=4 * len(places),
            pData=array(ctypes.c_int32, shader.constants.values()),
        )
        stage = structures.StageCreateInfo(
            pNext=structures.RequiredSubgroupSize(size=shader.subgroup_size)
            if shader.subgroup_size
            else None,
            flags=_FULL_SUBGROUPS if shader.subgroup_size else 0,
            stage=COMPUTE_STAGE,
            module=module,
            pName=name.encode(),
            pSpecialization=specialization,
        )
        info = structures.PipelineCreateInfo(flags=flags, stage=stage, layout=self._layout)
        return Pipeline(self._context.create("vkCreateComputePipelines", cache, 1, info, None), self._layout)

    def _contents(self, cache: int) -> bytes:
        size = ctypes.c_size_t()
        self._context.call("vkGetPipelineCacheData", cache, ctypes.byref(size), None)
        data = ctypes.create_string_buffer(size.value)
        self._context.call("vkGetPipelineCacheData", cache, ctypes.byref(size), data)
        return data.raw[: size.value]
