"""The unary ops. A new one needs its name in `values`, its line in `c_math`, and its derivative."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import autotune

from . import checking, routes, templates
from .derivatives import OF_UNARY, reads, unary_gradient
from .formula import Formula
from .interpreter import interpreter
from .values import UNARY, Value, call

_IN_FUNCTIONAL = ("relu", "hardswish")  # which have `inplace`, and no `out`
_OWN_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "hardswish": lambda g, x: torch.ops.aten.hardswish_backward(g, x),
    "relu": lambda g, y: torch.ops.aten.threshold_backward(g, y, 0),
    "sigmoid": lambda g, y: torch.ops.aten.sigmoid_backward(g, y),
    "tanh": lambda g, y: torch.ops.aten.tanh_backward(g, y),
}


@cache
def _formula(function: str, decimals: int) -> Formula:
    options = {"decimals": decimals} if decimals else {}
    return Formula.of({"out": call(function, Value("tensor", "input"), **options)})


def _forward_formula(workload: Any) -> Formula:
    return _formula(workload.op, workload.statics.get("decimals", 0))


def _gradient_formula(function: str) -> Formula:
    seed = Value("tensor", "grad_out")
    return Formula.of({"grad_input": Value("like", unary_gradient(function, seed, Value("tensor", "saved")), seed)})


_GRADIENTS = {function: _gradient_formula(function) for function in OF_UNARY}
_INTERPRETED = {function: interpreter(formula) for function, formula in _GRADIENTS.items()}


def _backward_formula(workload: Any) -> Formula:
    return _GRADIENTS[workload.statics["function"]]


def _validate_backward(grad_out: Any, saved: Any, function: str) -> None:
    if function not in OF_UNARY:
        raise autotune.ArgumentError(f"function must be one of {', '.join(sorted(OF_UNARY))}, not {function!r}")
    if reads(function) and (saved is None or saved.shape != grad_out.shape):
        raise autotune.ArgumentError(f"the gradient of {function} needs `saved`, with the shape of grad_out")


def _typical_saved(saved: Tensor | None, function: str) -> dict[str, Tensor]:
    if saved is None:
        return {}
    x = checking.in_domain(function, saved)
    return {"saved": getattr(torch, function)(x) if reads(function) == "y" else x}


def _torch_backward(grad_out: Tensor, saved: Any, function: str) -> Tensor:
    if function in _OWN_BACKWARD:
        return _OWN_BACKWARD[function](grad_out, saved)
    return _INTERPRETED[function]({"grad_out": grad_out, "saved": saved})["grad_input"]


@autotune.op(
    *templates.templates(_backward_formula),
    outputs={"grad_input": partial(templates.output, _backward_formula, "grad_input")},
    zeros_if_empty=True,
    autocast="keep",
    validate=_validate_backward,
    tolerance=lambda grad_out: checking.tolerance(grad_out.dtype),
    reference_dtype=torch.float32,
    inputs={
        "typical": _typical_saved,
        "awkward": lambda saved: {} if saved is None else {"saved": checking.awkward(saved)},
    },
    baseline=_torch_backward,
    cost=partial(templates.cost, _backward_formula),
)
def unary_backward(grad_out: Tensor, saved: Tensor | None, function: str) -> Tensor:
    """The gradient of a unary op's input. `saved` is its input or its result, whichever PyTorch would keep."""
    return _INTERPRETED[function]({"grad_out": grad_out, "saved": saved})["grad_input"]


def _backward(function: str) -> Callable[..., dict[str, Tensor]] | None:
    """What a callback names is saved."""
    if function not in OF_UNARY:
        return None
    if reads(function) == "x":
        return lambda grad_out, input: {"input": unary_backward(grad_out, input, function)}
    if reads(function) == "y":
        return lambda grad_out, out: {"input": unary_backward(grad_out, out, function)}
    return lambda grad_out: {"input": unary_backward(grad_out, None, function)}


def _typical(workload: Any, input: Tensor) -> dict[str, Tensor]:
    return {"input": checking.in_domain(workload.op, input)}


_TEMPLATES = templates.templates(_forward_formula)


def _unary(name: str) -> Callable[..., Tensor]:
    theirs = getattr(torch.nn.functional if name in _IN_FUNCTIONAL else torch, name)

    def plain(input: Tensor) -> Tensor:
        return theirs(input)

    def rounding(input: Tensor, *, decimals: int = 0) -> Tensor:
        return theirs(input, decimals=decimals) if decimals else theirs(input)

    def with_out(input: Any, *, out: Tensor | None = None) -> routes.Route:
        if isinstance(input, Value):
            return partial(call, name), {"input": input, "out": out}
        return None if out is None else routes.to_out(op, out, input=input)

    def with_decimals(input: Any, *, decimals: int, out: Tensor | None = None) -> routes.Route:
        if isinstance(input, Value):
            return partial(call, name), {"input": input, "decimals": decimals, "out": out}
        return None if out is None else routes.to_out(op, out, input=input, decimals=decimals)

    def with_inplace(input: Any, inplace: bool = False) -> routes.Route:
        if isinstance(input, Value):
            return partial(call, name), {"input": input, "inplace": inplace}
        return routes.in_place(op, reads(name) == "x", input) if inplace else None

    reference: Any = rounding if name == "round" else plain
    reference.__qualname__, reference.__doc__ = name, f"`{name}` of each element, as in PyTorch."
    route: Any = with_decimals if name == "round" else with_inplace if name in _IN_FUNCTIONAL else with_out
    op = autotune.op(
        *_TEMPLATES,
        name=name,
        aliases=[f"{name.capitalize()}FwdOp"],
        inputs={"typical": _typical, "awkward": checking.awkward_inputs},
        backward=_backward(name),
        route=route,
        **templates.options(_forward_formula),
    )(reference)
    return op


OPS = {name: _unary(name) for name in UNARY}
globals().update(OPS)  # where pickle looks for them
