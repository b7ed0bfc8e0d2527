"""`linear` with what follows it, in one kernel: the sums never make the trip to memory and back.

A backward pass needs the activation's argument. So a call that records a gradient is routed to one that `saves` it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import autotune
from autotune import ArgumentError, TensorSpec, Workload

from ..pointwise.activations import activation_backward
from ..pointwise.routes import Route
from . import arguments, backward, cuda, problem, reference
from .backward import Gradients, Shapes, Strides
from .definition import has_no_depth, linear, mm
from .problem import first_product, output_of

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": lambda x: functional.relu(x),
    "gelu": lambda x: functional.gelu(x),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": lambda x: functional.silu(x),
}


def _validate(workload: Workload, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if workload["weight"].ndim != 2:
        raise ArgumentError(f"weight must be a matrix, but has the shape {list(workload['weight'].shape)}")
    arguments.validate(first_product(workload))
    out = output_of(first_product(workload))
    shapes = {"bias": out.shape[-1:], "residual": out.shape, "up_weight": workload["weight"].shape}
    for name, shape in shapes.items():
        if (spec := workload.tensors.get(name)) and (spec.shape, spec.dtype) != (shape, out.dtype):
            raise ArgumentError(f"{name} must be {out.dtype}{list(shape)}, not {spec.dtype}{list(spec.shape)}")


def _varied(workload: Workload) -> Workload | None:
    if (first := problem.varied(first_product(workload))) is None:
        return None
    tensors, dynamic = {**workload.tensors, "input": first["input"]}, dict(first.dynamic)
    if residual := workload.tensors.get("residual"):
        if residual.strides:
            return None
        tensors["residual"], dynamic["residual"] = replace(residual, shape=output_of(first).shape), {0: "rows"}
    return replace(workload, tensors=tensors, dynamic=dynamic)


def _cost(workload: Workload) -> tuple[int, int]:
    out, factors = _out(workload), 1 + ("up_weight" in workload.present)
    moved = sum(spec.nbytes for spec in workload.present.values()) + out.nbytes * (1 + factors * workload["saves"])
    return moved, 2 * factors * workload["input"].shape[-1] * out.numel


def _out(workload: Workload) -> TensorSpec:
    return output_of(first_product(workload))


def _saved(workload: Workload, saves: bool) -> TensorSpec | None:
    return _out(workload) if saves else None


def _records(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in tensors)


def _argument(saved: Tensor | None, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A gradient of a gradient must see how it was made."""
    return linear(input, weight, bias) if saved is None or torch.is_grad_enabled() else saved


def _before(activation: str, grad_out: Tensor, x: Tensor, factor: Tensor | None = None) -> tuple[Tensor, Any]:
    """The gradients of `x` and `factor`, from that of `activation(x) * factor`."""
    if activation not in ("identity", "relu"):
        return activation_backward(grad_out, x, factor, activation)
    seed = grad_out if factor is None else grad_out * factor
    grad_factor = None if factor is None else grad_out * ACTIVATIONS[activation](x)
    return seed.masked_fill(x <= 0, 0) if activation == "relu" else seed, grad_factor


_op = partial(
    autotune.op,
    *cuda.FUSED_TEMPLATES,
    modes=["tf32"],
    zeros_if_empty=True,
    autocast="lower",
    validate=_validate,
    varies=_varied,
    reference_dtype=torch.float64,
    tolerance=reference.tolerance,
    torch_if_untuned=True,
    cost=_cost,
)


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
    if activation != "identity":
        grad_out, _ = _before(activation, grad_out, _argument(product, input, weight, bias))
    return gradients | backward.of_linear(mm, backward.written_out(grad_out), input, weight, shapes, strides, needs)


def _activation_route(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None, saves: bool
) -> Route:
    if has_no_depth(input, weight, -1):
        input, weight = functional.pad(input, (0, 1)), functional.pad(weight, (0, 1))
    elif saves or activation == "identity" or not _records(input, weight, bias):
        return None
    given = {"input": input, "weight": weight, "bias": bias, "activation": activation, "residual": residual}
    return linear_activation, {**given, "saves": True}


@_op(
    outputs={"out": _out, "product": _saved},
    hidden=["product"],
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
    return out if residual is None else out + residual, product if saves else None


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
    grad_gate, grad_up = _before(activation, grad_out, _argument(gate, input, weight), _argument(up, input, up_weight))
    gradients = backward.of_linear(mm, backward.written_out(grad_gate), input, weight, shapes, strides, needs)
    wanted = {name for name, own in (("input", "input"), ("weight", "up_weight")) if own in needs}
    order = {"weight": strides["up_weight"]}
    of_up = backward.of_linear(mm, backward.written_out(grad_up), input, up_weight, shapes, order, wanted)
    if "input" in needs:
        gradients["input"] = gradients["input"] + of_up["input"]
    return gradients | ({"up_weight": of_up["weight"]} if "up_weight" in needs else {})


def _gated_route(input: Tensor, weight: Tensor, up_weight: Tensor, activation: str, saves: bool) -> Route:
    if saves or not _records(input, weight, up_weight):
        return None
    given = {"input": input, "weight": weight, "up_weight": up_weight, "activation": activation}
    return linear_glu, {**given, "saves": True}


def _gated_rows(row: dict[str, Any]) -> list[dict[str, Any]]:
    (row,) = arguments.rows_for("linear")(row)
    return [{"up_weight_shape": row["weight_shape"], **row} if "weight_shape" in row else row]


vars(_gated_rows).update(vars(arguments.rows_for("linear")))


@_op(
    outputs={"out": _out, "gate": _saved, "up": _saved},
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
