"""RMSNorm over the last axis of an array: `load_kernel("rmsnorm")(x, weight)`."""

import math

from ptxwheel import ArgumentError, ArgumentTypeError, Kernel, arrays


class RMSNorm(Kernel):
    def __call__(
        self, x: object, weight: object, *, eps: float = 1e-6, add_one: bool = False, stream: object = None
    ) -> object:
        """Returns a new array of `x`'s kind, computed on `stream` or else on `x`'s current stream."""
        with self.scope_for(x, "x", stream) as scope:
            rows, gains = _dense(scope.view(x, "x"), "x"), _dense(scope.view(weight, "weight"), "weight")
            if rows.dtype not in self.modules or gains.dtype != rows.dtype:
                raise ArgumentTypeError(
                    f"x and weight must share one of these types: {', '.join(self.modules)}"
                )
            if not rows.shape or gains.shape != rows.shape[-1:]:
                raise ArgumentError(f"weight's shape {gains.shape} must be the last axis of x's {rows.shape}")

            kernel = self.on(scope.device)
            out = scope.empty(rows.shape, rows.dtype)
            kernel.module(rows.dtype, ADD_ONE=add_one).function("rmsnorm")(
                *(out.pointer, rows.pointer, gains.pointer, rows.shape[-1], eps),
                grid=math.prod(rows.shape[:-1]),
                block=kernel.info(rows.dtype).exports["threads"],
                stream=scope.stream,
            )
            return scope.result(out)


def _dense(view: arrays.ArrayView, name: str) -> arrays.ArrayView:
    axes = zip(view.shape, view.strides, arrays.contiguous_strides(view.shape), strict=True)
    if any(size > 1 and stride != dense for size, stride, dense in axes):
        raise ArgumentError(f"{name} must be contiguous")
    return view
