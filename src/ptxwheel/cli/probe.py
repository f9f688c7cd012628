"""A tiny kernel that `doctor` takes through an assembler and, with a GPU, runs."""

import random
import struct

from ptxwheel import driver
from ptxwheel.assemblers import Assembler, Job
from ptxwheel.assemblers.in_driver import as_refusal
from ptxwheel.errors import DriverError
from ptxwheel.targets import Target

_PTX_VERSION = (6, 0)
_PTX = """\
.version 6.0
.target sm_50
.address_size 64

.visible .entry probe(.param .u64 destination)
{
    .reg .b32 %value;
    .reg .b64 %address;
    ld.param.u64 %address, [destination];
    cvta.to.global.u64 %address, %address;
    mov.u32 %value, VALUE;
    st.global.u32 [%address], %value;
    ret;
}
"""


def try_assembler(assembler: Assembler, arch: Target, device: int | None) -> None:
    """Raise UnusableError if the assembler cannot serve this GPU, and DriverError if its code runs wrong."""
    # A new value each time, or the driver's own cache could hide a JIT compiler that is missing.
    value = random.randrange(1, 2**31)
    job = Job(_PTX_VERSION, arch, device)
    assembler.check(job)
    image = assembler.assemble(job, _PTX.replace("VALUE", str(value)))
    if device is None:
        return
    try:
        module = driver.load_module(image, device)
    except DriverError as error:
        raise as_refusal(error) from None
    memory = driver.Allocation(4, device, 0)
    driver.zero(memory.pointer, 4, device, 0)
    entry = driver.EntryPoint(module, "probe", [0], 8)
    entry.launch(struct.pack("<Q", memory.pointer), (1, 1, 1), (1, 1, 1), 0, 0)
    (written,) = struct.unpack("<I", driver.read(memory.pointer, 4, device))
    if written != value:
        raise DriverError(f"the test kernel wrote {written} and should have written {value}")
