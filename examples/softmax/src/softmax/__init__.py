"""Softmax over the last axis of a NumPy array: `load_kernel("softmax", device="vulkan")(x)`."""

import numpy as np

from ptxwheel import ArgumentError, ArgumentTypeError, Kernel

_MOST_WORKGROUPS = 65535  # that every device allows on an axis


class Softmax(Kernel):
    def __call__(self, x: np.ndarray, *, log: bool = False) -> np.ndarray:
        if x.dtype.name not in self.modules:
            raise ArgumentTypeError(f"x must have one of these types: {', '.join(self.modules)}")
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ArgumentError(f"x's last axis must have an element, and its shape is {x.shape}")
        x = np.ascontiguousarray(x)
        y, rows = np.empty_like(x), x.size // x.shape[-1]
        shader = self.module(x.dtype.name, LOG=log).function("softmax")
        shader(y, x, rows, x.shape[-1], grid=min(rows, _MOST_WORKGROUPS))
        return y
