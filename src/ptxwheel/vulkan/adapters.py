"""Describes this machine's Vulkan devices, and chooses among them."""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptxwheel.errors import DriverError, NoDeviceError
from ptxwheel.vulkan import api, features, structures

Shape = tuple[int, int, int]
"""M, N and K of a product of cooperative matrices."""

DISCRETE, INTEGRATED, VIRTUAL, SOFTWARE = "discrete", "integrated", "virtual", "software"
_KINDS = {1: INTEGRATED, 2: DISCRETE, 4: SOFTWARE}
_VENDORS = {
    0x1002: "AMD",
    0x8086: "Intel",
    0x10DE: "NVIDIA",
    0x106B: "Apple",
    0x5143: "Qualcomm",
    0x13B5: "Arm",
}
_DRIVERS = {1: "AMD", 2: "AMD", 3: "RADV", 5: "Intel", 13: "lavapipe", 14: "MoltenVK", 23: "Dozen"}

_FIRST_GOOD_MOLTENVK = 10300  # it counts in decimal

HOST_IMPORT = "VK_EXT_external_memory_host"
_MATRIX_TYPES = [0, 0, 1, 1]  # fp16 operands and fp32 sums
_SUBGROUP_SCOPE, _COMPUTE_STAGE = 3, 0x20

# Only NVIDIA and AMD say how many multiprocessors they have.
_USUAL_MULTIPROCESSORS = {DISCRETE: 32, INTEGRATED: 8, VIRTUAL: 8, SOFTWARE: os.cpu_count() or 1}


class Adapter(NamedTuple):
    """A physical device, as its driver reports it. `index` is the N of "vulkan:N"."""

    index: int  # type: ignore[assignment]
    handle: int
    name: str
    kind: str
    vendor: str
    version: tuple[int, int]
    driver: str = ""  # one of _DRIVERS, if we know anything about it
    driver_label: str = ""
    driver_version: int = 0
    vendor_id: int = 0
    device_id: int = 0
    cache_uuid: bytes = b""
    extensions: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    multiprocessors: int = 1
    shared_bytes: int = 0
    most_threads: int = 0  # of a workgroup
    largest_workgroup: tuple[int, ...] = ()
    largest_grid: tuple[int, ...] = ()
    largest_allocation: int = 0
    import_alignment: int = 0  # 0 if host memory cannot be imported
    subgroup_size: int = 0
    granted_subgroup_sizes: tuple[int, ...] = ()  # those that a pipeline can insist on
    most_subgroups: int = 0  # of a workgroup, in a pipeline that insists
    least_subgroup_size: int = 0
    matrix_shapes: tuple[Shape, ...] = ()
    # These two only tell generations apart.
    warps_per_multiprocessor: int = 0
    has_mixed_dot_product: bool = False

    def __str__(self) -> str:
        return f"vulkan:{self.index} ({self.name})"

    def unfit_because(self) -> str | None:
        if self.version < api.VERSION:
            return f"it has Vulkan {self.version[0]}.{self.version[1]}, and ptxwheel needs 1.2"
        if self.driver == "MoltenVK" and self.driver_version < _FIRST_GOOD_MOLTENVK:
            return "MoltenVK before 1.3 ignores the specialization constants that size an array"
        missing = [name for name in features.ESSENTIAL if name not in self.features]
        return f"it lacks the Vulkan feature {' and '.join(missing)}" if missing else None


@functools.cache
def all_adapters() -> tuple[Adapter, ...]:
    vulkan = api.instance()
    try:
        handles = vulkan.listed("vkEnumeratePhysicalDevices", ctypes.c_void_p, vulkan.handle)
    except DriverError as error:
        raise NoDeviceError(f"Vulkan finds no device: {error}", error.name) from None
    return tuple(_describe(vulkan, index, handle) for index, handle in enumerate(handles))


def choose(adapters: Sequence[Adapter], index: int | None) -> Adapter:
    """That device, or with None the best real GPU. Raises NoDeviceError."""
    listed = f"Vulkan's devices: {', '.join(map(str, adapters))}." if adapters else "Vulkan finds no device."
    if index is None:
        order = (DISCRETE, INTEGRATED, VIRTUAL)
        if not (gpus := [each for each in adapters if each.kind in order]):
            software = ' A software driver is slow, and is used only if it is named, as in "vulkan:0".'
            raise NoDeviceError(
                f"Vulkan has no GPU here. {listed} {api.INSTALL_ADVICE}{software * bool(adapters)}"
            )
        # Dozen translates to Direct3D, so it comes after a card's own driver.
        chosen = min(gpus, key=lambda g: (bool(g.unfit_because()), order.index(g.kind), g.driver == "Dozen"))
    elif index < len(adapters):
        chosen = adapters[index]
    else:
        raise NoDeviceError(
            f"There is no vulkan:{index}. {listed}" + f" {api.INSTALL_ADVICE}" * (not adapters)
        )
    if reason := chosen.unfit_because():
        raise NoDeviceError(f"{chosen} cannot be used, because {reason}. {api.INSTALL_ADVICE}")
    return chosen


def _describe(vulkan: api.Instance, index: int, handle: int) -> Adapter:
    def query(kind: Any) -> Any:
        part = kind()
        vulkan.run("vkGetPhysicalDeviceProperties2", handle, structures.Properties(pNext=part))
        return part

    def query_extension(extension: str, kind: Any) -> Any:
        return query(kind) if extension in extensions else kind()

    main = structures.Properties()
    vulkan.run(
        "vkGetPhysicalDeviceProperties", handle, ctypes.byref(main, structures.Properties.apiVersion.offset)
    )
    kind, version = (
        _KINDS.get(main.deviceType, VIRTUAL),
        (main.apiVersion >> 22 & 0x7F, main.apiVersion >> 12 & 0x3FF),
    )
    adapter = Adapter(index, handle, _text(main.deviceName), kind, _VENDORS.get(main.vendorID, ""), version)
    if version < api.VERSION:
        return adapter

    offered = vulkan.listed(
        "vkEnumerateDeviceExtensionProperties", structures.ExtensionProperties, handle, None
    )
    extensions = frozenset(each.name.decode() for each in offered)
    chain = features.Chain(extensions)
    vulkan.run("vkGetPhysicalDeviceFeatures2", handle, chain.head)
    supported, core, driver = (
        chain.names(),
        query(structures.Vulkan11Properties),
        query(structures.DriverProperties),
    )
    sizes = query_extension("VK_EXT_subgroup_size_control", structures.SubgroupSizeProperties)
    grants = {
        "subgroupSizeControl",
        "computeFullSubgroups",
    } <= supported and sizes.requiredStages & _COMPUTE_STAGE
    nvidia = query_extension("VK_NV_shader_sm_builtins", structures.NvidiaCoreProperties)
    amd = query_extension("VK_AMD_shader_core_properties2", structures.AmdCoreProperties)
    dot_products = query_extension("VK_KHR_shader_integer_dot_product", structures.DotProductProperties)
    return adapter._replace(
        driver=_DRIVERS.get(driver.driverID, ""),
        driver_label=f"{_text(driver.driverName)} {_text(driver.driverInfo)}".strip(),
        driver_version=main.driverVersion,
        vendor_id=main.vendorID,
        device_id=main.deviceID,
        cache_uuid=bytes(main.pipelineCacheUUID),
        extensions=extensions,
        features=frozenset(supported | features.subgroup_operations(core.subgroupOperations)),
        multiprocessors=nvidia.count or amd.count or _USUAL_MULTIPROCESSORS[kind],
        shared_bytes=main.sharedMemorySize,
        most_threads=main.workGroupInvocations,
        largest_workgroup=tuple(main.workGroupSize),
        largest_grid=tuple(main.workGroupCount),
        largest_allocation=core.maxMemoryAllocationSize,
        import_alignment=query_extension(HOST_IMPORT, structures.HostImportProperties).alignment,
        subgroup_size=core.subgroupSize,
        granted_subgroup_sizes=tuple(
            1 << n for n in range(8) if grants and sizes.least <= 1 << n <= sizes.most
        ),
        most_subgroups=sizes.mostInWorkgroup,
        least_subgroup_size=sizes.least or core.subgroupSize,
        matrix_shapes=_matrix_shapes(vulkan, handle) if "cooperativeMatrix" in supported else (),
        warps_per_multiprocessor=nvidia.warps,
        has_mixed_dot_product=bool(dot_products.packedMixedAccelerated),
    )


def _matrix_shapes(vulkan: api.Instance, handle: int) -> tuple[Shape, ...]:
    offered = vulkan.listed(
        "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", structures.MatrixProperties, handle
    )
    return tuple(
        (each.M, each.N, each.K)
        for each in offered
        if list(each.types) == _MATRIX_TYPES and each.scope == _SUBGROUP_SCOPE and not each.saturates
    )


def _text(name: bytes) -> str:
    return name.decode(errors="replace")
