"""The two ops that `autotune.fuse` declares for a function."""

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

from ..pointwise import routes
from ..pointwise.arguments import cost, output
from ..pointwise.definition import reduced, templates
from ..pointwise.formula.derivatives import gradients
from ..pointwise.formula.steps import Formula
from ..pointwise.formula.values import Value
from ..pointwise.layout import broadcast_shape
from ..pointwise.problem import FormulaOf, always
from ..pointwise.varying import varied
from .reference import by_autograd, by_formula
from .tracing import Trace, gradient_formula, trace

_MANY_VERSIONS = 8


class Fused:
    """A function's two ops, for the constants that it had when it was traced.

    If a constant changes, the function gets another `Fused`, and the op that the user holds passes its calls on.
    """

    def __init__(
        self, function: Callable[..., Tensor], name: str, traced: Trace, declare: Callable[[Trace], Fused]
    ) -> None:
        self.function, self.name, self.traced, self._declare_again = function, name, traced, declare
        self.module = _module_of(function)
        self.parameters = list(traced.signature.parameters.values())
        self.tensors = _tensors_of(traced)
        self.versions = {traced.variant: self}
        self.latest = self
        self.op = self._declare_ops()

    def _declare_ops(self) -> Callable[..., Any]:
        """Gives the forward one."""
        function, formula = self.function, self.traced.formula
        backward = Backward(function, self.name, self.traced)
        saved = [Parameter(name, Parameter.KEYWORD_ONLY) for name in ("grad_out", "needs", *backward.used)]

        def reference(*arguments: Tensor | float, **named: Tensor | float) -> Tensor:
            return function(*arguments, **named)

        reference.__doc__ = function.__doc__
        return _declare(
            self.traced,
            signed(reference, self.name, self.module, self.parameters),
            always(formula),
            ["out"],
            validate=partial(_validate, formula),
            backward=signed(lambda **arguments: backward(**arguments), "backward", __name__, saved),
            pure_backward=True,
            route=signed(lambda **arguments: self._route(arguments), "route", __name__, self.parameters),
        )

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
            self.versions[variant] = self._declare_again(traced)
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


class Backward:
    """A pointwise function's backward pass. One kernel gives the gradients of all the tensors that `wanted` names."""

    def __init__(self, function: Callable[..., Any], name: str, traced: Trace) -> None:
        self.used = (*traced.formula.tensors, *traced.formula.scalars)  # the arguments that the result depends on
        self.tensors = _tensors_of(traced)
        smooth = gradients(traced.result, Value("tensor", "grad_out"), self.tensors)
        self.differentiable = [each for each in self.tensors if each in smooth]
        self.op = self._declare_op(function, name, traced) if self.differentiable else None

    def _declare_op(self, function: Callable[..., Tensor], name: str, traced: Trace) -> Callable[..., Any]:
        names = self.differentiable
        parameters = [
            Parameter("grad_out", Parameter.POSITIONAL_OR_KEYWORD, annotation="Tensor"),
            *(each for each in traced.signature.parameters.values() if each.name in self.used),
            Parameter("wanted", Parameter.KEYWORD_ONLY, default=" ".join(names), annotation="str"),
        ]
        reference = by_autograd(function, traced, names)
        reference.__doc__ = f"The gradients of {name}'s inputs, before they are summed over what was broadcast."
        return _declare(
            traced,
            signed(reference, f"{name}_backward", _module_of(function), parameters),
            partial(_wanted_gradients, traced),
            [f"grad_{each}" for each in names],
            autocast="keep",
            validate=partial(_validate_backward, traced.formula, names),
            baseline=by_formula(traced, names),
        )

    def __call__(self, /, grad_out: Tensor, needs: set[str], **arguments: Tensor) -> dict[str, Tensor | None]:
        wanted = [name for name in self.differentiable if name in needs]
        found: dict[str, Tensor | None] = dict.fromkeys(self.tensors)
        if wanted and self.op is not None:
            results = self.op(grad_out, **arguments, wanted=" ".join(wanted))
            by_name = dict(zip(self.differentiable, results if isinstance(results, tuple) else [results], strict=True))
            found |= {name: reduced(by_name[name], arguments[name].shape) for name in wanted}
        return found


def _declare(
    traced: Trace, reference: Callable[..., object], formula_of: FormulaOf, outputs: Sequence[str], **options: Any
) -> Callable[..., Any]:
    taken = inspect.signature(reference).parameters
    return autotune.op(
        *templates(formula_of),
        scalars=[name for name in traced.signature.parameters if name in taken and name not in _tensors_of(traced)],
        outputs={name: partial(output, formula_of, name) for name in outputs},
        zeros_if_empty=True,
        reference_dtype=torch.float32,
        cost=partial(cost, formula_of),
        varies=None if "varies" in taken else partial(varied, formula_of),  # that is a key of its manifest rows
        torch_if_compiled=True,
        variant=traced.variant,
        **options,
    )(reference)


def _module_of(function: object) -> str:
    return getattr(function, "__module__", None) or "__main__"


def _tensors_of(traced: Trace) -> list[str]:
    return [name for name, each in traced.signature.parameters.items() if each.annotation == "Tensor"]


def signed(function: Any, name: str, module: str, parameters: Sequence[Parameter]) -> Callable[..., Any]:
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
