"""What some devices report and should not be trusted with: the one table of them.

The entries on GPUs follow what ggml's Vulkan back end turns off. It also avoids subgroup operations on Intel
and under MoltenVK, and fp16 shuffles on AMD's Windows driver, and our baseline shaders use neither.
"""

from collections.abc import Callable
from enum import Enum

from ptxwheel.vulkan.adapters import DISCRETE, SOFTWARE, Adapter


class Quirk(Enum):
    WRONG_MATRICES = "its cooperative matrices are not used, because its driver gets them wrong"
    SLOW_MATRICES = (
        "its cooperative matrices are slower than the baseline, unless `ptxwheel tune` finds otherwise"
    )
    WRONG_HOST_IMPORT = "host arrays are copied, because its driver gets imports wrong"
    SHORT_LOOPS = "its driver ends a shader's loops after 65,535 steps in all, so long rows are always split"


_TABLE: tuple[tuple[Quirk, Callable[[Adapter], bool]], ...] = (
    # Turing, whose compiler miscompiles attention.
    (Quirk.WRONG_MATRICES, lambda a: a.vendor == "NVIDIA" and a.warps_per_multiprocessor == 32),
    # AMD's own driver reports matrices before RDNA3, which has the first hardware for them.
    (Quirk.WRONG_MATRICES, lambda a: a.driver == "AMD" and not a.has_mixed_dot_product),
    # lavapipe reports them at any vector width, and its compiler crashes on them at 512 bits.
    (Quirk.WRONG_MATRICES, lambda a: a.driver == "lavapipe" and a.subgroup_size != 8),
    # Before Xe2, such as the Arc A770, apart from integrated GPUs on Intel's Windows driver.
    (
        Quirk.SLOW_MATRICES,
        lambda a: (
            a.vendor == "Intel" and a.least_subgroup_size < 16 and (a.kind == DISCRETE or a.driver != "Intel")
        ),
    ),
    (Quirk.SLOW_MATRICES, lambda a: a.kind == SOFTWARE),
    (Quirk.WRONG_HOST_IMPORT, lambda a: a.driver == "MoltenVK"),
    (Quirk.SHORT_LOOPS, lambda a: a.driver == "lavapipe" and a.driver_version >> 22 < 26),
)


def quirks_of(adapter: Adapter) -> frozenset[Quirk]:
    return frozenset(quirk for quirk, applies in _TABLE if applies(adapter))


def imports_host_memory(adapter: Adapter) -> bool:
    return bool(adapter.import_alignment) and Quirk.WRONG_HOST_IMPORT not in quirks_of(adapter)
