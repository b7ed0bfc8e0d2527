"""SiLU and GELU, alone and as the gate of a product, as formulas."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import autotune
from autotune import ArgumentError, TensorSpec, Workload
from autotune.watching import count_torch_call

from ..pieces.derivatives import by_autograd
from . import arguments, varying
from .definition import Gradients, pointwise_op, templates
from .formula.steps import Formula
from .formula.values import GELU_CUBIC, GELU_LINEAR, GELUS, SHARES, Value, activated, call
from .routes import Route, in_place

Row = dict[str, Any]

# The derivative of each share, from `x` and the share.
_DENSITIES: dict[str, Callable[..., Any]] = {
    "silu": lambda x, share: share * (1 - share),
    "gelu": lambda x, share: (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi)),
    "gelu_tanh": lambda x, share: share * (1 - share) * (x * x * (3 * GELU_CUBIC) + GELU_LINEAR),
}
_IN_TORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: functional.silu(x),
    "gelu": lambda x: functional.gelu(x),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


@cache
def _formula(function: str, is_gate: bool) -> Formula:
    result = activated(function, Value("tensor", "input"))
    return Formula.of({"out": result * Value("tensor", "other") if is_gate else result})


def _formula_of(workload: Workload) -> Formula:
    function = GELUS[workload["approximate"]] if "approximate" in workload.statics else "silu"
    return _formula(function, "other" in workload.present)


@cache
def _gradients(function: str, is_gate: bool) -> Formula:
    seed, x = Value("tensor", "grad_out"), Value("tensor", "input")
    share = SHARES[function](x)
    slope = share + x * _DENSITIES[function](x, share)
    found = {"grad_input": seed * slope}
    if is_gate:
        found = {"grad_input": seed * Value("tensor", "other") * slope, "grad_other": seed * (x * share)}
    return Formula.of({name: Value("like", value, seed) for name, value in found.items()})


def _gradients_of(workload: Workload) -> Formula:
    return _gradients(workload["function"], "other" in workload.present)


def _validate(workload: Workload, input: TensorSpec) -> None:
    if workload.statics.get("approximate", "none") not in GELUS:
        raise ArgumentError(f"approximate must be 'none' or 'tanh', not {workload['approximate']!r}")
    if workload.statics.get("function", "silu") not in SHARES:
        raise ArgumentError(f"function must be one of {', '.join(SHARES)}, not {workload['function']!r}")
    for name, spec in workload.present.items():
        if not spec.torch_dtype.is_floating_point:
            raise ArgumentError(f"{name} must be a floating-point tensor, not {spec.dtype}")
        if spec.shape != input.shape:
            raise ArgumentError(f"{name} must have the shape of input, {list(input.shape)}, not {list(spec.shape)}")


def _far_out(input: Tensor) -> dict[str, Tensor]:
    """Both tails, zeros and NaN. At the infinities PyTorch's own devices disagree."""
    flat = input.flatten() * torch.empty_like(input).flatten().uniform_(-12, 8).exp2_()
    flat[::7], flat[3::29] = 0, math.nan
    return {"input": flat}


_INPUTS: dict[str, Callable[..., dict[str, Tensor]]] = {"typical": lambda: {}, "far out": _far_out}


def _packed_rows(row: Row) -> list[Row]:
    """TileOPs' rows give one tensor, whose two halves are `input` and `other`."""
    packed = "x" if "x_shape" in row else "input"
    if "other_shape" in row or not row.get(f"{packed}_shape"):
        return [row]
    whole = TensorSpec(row[f"{packed}_shape"], row.get(f"{packed}_dtype") or row["dtypes"])
    half, odd = divmod(whole.shape[-1], 2)
    if odd:
        raise ArgumentError(f"without other_shape, the last size of {packed}_shape holds both halves, and must be even")
    keys = {"shape": (*whole.shape[:-1], half), "strides": whole.element_strides, "dtype": whole.dtype}
    halves = {f"{name}_{key}": value for name in ("input", "other") for key, value in keys.items()}
    own = {key: value for key, value in row.items() if key not in ("x_shape", "x_dtype")}
    return [own | halves | {"other_align": math.gcd(half * whole.itemsize, 16)}]


vars(_packed_rows).update(other_keys=["x_shape", "x_dtype"], by_alias={"GeluTanhAndMulFwdOp": {"approximate": "tanh"}})


def _in_torch_backward(
    grad_out: Tensor, input: Tensor, other: Tensor | None, function: str
) -> tuple[Tensor, Tensor | None]:
    grad_other = None if other is None else (grad_out * _IN_TORCH[function](input)).to(grad_out.dtype)
    seed, input = grad_out if other is None else (grad_out * other).to(grad_out.dtype), input.to(grad_out.dtype)
    if function != "silu":
        return torch.ops.aten.gelu_backward(
            seed, input, approximate="none" if function == "gelu" else "tanh"
        ), grad_other
    if torch.is_grad_enabled():  # `silu_backward` has no derivative
        share = input.sigmoid()
        return seed * share * (1 + input * (1 - share)), grad_other
    return torch.ops.aten.silu_backward(seed, input), grad_other


def _second_derivative(
    grad_grad_input: Tensor,
    grad_grad_other: Tensor | None,
    grad_out: Tensor,
    input: Tensor,
    other: Tensor | None,
    function: str,
) -> dict[str, Tensor | None]:
    count_torch_call()
    tensors = {"grad_out": grad_out, "input": input, "other": other}
    return by_autograd(partial(_in_torch_backward, function=function), tensors, (grad_grad_input, grad_grad_other))


@autotune.op(
    *templates(_gradients_of),
    outputs={name: partial(arguments.output, _gradients_of, name) for name in ("grad_input", "grad_other")},
    zeros_if_empty=True,
    autocast="keep",
    validate=_validate,
    reference_dtype=torch.float32,
    inputs=_INPUTS,
    torch_if_compiled=True,
    backward=_second_derivative,
    cost=partial(arguments.cost, _gradients_of),
    varies=partial(varying.varied, _gradients_of),
)
def activation_backward(
    grad_out: Tensor, input: Tensor, other: Tensor | None = None, function: str = "silu"
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `function(input)`, or of that times `other`. It is `silu`, `gelu` or `gelu_tanh`."""
    return _in_torch_backward(grad_out, input, other, function)


def _backward(function: str, grad_out: Tensor, input: Tensor, other: Tensor | None = None) -> Gradients:
    return dict(zip(("input", "other"), activation_backward(grad_out, input, other, function), strict=True))


_activation_op = partial(pointwise_op, _formula_of, autocast="keep", validate=_validate, inputs=_INPUTS)
# PyTorch's `1 + erf` is only absolutely right in the tail, and `other` scales that error.
_gated_op = partial(_activation_op, rows=_packed_rows, tolerance=None)


def _silu_route(input: Tensor | Value, inplace: bool = False) -> Route:
    if isinstance(input, Value):  # `autotune.fuse` is tracing a function that calls the op
        return partial(call, "silu"), {"input": input, "inplace": inplace}
    return in_place(silu, True, input) if inplace else None


@_activation_op(
    aliases=["SiluFwdOp", "SiLUFwdOp"],
    route=_silu_route,
    backward=lambda grad_out, input: _backward("silu", grad_out, input),
)
def silu(input: Tensor) -> Tensor:
    """`input * sigmoid(input)`, as `torch.nn.functional.silu`."""
    return functional.silu(input)


def _gelu_route(input: Tensor | Value, approximate: str) -> Route:
    return (partial(call, "gelu"), {"input": input, "approximate": approximate}) if isinstance(input, Value) else None


@_activation_op(
    aliases=["GeluFwdOp", "GELUFwdOp"],
    route=_gelu_route,
    backward=lambda grad_out, input, approximate: _backward(GELUS[approximate], grad_out, input),
)
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit, as `torch.nn.functional.gelu`. `approximate` is `none` or `tanh`."""
    return functional.gelu(input, approximate=approximate)


@_gated_op(
    aliases=["SiluAndMulFwdOp", "SiLUAndMulFwdOp"],
    backward=lambda grad_out, input, other: _backward("silu", grad_out, input, other),
)
def silu_and_mul(input: Tensor, other: Tensor) -> Tensor:
    """SwiGLU's `silu(input) * other`, of two tensors of one shape."""
    return functional.silu(input) * other


@_gated_op(
    aliases=["GeluAndMulFwdOp", "GELUAndMulFwdOp", "GeluTanhAndMulFwdOp"],
    backward=lambda grad_out, input, other, approximate: _backward(GELUS[approximate], grad_out, input, other),
)
def gelu_and_mul(input: Tensor, other: Tensor, approximate: str = "none") -> Tensor:
    """GeGLU's `gelu(input) * other`, of two tensors of one shape."""
    return functional.gelu(input, approximate=approximate) * other


ACTIVATIONS = {"gelu": gelu, "silu": silu, "gelu_and_mul": gelu_and_mul, "silu_and_mul": silu_and_mul}
