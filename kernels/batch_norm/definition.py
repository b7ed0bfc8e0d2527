"""The ops `batch_norm`, `batch_norm_relu` and `batch_norm_activation`, and the backward op of each.

An op's body is its reference: the plain PyTorch that every kernel is checked against. The rest lies here:

    cuda/, cpu/                   the kernels, a file for each strategy. Start with cuda/channel.py
    formulas.py, tensors.py       the arithmetic and the tensors that all kernels share
    activations.py, curves.py     the activations other than ReLU, in PyTorch and for the kernels
    problem.py                    a workload's sizes and flags
    arguments.py                  validation, outputs and manifest rows
    reference.py, checking.py     PyTorch's side: the baselines, and the inputs and tolerances of the check
    backward.py                   how autograd calls the backward ops
    layers.py, op_classes.py      the nn layers and their fusions, and TileOPs' names
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

import autotune

from . import arguments, backward, checking, cpu, cuda, reference
from .activations import ACTIVATIONS
from .problem import cost, like_activations, varied


def _loses_to_compiler(workload: autotune.Workload, tuned: bool) -> bool:
    """The compiler fuses a plain batch norm with what follows it, and so saves a pass over the activations."""
    return not tuned or workload.op == "batch_norm"


# What all the ops have in common; docs/writing-an-op.md explains each option.
_op = partial(
    autotune.op,
    *cuda.TEMPLATES,
    *cpu.TEMPLATES,
    zeros_if_empty=True,
    autocast="keep",
    tolerance=checking.tolerance,
    reference_dtype=torch.float64,
    torch_if_untuned=cpu.configs.loses_untuned,
    torch_if_compiled=_loses_to_compiler,
    cost=cost,
    varies=varied,
)
_RESULTS = {"out": lambda input: like_activations(input), "mean": arguments.statistic, "rstd": arguments.statistic}
_backward_op = partial(_op, scalars=["eps"], validate=arguments.check_backward)
_forward_op = partial(
    _op,
    scalars=["momentum", "eps"],
    mutates={"running_mean": "training", "running_var": "training"},
    outputs=_RESULTS,
    hidden=["mean", "rstd"],
    pure_backward=True,
    validate=arguments.check_forward,
    inputs=checking.FORWARD_INPUTS,
)
_GRADIENTS = {
    "grad_input": like_activations,
    "grad_weight": arguments.parameter_gradient,
    "grad_bias": arguments.parameter_gradient,
}
_FUSED_GRADIENTS = {**_GRADIENTS, "grad_residual": lambda x, residual: like_activations(x) if residual else None}


@_backward_op(
    aliases=["BatchNormBwdOp", "batchnorm_bwd"],
    outputs=_GRADIENTS,
    inputs=checking.BACKWARD_INPUTS,
    baseline=reference.backward,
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
    return reference.gradients(grad_out, x, weight, mean, rstd, training, variance, eps)


@_forward_op(
    aliases=["BatchNormFwdOp", "batchnorm_fwd"],
    baseline=reference.forward,
    backward=backward.callback(batch_norm_backward),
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
    outputs=_FUSED_GRADIENTS,
    inputs=checking.RELU_BACKWARD_INPUTS,
    baseline=reference.relu_backward,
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
    return *reference.gradients(gated, x, weight, mean, rstd, training, variance, eps), gated if residual else None


@_forward_op(
    baseline=reference.relu_forward,
    backward=backward.relu_callback(batch_norm_backward, batch_norm_relu_backward),
    rows=arguments.fused_rows,
)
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


@_backward_op(
    outputs=_FUSED_GRADIENTS,
    validate=arguments.check_activation_backward,
    inputs=checking.ACTIVATION_BACKWARD_INPUTS,
    baseline=reference.activation_backward,
    rows=arguments.activation_backward_rows,
)
def batch_norm_activation_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    training: bool = True,
    variance: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "silu",
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """As `batch_norm_backward`, and the residual's gradient if there was one. It repeats the forward pass."""
    before = reference.normalised(x, weight, bias, mean, rstd, variance, eps)
    gated = ACTIVATIONS[activation].gradient(
        grad_out.to(before.dtype), before if residual is None else before + residual
    )
    gradients = reference.gradients(gated, x, weight, mean, rstd, training, variance, eps)
    return *gradients, None if residual is None else gated


@_forward_op(
    # `affine` lets the backward pass repeat this one even if the bias or the running statistics have changed since.
    outputs={**_RESULTS, "affine": arguments.affine},
    hidden=["mean", "rstd", "affine"],
    baseline=reference.activation_forward,
    backward=backward.activation_callback(batch_norm_backward, batch_norm_activation_backward),
    rows=arguments.fused_rows,
)
def batch_norm_activation(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "silu",
    residual: Tensor | None = None,
) -> Any:
    """`activation(batch_norm(...) + residual)` in one kernel. `residual` has the input's shape and dtype.

    `activation` is `relu6`, `clamp6`, `silu`, `hardswish`, `gelu` or `gelu_tanh`.
    """
    out, mean, rstd = torch.native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)
    statistics: tuple[Any, Any, Any] = (mean, rstd, None) if training else (running_mean, None, running_var)
    out = ACTIVATIONS[activation].function(out if residual is None else out + residual)
    return out, mean, rstd, reference.affine(weight, bias, *statistics, eps)
