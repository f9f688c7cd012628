"""One compiled source on the emulated GPU, launched as the driver would, limits included."""

import ctypes
import threading

from tests.harness import compiler

_machine_is_busy = threading.Lock()


class KernelFault(AssertionError):
    """A launch did what a GPU would refuse, hang on, or get wrong only sometimes."""


class Program:
    def __init__(self, source, defines, constants=()):
        path, kernels, exports = compiler.compile_source(source, defines, constants)
        self._launch = compiler.machine().launch
        self._launch.restype = ctypes.c_char_p
        self._library = ctypes.CDLL(path)
        self.exports = {name: self._integer(f"export_{name}").value for name in exports}
        self.parameter_bytes = {name: self._integer(f"parameter_bytes_{name}").value for name in kernels}

    def launch(self, kernel, parameters, grid, block, shared, regions, constants=None, seed=0, block_step=1):
        """`regions` holds the (begin, end, writable) of all the global memory that the kernel may touch."""
        if len(parameters) != self.parameter_bytes[kernel]:
            raise KernelFault(f"{kernel} takes {self.parameter_bytes[kernel]} bytes, not {len(parameters)}")
        if grid[0] >= 2**31 or grid[1] > 65535 or grid[2] != 1:
            raise KernelFault(f"the grid {grid} is too large")
        if block[0] > 1024 or block[0] % 32 or block[1:] != (1, 1):
            raise KernelFault(f"the block {block} is not a row of whole warps")
        table = (ctypes.c_size_t * 3 * len(regions))(*regions)
        entry = getattr(self._library, f"enter_{kernel}")
        with _machine_is_busy:
            for name, value in (constants or {}).items():
                self._integer(f"constant_{name}").value = value
            sizes = *grid[:2], block_step, block[0], shared
            fault = self._launch(entry, parameters, len(parameters), *sizes, table, len(regions), seed)
        if fault:
            raise KernelFault(f"{kernel}, {fault.decode()}")

    def _integer(self, symbol):
        return ctypes.c_int.in_dll(self._library, symbol)
