"""`autotune.fuse`."""

from __future__ import annotations

import hashlib
import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import autotune

from . import routes, templates
from .derivatives import gradients
from .formula import Formula
from .interpreter import interpreter
from .layout import broadcast_shape
from .sums import reduced
from .tracing import Trace, trace
from .values import Value

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_MANY_VERSIONS = 8


def fuse(function: Callable[..., Tensor] | None = None, /, *, name: str | None = None) -> Any:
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
        usable = inspect.isfunction(function) and title.isidentifier() and title.isascii()
        name = (
            f"fused_{_variant(traced)[:8]}"
            if not usable
            else f"fused_{title}"
            if title in autotune.ops.__all__
            else title
        )
    return _Fused(function, name, traced).op


def _variant(traced: Trace) -> str:
    return hashlib.sha256(repr(traced.formula.to_json()).encode()).hexdigest()[:24]


def _signed(function: Any, name: str, module: str, parameters: list[inspect.Parameter]) -> Any:
    """An op's callbacks get what their signatures name."""
    function.__signature__ = inspect.Signature(sorted(parameters, key=lambda each: each.kind))
    function.__name__, function.__qualname__, function.__module__ = name, name, module
    return function


@cache
def _gradient_formula(traced: Trace, wanted: str) -> Formula:
    found = gradients(traced.result, Value("tensor", "grad_out"), wanted.split())
    return Formula.of({f"grad_{name}": found[name] for name in sorted(found)})


class _Fused:
    """A function's two ops, for the constants that it had when it was traced."""

    def __init__(self, function: Callable[..., Tensor], name: str, traced: Trace) -> None:
        self.function, self.name, self.traced = function, name, traced
        self.module = getattr(function, "__module__", None) or "__main__"
        self.parameters = list(traced.signature.parameters.values())
        self.tensors = [each.name for each in self.parameters if each.annotation == "Tensor"]
        self.scalars = [each.name for each in self.parameters if each.annotation != "Tensor"]
        smooth = gradients(traced.result, Value("tensor", "grad_out"), self.tensors)
        self.differentiable = [name for name in self.tensors if name in smooth]
        self.versions = {_variant(traced): self}
        self.latest = self
        self.backward_op = self._define_backward() if self.differentiable else None
        self.op = self._define_forward()

    def _define(self, formula_of: Any, outputs: list[str], reference: Any, **options: Any) -> Any:
        return autotune.op(
            *templates.templates(formula_of),
            scalars=[name for name in self.scalars if name in reference.__signature__.parameters],
            outputs={name: partial(templates.output, formula_of, name) for name in outputs},
            zeros_if_empty=True,
            reference_dtype=torch.float32,
            cost=partial(templates.cost, formula_of),
            variant=_variant(self.traced),
            **options,
        )(reference)

    def _define_forward(self) -> Any:
        function, formula = self.function, self.traced.formula
        used = [inspect.Parameter(name, _KEYWORD) for name in (*formula.tensors, *formula.scalars)]
        asked = [inspect.Parameter(name, _KEYWORD) for name in ("grad_out", "needs")]

        def reference(*arguments: Any, **named: Any) -> Tensor:
            return function(*arguments, **named)

        reference.__doc__ = function.__doc__
        return self._define(
            templates.always(formula),
            ["out"],
            _signed(reference, self.name, self.module, self.parameters),
            validate=partial(_validate, formula),
            backward=_signed(lambda **arguments: self._backward(**arguments), "backward", __name__, asked + used),
            route=_signed(lambda **arguments: self._route(arguments), "route", __name__, self.parameters),
        )

    def _define_backward(self) -> Any:
        function, traced, names = self.function, self.traced, self.differentiable
        formula = traced.formula
        runs = {}

        def reference(grad_out: Tensor, wanted: str, **arguments: Any) -> tuple[Tensor | None, ...]:
            leaves = {name: _leaf(arguments[name], grad_out) for name in wanted.split()}
            with torch.enable_grad():
                result = function(**unused | arguments | leaves)
            found = dict(zip(leaves, torch.autograd.grad(result, list(leaves.values()), grad_out), strict=True))
            return tuple(map(found.get, names))

        def baseline(*, wanted: str, **arguments: Any) -> tuple[Tensor | None, ...]:
            if wanted not in runs:
                runs[wanted] = interpreter(_gradient_formula(traced, wanted))
            found = runs[wanted](arguments)
            return tuple(found.get(f"grad_{name}") for name in names)

        everything = " ".join(names)
        runs[everything] = interpreter(_gradient_formula(traced, everything))
        used = [each for each in self.parameters if each.name in (*formula.tensors, *formula.scalars)]
        unused = {each.name: 1 if each.name in self.scalars else torch.ones(()) for each in self.parameters}
        parameters = [
            inspect.Parameter("grad_out", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation="Tensor"),
            *used,
            inspect.Parameter("wanted", _KEYWORD, default=everything, annotation="str"),
        ]
        reference.__doc__ = f"The gradients of {self.name}'s inputs, before they are summed over what was broadcast."
        return self._define(
            partial(_wanted_gradients, traced),
            [f"grad_{name}" for name in names],
            _signed(reference, f"{self.name}_backward", self.module, parameters),
            autocast="keep",
            validate=partial(_validate_backward, formula, names),
            baseline=baseline,
        )

    def _backward(self, grad_out: Tensor, needs: set[str], **arguments: Any) -> dict[str, Tensor | None]:
        wanted = [name for name in self.differentiable if name in needs]
        found: dict[str, Tensor | None] = dict.fromkeys(self.tensors)
        if wanted and self.backward_op is not None:
            results = self.backward_op(grad_out, **arguments, wanted=" ".join(wanted))
            by_name = dict(zip(self.differentiable, results if isinstance(results, tuple) else [results], strict=True))
            found |= {name: reduced(by_name[name], arguments[name].shape) for name in wanted}
        return found

    def _route(self, arguments: dict[str, Any]) -> routes.Route:
        if any(isinstance(each, Value) for each in arguments.values()):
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
        if (variant := _variant(traced)) not in self.versions:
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


def _wanted_gradients(traced: Trace, workload: Any) -> Formula:
    return _gradient_formula(traced, workload.statics["wanted"])


def _leaf(value: Tensor, grad_out: Tensor) -> Tensor:
    return value.detach().to(grad_out.dtype).expand(grad_out.shape).requires_grad_()


def _inputs(formula: Formula, workload: Any) -> Mapping[str, autotune.TensorSpec]:
    return {name: workload.tensors[name] for name in formula.tensors}


def _validate(formula: Formula, workload: Any) -> None:
    broadcast_shape(_inputs(formula, workload))


def _validate_backward(formula: Formula, names: list[str], workload: Any, grad_out: Any, wanted: str) -> None:
    if not wanted.split() or not set(wanted.split()) <= set(names):
        raise autotune.ArgumentError(f"wanted must name one or more of {' '.join(names)}, not {wanted!r}")
    if grad_out.shape != (shape := broadcast_shape(_inputs(formula, workload))):
        raise autotune.ArgumentError(f"grad_out must have the result's shape {list(shape)}")
