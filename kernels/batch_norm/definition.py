"""The ops `batch_norm` and `batch_norm_relu`, and the backward op of each."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

import autotune
from autotune.watching import count_torch_call

from . import arguments, baselines, checking
from .problem import Problem, like_activations
from .templates import TEMPLATES


def _cost(workload: Any) -> tuple[int, int, int]:
    problem = Problem.of(workload)
    tensors = len((*problem.operands, *problem.late_operands, *problem.results))
    read_twice = len(problem.operands) if problem.training else 0
    flops = (8 if problem.backward else 5) * problem.x.numel
    return tensors * problem.x.nbytes, flops, (tensors + read_twice) * problem.x.nbytes


_op = partial(
    autotune.op,
    *TEMPLATES,
    zeros_if_empty=True,
    autocast="keep",
    tolerance=checking.tolerance,
    reference_dtype=torch.float64,
    cost=_cost,
)
_backward_op = partial(_op, scalars=["eps"], validate=arguments.check_backward)
_forward_op = partial(
    _op,
    scalars=["momentum", "eps"],
    mutates={"running_mean": "training", "running_var": "training"},
    outputs={"out": lambda input: like_activations(input), "mean": arguments.statistic, "rstd": arguments.statistic},
    hidden=["mean", "rstd"],
    validate=arguments.check_forward,
    inputs=checking.FORWARD_INPUTS,
)
_GRADIENTS = {
    "grad_input": like_activations,
    "grad_weight": arguments.parameter_gradient,
    "grad_bias": arguments.parameter_gradient,
}


@_backward_op(
    aliases=["BatchNormBwdOp", "batchnorm_bwd"],
    outputs=_GRADIENTS,
    inputs=checking.BACKWARD_INPUTS,
    baseline=baselines.backward,
    rows=arguments.backward_rows,
)
def batch_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    training: bool = True,
    variance: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of batch norm's input, weight and bias.

    `mean` and `rstd` are the statistics that the forward pass used. In place of `rstd`, give `variance` and `eps`.
    """
    others, by_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    scale = (torch.rsqrt(variance + eps) if rstd is None else rstd).view(by_channel)  # type: ignore[operator, arg-type]
    normalised = (x - mean.view(by_channel)) * scale
    grad_weight, grad_bias = (grad_out * normalised).sum(others), grad_out.sum(others, dtype=normalised.dtype)
    if training:
        share = x.shape[1] / x.numel()
        grad_out = grad_out - normalised * (grad_weight * share).view(by_channel) - (grad_bias * share).view(by_channel)
    return grad_out * (scale if weight is None else scale * weight.view(by_channel)), grad_weight, grad_bias


def _gradients(
    grad_out: Tensor,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: float,
) -> dict[str, Tensor]:
    if not input.numel():
        zeros = torch.zeros_like(weight if weight is not None else mean if training else running_mean)
        gradients: Any = (torch.zeros_like(input), zeros, zeros.clone())
    elif torch.is_grad_enabled():
        # PyTorch's op has a derivative, which allows for how the batch's statistics depend on the input.
        if training:
            gradients = baselines.backward(grad_out, input, weight, mean.detach(), rstd.detach(), True, None, eps)
        else:
            gradients = baselines.backward(grad_out, input, weight, running_mean, None, False, running_var, eps)
        count_torch_call()
    elif training:
        gradients = batch_norm_backward(grad_out, input, weight, mean, rstd)
    else:
        gradients = batch_norm_backward(grad_out, input, weight, running_mean, None, False, running_var, eps)
    return dict(zip(("input", "weight", "bias"), gradients, strict=True))


# As in PyTorch, the backward pass of a call in evaluation mode takes the running statistics as they are by then.
vars(_gradients)["may_change"] = ("running_mean", "running_var")


@_forward_op(
    aliases=["BatchNormFwdOp", "batchnorm_fwd"],
    baseline=baselines.forward,
    backward=_gradients,
    rows=arguments.forward_rows,
)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`torch.nn.functional.batch_norm`, on tuned kernels."""
    return torch.native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)


@_backward_op(
    outputs={**_GRADIENTS, "grad_residual": lambda x, residual: like_activations(x) if residual else None},
    inputs=checking.RELU_BACKWARD_INPUTS,
    baseline=baselines.relu_backward,
    rows=arguments.relu_backward_rows,
)
def batch_norm_relu_backward(
    grad_out: Tensor,
    x: Tensor,
    out: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    training: bool = True,
    variance: Tensor | None = None,
    eps: float = 1e-5,
    residual: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """As `batch_norm_backward`, and the residual's gradient if there was one. `out` is the forward pass's result."""
    gated = grad_out.masked_fill(out <= 0, 0)
    reference = inspect.unwrap(batch_norm_backward)
    grad_input, grad_weight, grad_bias = reference(gated, x, weight, mean, rstd, training, variance, eps)
    return grad_input, grad_weight, grad_bias, gated if residual else None


def _relu_gradients(
    grad_out: Tensor,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: float,
    shapes: dict[str, Any],
    changed: Collection[str] = (),
) -> dict[str, Tensor]:
    # The kernel computes the forward pass again, to find where the ReLU was off.
    if changed or torch.is_grad_enabled() or not input.numel():
        gated = torch.ops.aten.threshold_backward(grad_out, out, 0)
        return _gradients(gated, input, running_mean, running_var, weight, mean, rstd, training, eps) | {
            "residual": gated
        }
    statistics: tuple[Tensor, Any, bool, Any] = (
        (mean, rstd, True, None) if training else (running_mean, None, False, running_var)
    )
    gradients = batch_norm_relu_backward(
        grad_out, input, out, weight, bias, *statistics, eps, shapes["residual"] is not None
    )
    return dict(zip(("input", "weight", "bias", "residual"), gradients, strict=True))


vars(_relu_gradients)["may_change"] = ("running_mean", "running_var", "bias")


@_forward_op(baseline=baselines.relu_forward, backward=_relu_gradients, rows=arguments.relu_rows)
def batch_norm_relu(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
) -> Any:
    """`relu(batch_norm(...) + residual)` in one kernel. `residual` has the input's shape and dtype."""
    out, mean, rstd = torch.native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)
    return (out if residual is None else out + residual).relu(), mean, rstd
