"""The two uses of the driver's own JIT compiler. Both need a GPU, and nothing else installed."""

from ptxwheel import driver
from ptxwheel.assemblers.base import Assembler, Job, UnusableError
from ptxwheel.errors import DriverError
from ptxwheel.targets import Target, Version, driver_branch, format_version, oldest_cuda

# These errors concern an image or the JIT compiler, so another assembler may do better. Any other error,
# such as a lack of memory, is passed on to the caller.
_REFUSALS = {
    "CUDA_ERROR_JIT_COMPILATION_DISABLED": (
        "its JIT compiler is switched off",
        "Unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT.",
    ),
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": (
        "its JIT library, libnvidia-ptxjitcompiler, is missing",
        "Reinstall the driver; in a container, add `compute` to NVIDIA_DRIVER_CAPABILITIES.",
    ),
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": ("the PTX is too new for it", "Update the driver."),
    "CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER": ("the code is too new for it", "Update the driver."),
    "CUDA_ERROR_NO_BINARY_FOR_GPU": ("the code does not suit this GPU", ""),
    "CUDA_ERROR_INVALID_IMAGE": ("it cannot read the image", ""),
    "CUDA_ERROR_INVALID_SOURCE": ("it cannot read the image", ""),
    "CUDA_ERROR_INVALID_PTX": ("it cannot compile the PTX", ""),
    "CUDA_ERROR_SHARED_OBJECT_INIT_FAILED": ("it cannot set the module up", ""),
    "CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND": ("a symbol is unresolved", ""),
    "CUDA_ERROR_NOT_SUPPORTED": ("it does not support the request", ""),
    "CUDA_ERROR_INVALID_VALUE": ("it does not accept the request", ""),
    "CUDA_ERROR_UNKNOWN": ("it gives no reason", ""),
}


def as_refusal(error: DriverError) -> Exception:
    """Return an UnusableError if the driver refused an image or a compilation, else the error itself."""
    if error.name not in _REFUSALS:
        return error
    reason, remedy = _REFUSALS[error.name]
    return UnusableError(f"the driver refused, as {reason} ({str(error).rstrip('.')})", remedy)


class _InDriver(Assembler):
    def cuda(self) -> Version:
        try:
            return driver.version()
        except DriverError as error:
            raise UnusableError("it needs an NVIDIA driver") from error

    def _check_release(self, job: Job) -> None:
        if job.device is None:
            raise UnusableError("it needs a GPU")
        # A driver knows its own GPU, so only the PTX can be too new.
        cuda, needed = self.cuda(), oldest_cuda(job.ptx_version, Target(5, 0))
        if cuda < needed:
            branch = driver_branch(needed)
            raise UnusableError(
                f"the driver is from CUDA {format_version(cuda)}, and PTX {format_version(job.ptx_version)} "
                f"needs {format_version(needed)}",
                f"Update the driver to {branch} or later." if branch else "Update the driver.",
            )


class CuLink(_InDriver):
    name = "culink"
    links = True

    def assemble(self, job: Job, ptx: str) -> bytes:
        assert job.device is not None
        try:
            return driver.link(ptx, job.device, job.options)
        except DriverError as error:
            raise as_refusal(error) from None


class DriverJit(_InDriver):
    """Hands over the PTX itself. The code is as fast as from `ptxas`, but only the driver can cache it."""

    name = "driver"
    makes_cubin = False

    def assemble(self, job: Job, ptx: str) -> bytes:
        return ptx.encode()
