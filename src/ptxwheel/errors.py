"""Every error that ptxwheel raises."""


class Error(Exception):
    """The base of all ptxwheel errors."""


class ArgumentError(Error, ValueError):
    """An argument has the right type and a wrong value, shape or device."""


class ArgumentTypeError(Error, TypeError):
    """An argument has a wrong type or element type."""


class UnsupportedError(Error, NotImplementedError):
    """A valid request that ptxwheel does not implement, or that the device lacks the feature for."""


class KernelNotFoundError(Error, LookupError):
    """No installed package, or more than one, has a kernel of that name."""


class TargetError(Error, ValueError):
    """A target is misspelt, or none that was shipped can run on the device."""


class BundleError(Error):
    """A kernel's PTX bundle is damaged, stale, too new, too large or unreadable."""


class AssemblyError(Error):
    """No assembler could turn a module's PTX into machine code."""


class DriverError(Error):
    """The CUDA driver refused a call. `name` is its error code, such as "CUDA_ERROR_INVALID_PTX"."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class KernelFault(Error):
    """A kernel on the CPU device did what a GPU would refuse, hang on, or get wrong only sometimes.

    `kind` is one of the words in docs/cpu-device.md, such as "race". `block` and `thread` are (x, y, z).
    `line` counts lines of the PTX, and `source` is "file:line" where the PTX has line information.
    """

    def __init__(
        self,
        message: str,
        kind: str = "",
        block: tuple[int, ...] = (),
        thread: tuple[int, ...] = (),
        line: int = 0,
        source: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind, self.block, self.thread, self.line, self.source = kind, block, thread, line, source


class NoDeviceError(DriverError):
    """There is no usable GPU or driver."""
