"""Every error that ptxwheel raises."""

from collections.abc import Iterable

_LONGEST_LIST = 600  # in characters
_LONGEST_NAME = 200
_NEAREST = 4


def choices(wanted: str, names: Iterable[str]) -> str:
    """A sentence for a name that was not found: all the others, or the nearest few if there are many."""
    known = list(names)
    if len(listed := ", ".join(map(repr, known))) <= _LONGEST_LIST:
        return f"Choose from: {listed}."
    import difflib

    def distance(name: str) -> float:
        """A name may be given without its namespaces and template arguments."""
        forms = (name[:_LONGEST_NAME], name.partition("<")[0].rpartition("::")[2])
        return -sum(difflib.SequenceMatcher(None, wanted, form).ratio() for form in forms)

    nearest = sorted(known, key=distance)[:_NEAREST]
    shown = (repr(name[:_LONGEST_NAME]) + "..." * (len(name) > _LONGEST_NAME) for name in nearest)
    return f"The nearest of {len(known)} are {', '.join(shown)}. `ptxwheel inspect` lists them all."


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

    `kind` is one of the words in docs/finding-bugs.md, such as "race". `block` and `thread` are (x, y, z).
    `line` counts lines of the PTX. `kernel`, `source` ("file:line") and `parameter` are as the author wrote
    them, and the last two are None where they are unknown.
    """

    def __init__(
        self,
        message: str,
        kind: str = "",
        block: tuple[int, ...] = (),
        thread: tuple[int, ...] = (),
        line: int = 0,
        source: str | None = None,
        kernel: str = "",
        parameter: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind, self.block, self.thread, self.line, self.source = kind, block, thread, line, source
        self.kernel, self.parameter = kernel, parameter


class NoDeviceError(DriverError):
    """There is no usable GPU or driver."""
