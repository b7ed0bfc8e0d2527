"""How autograd calls the backward ops. Of the forward call's tensors, only those that a callback names are saved."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from autotune.watching import count_torch_call

from . import reference
from .activations import ACTIVATIONS

BackwardOp = Callable[..., Sequence[Tensor | None]]
Gradients = dict[str, Tensor | None]


def callback(backward_op: BackwardOp) -> Callable[..., Gradients]:
    """For `batch_norm`."""

    def gradients(
        grad_out: Tensor,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None,
        mean: Tensor,
        rstd: Tensor,
        training: bool,
        eps: float,
    ) -> Gradients:
        if not input.numel():
            zeros = torch.zeros_like(weight if weight is not None else mean if training else running_mean)
            results: Sequence[Tensor | None] = (torch.zeros_like(input), zeros, zeros.clone())
        elif torch.is_grad_enabled():
            # PyTorch's op has a derivative, which allows for how the batch's statistics depend on the input.
            if training:
                results = reference.backward(grad_out, input, weight, mean.detach(), rstd.detach(), True, None, eps)
            else:
                results = reference.backward(grad_out, input, weight, running_mean, None, False, running_var, eps)
            count_torch_call()
        elif training:
            results = backward_op(grad_out, input, weight, mean, rstd)
        else:
            results = backward_op(grad_out, input, weight, running_mean, None, False, running_var, eps)
        return dict(zip(("input", "weight", "bias"), results, strict=True))

    # As in PyTorch, the backward pass of a call in evaluation mode takes the running statistics as they are by then.
    vars(gradients)["may_change"] = ("running_mean", "running_var")
    return gradients


def relu_callback(backward_op: BackwardOp, relu_backward_op: BackwardOp) -> Callable[..., Gradients]:
    """For `batch_norm_relu`."""
    without_relu = callback(backward_op)

    def gradients(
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
        shapes: Mapping[str, torch.Size | None],
        in_graph: bool,
        changed: Collection[str] = (),
    ) -> Gradients:
        # A residual block's result has two users, and a compiler gates the sum of their gradients as it adds them.
        compiler_gates = in_graph and shapes["residual"] is not None
        # The kernel computes the forward pass again to find where the ReLU was off, so nothing may have changed since.
        if compiler_gates or changed or torch.is_grad_enabled() or not input.numel():
            gated = torch.ops.aten.threshold_backward(grad_out, out, 0)
            others = without_relu(gated, input, running_mean, running_var, weight, mean, rstd, training, eps)
            return others | {"residual": gated}
        statistics = (mean, rstd, True, None) if training else (running_mean, None, False, running_var)
        results = relu_backward_op(grad_out, input, out, weight, bias, *statistics, eps, shapes["residual"] is not None)
        return dict(zip(("input", "weight", "bias", "residual"), results, strict=True))

    vars(gradients)["may_change"] = ("running_mean", "running_var", "bias")
    return gradients


def activation_callback(backward_op: BackwardOp, activation_backward_op: BackwardOp) -> Callable[..., Gradients]:
    """For `batch_norm_activation`. Neither its result nor the activation's argument is saved."""
    without_activation = callback(backward_op)

    def gradients(
        grad_out: Tensor,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        mean: Tensor,
        rstd: Tensor,
        affine: Tensor,
        training: bool,
        eps: float,
        activation: str,
        changed: Collection[str] = (),
    ) -> Gradients:
        if not (changed or torch.is_grad_enabled() or not input.numel()):
            statistics = (mean, rstd, True, None) if training else (running_mean, None, False, running_var)
            results = activation_backward_op(grad_out, input, weight, bias, *statistics, eps, activation, residual)
            return dict(zip(("input", "weight", "bias", "residual"), results, strict=True))
        gated = grad_out
        if input.numel():
            centre, spread = (None, None) if training else (running_mean, running_var)
            before = reference.forward(input, centre, spread, weight, bias, training, 0.0, eps)
            if changed:  # the values that there were, with batch norm's derivative
                before = reference.applied(input.detach(), affine.detach()).to(input.dtype) + (before - before.detach())
            gated = ACTIVATIONS[activation].gradient(grad_out, before if residual is None else before + residual)
        others = without_activation(gated, input, running_mean, running_var, weight, mean, rstd, training, eps)
        return others | {"residual": gated}

    vars(gradients)["may_change"] = ("running_mean", "running_var", "bias")
    return gradients
