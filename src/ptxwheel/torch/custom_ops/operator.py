"""`custom_op`, which turns a function that launches a kernel into a torch operator."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.launch.arguments import writes_are_listed
from ptxwheel.torch import modes
from ptxwheel.torch.custom_ops import compile_cache
from ptxwheel.torch.loaded_kernels import loaded_kernels

Function = Callable[..., Any]


def custom_op(
    name: str,
    *,
    kernel: str,
    package: str | None = None,
    fake: Function | None = None,
    mutates: Iterable[str] = (),
) -> Callable[[Function], "CustomOperator"]:
    """Decorate `function(kernel, x: Tensor, ...) -> Tensor` to make it the operator `name`, "library::name".

    Callers leave out the first parameter. It receives `load_kernel(kernel, package=package)` for the device
    of the first tensor. The other parameters and the result need type annotations.

    fake: takes the same arguments as callers pass, and returns empty tensors shaped like the results.
        A compiler calls it in place of the kernel. A function that returns None needs none.
    mutates: the names of the parameters that the kernel writes to.
    """
    written = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    return lambda function: CustomOperator(name, function, kernel, package, fake, written)


class CustomOperator:
    """What `custom_op` returns. Call it with the function's arguments, less the kernel.

    `operator` is the result of `torch.library.custom_op`, and `kernel(device=None)` gives the loaded kernel.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        kernel: str,
        package: str | None,
        fake: Function | None,
        mutates: Sequence[str],
    ) -> None:
        functools.update_wrapper(self, function)
        self.name, self._function, self._mutates = name, function, mutates
        self.__signature__ = signature = _callers_signature(name, function)
        self._written = [(at, each) for at, each in enumerate(signature.parameters) if each in mutates]
        self._kernels = loaded_kernels(kernel, package)
        self.kernel = self._kernels.on

        def run(*arguments: Any, **options: Any) -> Any:
            return self._run(modes.tensors_among((*arguments, *options.values())), arguments, options)

        run.__signature__ = signature  # type: ignore[attr-defined]
        try:
            self.operator = torch.library.custom_op(name, run, mutates_args=mutates)
        except ValueError as error:
            raise ArgumentError(f"torch cannot make an operator of {name}: {error}") from error
        if fake is None and signature.return_annotation is not None:
            raise ArgumentError(
                f"{name} returns a result, so it needs fake=, a function that gives its shape."
            )
        schema = torch.library.infer_schema(run, mutates_args=mutates)
        definition = schema if fake is None else f"{schema} {compile_cache.source_digest(fake)}"

        def run_fake(*arguments: Any, **options: Any) -> Any:
            compile_cache.add_to_keys(name, definition)
            bound = signature.bind(*arguments, **options)
            bound.apply_defaults()
            return None if fake is None else fake(*bound.args, **bound.kwargs)

        self.operator.register_fake(run_fake)
        if not mutates and signature.return_annotation is not None:
            self.operator.register_autograd(self._refuse_backward, setup_context=_note_input_shapes)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        tensors = modes.tensors_among((*arguments, *options.values()))
        if not modes.needs_operator(tensors):
            return self._run(tensors, arguments, options)
        return self.dispatch(tensors, arguments, options)

    def __reduce__(self) -> str:
        return str(self._function.__qualname__)  # pickled and copied by name, as a function is

    def dispatch(
        self, tensors: Sequence[Tensor], arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        """Call it as an operator. `tensors` are those among the arguments and options."""
        if modes.has_tangent(tensors):
            raise UnsupportedError(f"{self.name} has no forward-mode derivative: use PyTorch's own functions")
        if self._mutates and modes.wants_gradient(tensors):
            raise UnsupportedError(
                f"a tensor requires a gradient, but {self.name} writes in place and has no backward pass: "
                "call it under torch.no_grad() or torch.inference_mode()"
            )
        return self.operator(*arguments, **options)

    def register_backward(self, backward: Function) -> Function:
        """Give the operator a backward pass. Use it as a decorator.

        `backward(gradient, *arguments)` returns the gradients of the leading arguments, in order. With
        several results, `gradient` is a tuple. If `backward` has a parameter `result`, it gets the result.
        A compiler traces it, so it may call only torch's functions and other operators.
        """
        if self._mutates:
            raise UnsupportedError(f"{self.name} writes in place, so torch allows it no backward pass")
        wants_result = "result" in inspect.signature(backward).parameters

        def save(ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
            results = (output if isinstance(output, tuple) else (output,)) if wants_result else ()
            # Autograd notices a later write only to the tensors that it has saved, so lists are opened.
            leaves, ctx.structure = tree_flatten((*inputs, *results))
            tensors = [each if isinstance(each, Tensor) else None for each in leaves]
            ctx.save_for_backward(*tensors)
            ctx.others = [None if isinstance(each, Tensor) else each for each in leaves]
            ctx.input_count, ctx.options = len(inputs), keyword_only_inputs or {}
            if not self.name.startswith("ptxwheel::") and any(map(modes.is_stand_in, tensors)):
                compile_cache.trace_backward_passes_anew()

        def run(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            leaves = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.others, strict=True)]
            values = tree_unflatten(leaves, ctx.structure)
            inputs, results = values[: ctx.input_count], tuple(values[ctx.input_count :])
            options = {**ctx.options, "result": _single(results)} if wants_result else ctx.options
            found = backward(_single(gradients), *inputs, **options)
            return self._one_for_each_input(found, ctx.needs_input_grad)

        self.operator.register_autograd(run, setup_context=save)
        return backward

    def _run(self, tensors: Sequence[Tensor], arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if not tensors:
            raise ArgumentTypeError(f"{self.name} takes torch tensors, and was given none")
        kernel = self._kernels.for_tensor(tensors[0], "the first tensor")
        if self._written:
            given = [
                arguments[at] if at < len(arguments) else options.get(name) for at, name in self._written
            ]
            torch.autograd.graph.increment_version(modes.tensors_among(given))
        token = writes_are_listed.set(True)
        try:
            return self._function(kernel, *arguments, **options)
        finally:
            writes_are_listed.reset(token)

    def _one_for_each_input(self, found: Any, needed: Sequence[Any]) -> tuple[Any, ...]:
        given = found if isinstance(found, tuple) else (found,)
        gradients = (*given, *(None,) * len(needed))[: len(needed)]
        for name, gradient, is_needed in zip(self.__signature__.parameters, gradients, needed, strict=False):
            if gradient is None and is_needed is True:
                raise UnsupportedError(
                    f"the backward pass of {self.name} gives no gradient for {name}: detach it"
                )
        return gradients

    def _refuse_backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        gradient = modes.tensors_among(gradients)[0]

        def refusal(shape: Any) -> Any:
            if isinstance(shape, list):
                return [refusal(each) for each in shape]
            return shape and _no_backward(gradient, *shape, self.name)

        # torch does not pass on the trailing arguments that have their default values.
        return tuple(refusal(ctx.shapes[: len(ctx.needs_input_grad)]))


def _callers_signature(name: str, function: Function) -> inspect.Signature:
    signature = inspect.signature(function, eval_str=True)
    parameters = list(signature.parameters.values())
    if len(parameters) < 2 or parameters[0].annotation is Tensor:
        raise ArgumentError(f"The function of {name} must take the kernel first, and then its tensors.")
    return signature.replace(parameters=parameters[1:])


def _single(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _note_input_shapes(ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
    def shape_if_learned(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            return [shape_if_learned(each) for each in value]
        return (value.shape, value.dtype) if isinstance(value, Tensor) and value.requires_grad else None

    ctx.shapes = [shape_if_learned(each) for each in inputs]


def refused_gradient(gradient: Tensor, of: Tensor, message: str) -> Tensor:
    """Stands for the gradient of a tensor in a traced backward pass, and raises when that pass runs."""
    return _no_backward(gradient, of.shape, of.dtype, message=message)


def _raise_no_backward(
    gradient: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    name: str = "ptxwheel::attention",
    message: str | None = None,
) -> Tensor:
    raise UnsupportedError(
        message
        or f"{name} has no backward pass: call it under torch.no_grad() if no gradient should flow "
        "through it, or train with PyTorch's own functions"
    )


# An operator, so that a compiler can trace the backward pass and only running it fails.
_no_backward = torch.library.custom_op("ptxwheel::no_backward", _raise_no_backward, mutates_args=())
_no_backward.register_fake(lambda gradient, shape, dtype, *_, **__: gradient.new_empty(shape, dtype=dtype))
