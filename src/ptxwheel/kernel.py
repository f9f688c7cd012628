"""The oldest pickles of a kernel name `ptxwheel.kernel.load_kernel`."""

from ptxwheel.loader.kernel import load_kernel

__all__ = ["load_kernel"]
