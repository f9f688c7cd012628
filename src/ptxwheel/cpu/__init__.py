"""The CPU device: it executes PTX on the host's cores, and checks what a GPU would not.

`decoder` reads the text, and the C++ in `core` runs it. docs/cpu-device.md is the manual.
"""

from ptxwheel.cpu.counts import Counts, counting
from ptxwheel.cpu.device import CpuDevice
from ptxwheel.cpu.memory import accessible
from ptxwheel.cpu.settings import strict
from ptxwheel.cpu.suppressions import suppress

__all__ = ["Counts", "CpuDevice", "accessible", "counting", "strict", "suppress"]
