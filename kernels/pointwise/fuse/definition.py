"""`autotune.fuse`, and the two ops that it declares for a function."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

import autotune
from autotune import TensorSpec, Workload

from .. import routes
from ..activations import ACTIVATIONS
from ..arguments import cost, output
from ..definition import reduced, templates
from ..formula.derivatives import gradients
from ..formula.steps import Formula
from ..formula.values import Value
from ..layout import broadcast_shape
from ..problem import FormulaOf, always
from ..varying import varied
from .reference import by_autograd, by_formula
from .tracing import Trace, gradient_formula, trace

_MANY_VERSIONS = 8


def fuse(function: Callable[..., Tensor] | None = None, /, *, name: str | None = None) -> Callable[..., Any]:
    """Make a pointwise function one tuned kernel, with one more for its backward. It also serves as a decorator.

    Arguments that are annotated as numbers, or default to one, are given to the kernel at run time. `name` is its name
    in manifests: by default the function's, or `fused_` and the function's where a built-in op has that.

    >>> hard_swish = fuse(lambda x: x * torch.clamp(x + 3, 0, 6) / 6, name="hard_swish")
    """
    if function is None:
        return partial(fuse, name=name)
    if not callable(function):
        raise autotune.ArgumentError(f"fuse needs a function, not {function!r}")
    title = getattr(function, "__name__", type(function).__name__)
    traced = trace(function, title)
    if name is None:
        if inspect.isfunction(function) and title.isidentifier() and title.isascii():
            # An activation is what people fuse most, and their manifests and winners go by its plain name.
            name = f"fused_{title}" if title in autotune.ops.__all__ and title not in ACTIVATIONS else title
        else:
            name = f"fused_{traced.variant[:8]}"
    return _Fused(function, name, traced).op


class _Fused:
    """A function's two ops, for the constants that it had when it was traced.

    If a constant changes, the function gets another `_Fused`, and the op that the user holds passes its calls on.
    """

    def __init__(self, function: Callable[..., Tensor], name: str, traced: Trace) -> None:
        self.function, self.name, self.traced = function, name, traced
        self.module = getattr(function, "__module__", None) or "__main__"
        self.parameters = list(traced.signature.parameters.values())
        self.used = (*traced.formula.tensors, *traced.formula.scalars)  # the arguments that the result depends on
        self.tensors = [each.name for each in self.parameters if each.annotation == "Tensor"]
        smooth = gradients(traced.result, Value("tensor", "grad_out"), self.tensors)
        self.differentiable = [name for name in self.tensors if name in smooth]
        self.versions = {traced.variant: self}
        self.latest = self
        self.backward_op = self._declare_backward() if self.differentiable else None
        self.op = self._declare_forward()

    def _declare_forward(self) -> Callable[..., Any]:
        function, formula = self.function, self.traced.formula
        saved = [Parameter(name, Parameter.KEYWORD_ONLY) for name in ("grad_out", "needs", *self.used)]

        def reference(*arguments: Tensor | float, **named: Tensor | float) -> Tensor:
            return function(*arguments, **named)

        reference.__doc__ = function.__doc__
        return self._declare(
            _signed(reference, self.name, self.module, self.parameters),
            always(formula),
            ["out"],
            validate=partial(_validate, formula),
            backward=_signed(lambda **arguments: self._backward(**arguments), "backward", __name__, saved),
            pure_backward=True,
            route=_signed(lambda **arguments: self._route(arguments), "route", __name__, self.parameters),
        )

    def _declare_backward(self) -> Callable[..., Any]:
        """One kernel gives the gradients of all the tensors that `wanted` names."""
        traced, names = self.traced, self.differentiable
        parameters = [
            Parameter("grad_out", Parameter.POSITIONAL_OR_KEYWORD, annotation="Tensor"),
            *(each for each in self.parameters if each.name in self.used),
            Parameter("wanted", Parameter.KEYWORD_ONLY, default=" ".join(names), annotation="str"),
        ]
        reference = by_autograd(self.function, traced, names)
        reference.__doc__ = f"The gradients of {self.name}'s inputs, before they are summed over what was broadcast."
        return self._declare(
            _signed(reference, f"{self.name}_backward", self.module, parameters),
            partial(_wanted_gradients, traced),
            [f"grad_{name}" for name in names],
            autocast="keep",
            validate=partial(_validate_backward, traced.formula, names),
            baseline=by_formula(traced, names),
        )

    def _declare(
        self, reference: Callable[..., object], formula_of: FormulaOf, outputs: Sequence[str], **options: Any
    ) -> Callable[..., Any]:
        taken = inspect.signature(reference).parameters
        return autotune.op(
            *templates(formula_of),
            scalars=[each.name for each in self.parameters if each.name in taken and each.name not in self.tensors],
            outputs={name: partial(output, formula_of, name) for name in outputs},
            zeros_if_empty=True,
            reference_dtype=torch.float32,
            cost=partial(cost, formula_of),
            varies=None if "varies" in taken else partial(varied, formula_of),  # that is a key of its manifest rows
            torch_if_compiled=True,
            variant=self.traced.variant,
            **options,
        )(reference)

    def _backward(self, grad_out: Tensor, needs: set[str], **arguments: Tensor) -> dict[str, Tensor | None]:
        wanted = [name for name in self.differentiable if name in needs]
        found: dict[str, Tensor | None] = dict.fromkeys(self.tensors)
        if wanted and self.backward_op is not None:
            results = self.backward_op(grad_out, **arguments, wanted=" ".join(wanted))
            by_name = dict(zip(self.differentiable, results if isinstance(results, tuple) else [results], strict=True))
            found |= {name: reduced(by_name[name], arguments[name].shape) for name in wanted}
        return found

    def _route(self, arguments: dict[str, Any]) -> routes.Route:
        if any(isinstance(each, Value) for each in arguments.values()):  # another fused function is being traced
            return self.function, arguments
        if not self.latest.traced.is_current():
            if torch.compiler.is_compiling():  # which cannot define an op, and fuses the function itself
                return self.function, arguments
            self._trace_again()
        if self.latest is not self:
            return self.latest.op, arguments
        numbers = [name for name in self.tensors if isinstance(arguments[name], int | float)]
        tensors = [each for each in arguments.values() if isinstance(each, Tensor)] if numbers else []
        if not tensors:
            return None
        return self.op, arguments | {name: routes.as_tensor(arguments[name], tensors) for name in numbers}

    def _trace_again(self) -> None:
        traced = trace(self.function, self.name)
        if (variant := traced.variant) not in self.versions:
            self.versions[variant] = _Fused(self.function, self.name, traced)
            self.versions[variant].versions = self.versions
            if len(self.versions) == _MANY_VERSIONS:
                advice = "pass a number that keeps changing as an argument"
                warnings.warn(
                    f"{self.name} builds kernels for each value of its constants; {advice}", autotune.AutotuneWarning, 5
                )
        current = self.versions[variant]
        current.traced = traced
        for each in self.versions.values():
            each.latest = current


def _signed(function: Any, name: str, module: str, parameters: Sequence[Parameter]) -> Callable[..., object]:
    """An op reads its arguments from its reference's signature, and gives a callback what its signature names."""
    function.__signature__ = inspect.Signature(sorted(parameters, key=lambda each: each.kind))
    function.__name__, function.__qualname__, function.__module__ = name, name, module
    return function


def _wanted_gradients(traced: Trace, workload: Workload) -> Formula:
    return gradient_formula(traced, workload.statics["wanted"])


def _inputs(formula: Formula, workload: Workload) -> Mapping[str, TensorSpec]:
    return {name: workload.present[name] for name in formula.tensors}


def _validate(formula: Formula, workload: Workload) -> None:
    broadcast_shape(_inputs(formula, workload))


def _validate_backward(
    formula: Formula, names: Sequence[str], workload: Workload, grad_out: TensorSpec, wanted: str
) -> None:
    if not wanted.split() or not set(wanted.split()) <= set(names):
        raise autotune.ArgumentError(f"wanted must name one or more of {' '.join(names)}, not {wanted!r}")
    if grad_out.shape != (shape := broadcast_shape(_inputs(formula, workload))):
        raise autotune.ArgumentError(f"grad_out must have the result's shape {list(shape)}")
