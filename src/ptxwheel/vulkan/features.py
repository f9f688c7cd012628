"""The features that a shader may need: where Vulkan reports each, and which capability asks for it."""

import ctypes
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ptxwheel.vulkan.structures import U32, structure


class _Group(NamedTuple):
    """One of Vulkan's structures of flags, and the place in it of each flag that we use."""

    number: int
    extension: str
    places: dict[str, int]


# fmt: off
_GROUPS = (
    _Group(1000280000, "VK_KHR_shader_integer_dot_product", {"shaderIntegerDotProduct": 0}),
    _Group(1000269000, "VK_KHR_pipeline_executable_properties", {"pipelineExecutableInfo": 0}),
    _Group(1000260000, "VK_EXT_shader_atomic_float", {"shaderBufferFloat32AtomicAdd": 1}),
    _Group(1000225002, "VK_EXT_subgroup_size_control", {"subgroupSizeControl": 0, "computeFullSubgroups": 1}),
    _Group(1000141000, "VK_KHR_shader_bfloat16",
           {"shaderBFloat16Type": 0, "shaderBFloat16CooperativeMatrix": 2}),
    _Group(1000506000, "VK_KHR_cooperative_matrix", {"cooperativeMatrix": 0}),
    _Group(51, "", {
        "storageBuffer8BitAccess": 2, "uniformAndStorageBuffer8BitAccess": 3, "storagePushConstant8": 4,
        "shaderBufferInt64Atomics": 5, "shaderFloat16": 7, "shaderInt8": 8, "scalarBlockLayout": 31,
        "shaderSubgroupExtendedTypes": 34, "bufferDeviceAddress": 38, "vulkanMemoryModel": 41,
        "vulkanMemoryModelDeviceScope": 42,
    }),
    _Group(49, "", {
        "storageBuffer16BitAccess": 0, "uniformAndStorageBuffer16BitAccess": 1, "storagePushConstant16": 2,
        "variablePointersStorageBuffer": 7, "variablePointers": 8,
    }),
    _Group(1000059000, "", {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}),  # it heads the chain
)

_BY_CAPABILITY = {
    9: "shaderFloat16", 10: "shaderFloat64", 11: "shaderInt64", 12: "shaderBufferInt64Atomics",
    22: "shaderInt16", 39: "shaderInt8", 4433: "storageBuffer16BitAccess",
    4434: "uniformAndStorageBuffer16BitAccess",
    4435: "storagePushConstant16", 4441: "variablePointersStorageBuffer", 4442: "variablePointers",
    4448: "storageBuffer8BitAccess", 4449: "uniformAndStorageBuffer8BitAccess", 4450: "storagePushConstant8",
    5116: "shaderBFloat16Type", 5118: "shaderBFloat16CooperativeMatrix", 5345: "vulkanMemoryModel",
    5346: "vulkanMemoryModelDeviceScope", 5347: "bufferDeviceAddress", 6019: "shaderIntegerDotProduct",
    6022: "cooperativeMatrix", 6033: "shaderBufferFloat32AtomicAdd",
}
# fmt: on

# Each kind of subgroup operation has a bit, in the order of its capability.
_SUBGROUP_OPERATIONS = (
    "Basic",
    "Vote",
    "Arithmetic",
    "Ballot",
    "Shuffle",
    "ShuffleRelative",
    "Clustered",
    "Quad",
)
_BY_CAPABILITY |= {61 + bit: f"subgroup{name}" for bit, name in enumerate(_SUBGROUP_OPERATIONS)}

ESSENTIAL = ("bufferDeviceAddress", "scalarBlockLayout")
EXTENSIONS = tuple(group.extension for group in _GROUPS if group.extension)

_Flags = structure(0, flags=U32 * 64)  # more than the largest has


class Chain:
    """The structures of the features that a device with these extensions can have, with `enabled` on."""

    def __init__(self, extensions: Collection[str], enabled: Collection[str] = ()) -> None:
        self._links: list[tuple[_Group, Any]] = []
        self.head: Any = None
        for group in _GROUPS:
            if not group.extension or group.extension in extensions:
                self.head = _Flags(sType=group.number, pNext=self.head and ctypes.addressof(self.head))
                self._links.append((group, self.head))
                for name, place in group.places.items():
                    self.head.flags[place] = name in enabled

    def names(self) -> set[str]:
        return {
            name for group, link in self._links for name, place in group.places.items() if link.flags[place]
        }


def subgroup_operations(bits: int) -> set[str]:
    return {f"subgroup{name}" for bit, name in enumerate(_SUBGROUP_OPERATIONS) if bits >> bit & 1}


def needed_for(capabilities: Iterable[int]) -> list[str]:
    return [_BY_CAPABILITY[each] for each in capabilities if each in _BY_CAPABILITY]
