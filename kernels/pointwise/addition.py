"""`add`, of two tensors or of a tensor and a number."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import autotune

from . import checking, routes, templates
from .formula import Formula
from .layout import broadcast_shape
from .promotion import category
from .sums import reduced
from .values import Value, call


@cache
def _sum_of_tensors(alpha_dtype: str) -> Formula:
    operands = Value("tensor", "input"), Value("tensor", "other"), Value("scalar", "alpha", alpha_dtype)
    return Formula.of({"out": Value("fma", *operands)})


def _formula(workload: Any) -> Formula:
    has_floats = any(category(spec.dtype) >= 2 for spec in workload.present.values())
    return _sum_of_tensors("float32" if has_floats else "int64")


_scalar_formula = templates.always(Formula.of({"out": Value("tensor", "input") + Value("scalar", "other", "float32")}))


@autotune.op(
    *templates.templates(_scalar_formula),
    scalars=["other"],
    inputs={"typical": lambda: {}, "awkward": checking.awkward_inputs},
    backward=lambda grad_out: {"input": grad_out},
    autocast="keep",
    **templates.options(_scalar_formula),
)
def add_scalar(input: Tensor, other: float = 1.0) -> Tensor:
    """`add` of a number, with a floating-point result."""
    return input + float(other)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | complex)


def _as_tensor(value: Any, beside: Tensor) -> Any:
    """A number, or a CPU tensor of no dimensions, goes with a tensor on any device."""
    if isinstance(value, Tensor):
        return value.to(beside.device) if value.ndim == 0 and value.is_cpu else value
    return routes.as_tensor(value, [beside])


def _route(input: Any, other: Any, *, alpha: Any, out: Tensor | None = None) -> routes.Route:
    if isinstance(input, Value) or isinstance(other, Value):
        return partial(call, "add"), {"input": input, "other": other, "alpha": alpha, "out": out}
    if out is not None:
        return routes.to_out(add, out, input=input, other=other, alpha=alpha)
    if isinstance(alpha, float) and not (_is_inexact(input) or _is_inexact(other)):
        raise autotune.ArgumentError(f"add: alpha must be an integer for integer inputs, not {alpha}")
    if not isinstance(input, Tensor):
        if not isinstance(other, Tensor) or not isinstance(input, int | float | complex):
            return None
    elif isinstance(other, Tensor):
        if input.is_cpu == other.is_cpu or (input if input.is_cpu else other).ndim:
            return None
    elif isinstance(other, int | float) and (_is_inexact(input) or _is_inexact(other)):
        return add_scalar, {"input": input, "other": float(other * alpha)}
    elif not isinstance(other, int | complex):
        return None
    beside = input if isinstance(input, Tensor) and not (isinstance(other, Tensor) and input.is_cpu) else other
    return add, {"input": _as_tensor(input, beside), "other": _as_tensor(other, beside), "alpha": alpha}


def _backward(grad_out: Tensor, alpha: float, shapes: Any, needs: set[str]) -> dict[str, Tensor]:
    scales = {"input": 1.0, "other": alpha}
    return {name: reduced(grad_out, shapes[name], scale) for name, scale in scales.items() if name in needs}


def _validate(workload: Any) -> None:
    broadcast_shape(workload.present)


def _with_alpha(input: Tensor, other: Tensor) -> dict[str, float]:
    """It is no part of a key, so a winner must be right for any."""
    return {} if input.dtype == other.dtype == torch.bool else {"alpha": -2.0}


@autotune.op(
    *templates.templates(_formula),
    aliases=["AddFwdOp"],
    scalars=["alpha"],
    validate=_validate,
    inputs={"typical": lambda: {}, "awkward": checking.awkward_inputs, "scaled": _with_alpha},
    backward=_backward,
    route=_route,
    autocast="keep",
    **templates.options(_formula),
)
def add(input: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
    """`input + alpha * other`, with broadcasting and type promotion, as `torch.add`. Either may be a number."""
    return torch.add(input, other, alpha=alpha if _is_inexact(input) or _is_inexact(other) else int(alpha))
