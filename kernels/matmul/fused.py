"""`linear` with what follows it, in one kernel: the sums never make the trip to memory and back.

A backward pass needs the activation's argument. So a call that records a gradient is routed to one that `saves` it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import autotune
from autotune import ArgumentError, Workload

from ..pieces.derivatives import records_gradient
from ..pointwise.activations import activation_backward
from ..pointwise.formula.steps import Formula
from ..pointwise.formula.values import Value, activated
from ..pointwise.routes import Route
from . import arguments, backward, cpu, cuda
from .backward import Gradients, Shapes, Strides
from .definition import has_no_depth, linear, mm
from .epilogues import Factor, FusedProduct, op_options

GATE, UP = Factor("weight", None, "gate"), Factor("up_weight", None, "up")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": lambda x: functional.relu(x),
    "gelu": lambda x: functional.gelu(x),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": lambda x: functional.silu(x),
}


@cache
def _fused(activation: str, is_gated: bool, has_bias: bool, has_residual: bool) -> FusedProduct:
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    factors = (GATE, UP) if is_gated else (Factor("weight", "bias" if has_bias else None, "product"),)
    out = Value("tensor", factors[0].product)
    if activation != "identity":
        out = out.relu() if activation == "relu" else activated(activation, out)
    out = out * Value("tensor", UP.product) if is_gated else out
    return FusedProduct(
        "input", factors, Formula.of({"out": out + Value("tensor", "residual") if has_residual else out}), activation
    )


def _fused_of(workload: Workload) -> FusedProduct:
    return _fused(workload["activation"], *(name in workload.present for name in ("up_weight", "bias", "residual")))


def _validate(workload: Workload) -> None:
    (fused := _fused_of(workload)).validate(workload)
    spec, product = workload.tensors.get("residual"), fused.product(workload)
    if spec and (spec.shape != product.shape or spec.dtype not in (product.dtype, "float32")):
        raise ArgumentError(
            f"residual must be {product.dtype}{list(product.shape)}, not {spec.dtype}{list(spec.shape)}"
        )


def _op(*products: str, **options: Any) -> Any:
    templates = *cuda.fused_templates(_fused_of), *cpu.fused_templates(_fused_of)
    options = op_options(_fused_of, *products) | {"validate": _validate} | options
    return autotune.op(*templates, **options)


def _argument(saved: Tensor | None, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A gradient of a gradient must see how it was made. It keeps the saved values, since the bias may have changed."""
    if saved is not None and not torch.is_grad_enabled():
        return saved
    product = linear(input, weight, bias)
    return product if saved is None else saved.detach() + (product - product.detach())


def _before(activation: str, grad_out: Tensor, x: Tensor, factor: Tensor | None = None) -> tuple[Tensor, Any]:
    """The gradients of `x` and `factor`, from that of `activation(x) * factor`."""
    if activation not in ("identity", "relu"):
        return activation_backward(grad_out, x, factor, activation)
    seed = grad_out if factor is None else grad_out * factor
    grad_factor = None if factor is None else grad_out * ACTIVATIONS[activation](x)
    return seed.masked_fill(x <= 0, 0) if activation == "relu" else seed, grad_factor


def _activation_backward(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    product: Tensor | None,
    shapes: Shapes,
    strides: Strides,
    needs: set[str],
) -> Gradients:
    gradients = {"residual": grad_out} if "residual" in needs else {}
    if needs == {"residual"}:
        return gradients
    if activation != "identity":
        grad_out, _ = _before(activation, grad_out, _argument(product, input, weight, bias))
    seed = backward.written_out(grad_out.to(input.dtype))  # a float32 residual widens the result
    return gradients | backward.of_linear(mm, seed, input, weight, shapes, strides, needs)


vars(_activation_backward)["may_change"] = ["bias"]  # PyTorch does not save it


def _activation_route(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None, saves: bool
) -> Route:
    if has_no_depth(input, weight, -1):
        input, weight = functional.pad(input, (0, 1)), functional.pad(weight, (0, 1))
    elif saves or activation == "identity" or not records_gradient(input, weight, bias):
        return None
    given = {"input": input, "weight": weight, "bias": bias, "activation": activation, "residual": residual}
    return linear_activation, {**given, "saves": True}


@_op(
    "product",
    hidden=["product"],
    uncast=["residual"],
    torch_if_compiled=lambda activation: activation == "identity",  # it joins the add to the norm after it
    rows=arguments.rows_for("linear"),
    route=_activation_route,
    backward=_activation_backward,
)
def linear_activation(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "gelu",
    residual: Tensor | None = None,
    *,
    saves: bool = False,
) -> Any:
    """`activation(linear(input, weight, bias)) + residual`. It is `identity`, `relu`, `gelu`, `gelu_tanh` or `silu`."""
    product = functional.linear(input, weight, bias)
    out = ACTIVATIONS[activation](product)
    out = out if residual is None else out + residual
    return out, product.to(out.dtype) if saves else None


def _gated_backward(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    up_weight: Tensor,
    activation: str,
    gate: Tensor | None,
    up: Tensor | None,
    shapes: Shapes,
    strides: Strides,
    needs: set[str],
) -> Gradients:
    seeds = _before(activation, grad_out, _argument(gate, input, weight), _argument(up, input, up_weight))
    tensors = {"input": input, "weight": weight, "up_weight": up_weight}
    return backward.of_factors(mm, "input", zip((GATE, UP), seeds, strict=True), tensors, shapes, strides, needs)


def _gated_route(input: Tensor, weight: Tensor, up_weight: Tensor, activation: str, saves: bool) -> Route:
    if saves or not records_gradient(input, weight, up_weight):
        return None
    given = {"input": input, "weight": weight, "up_weight": up_weight, "activation": activation}
    return linear_glu, {**given, "saves": True}


def _gated_rows(row: dict[str, Any]) -> list[dict[str, Any]]:
    (row,) = arguments.rows_for("linear")(row)
    return [{"up_weight_shape": row["weight_shape"], **row} if "weight_shape" in row else row]


vars(_gated_rows).update(vars(arguments.rows_for("linear")))


@_op(
    "gate",
    "up",
    hidden=["gate", "up"],
    rows=_gated_rows,
    route=_gated_route,
    backward=_gated_backward,
)
def linear_glu(
    input: Tensor, weight: Tensor, up_weight: Tensor, activation: str = "silu", *, saves: bool = False
) -> Any:
    """`activation(linear(input, weight)) * linear(input, up_weight)`: SwiGLU by default, and GeGLU with `gelu`."""
    gate, up = functional.linear(input, weight), functional.linear(input, up_weight)
    return ACTIVATIONS[activation](gate) * up, gate if saves else None, up if saves else None


@_op("gate", "up", rows=_gated_rows)
def linear_glu_factors(input: Tensor, weight: Tensor, up_weight: Tensor, activation: str = "silu") -> Any:
    """`linear_glu` and its two products, for a caller who takes their gradients: it has no backward pass."""
    gate, up = functional.linear(input, weight), functional.linear(input, up_weight)
    return ACTIVATIONS[activation](gate) * up, gate, up
