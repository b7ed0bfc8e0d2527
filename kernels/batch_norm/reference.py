"""Batch norm in PyTorch: the gradients written out, and the baselines.

A baseline is what PyTorch runs in place of an op: cuDNN where it would choose that, and otherwise its own kernels.
"""

from __future__ import annotations

import torch
from torch import Tensor

from autotune.watching import dispatch_mode_count, is_func_wrapped, is_traced, unwatched

from .activations import ACTIVATIONS


def gradients(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    training: bool,
    variance: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The reference of the backward ops."""
    others, by_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    scale = (torch.rsqrt(variance + eps) if rstd is None else rstd).view(by_channel)  # type: ignore[operator, arg-type]
    standard = (x - mean.view(by_channel)) * scale
    grad_weight, grad_bias = (grad_out * standard).sum(others), grad_out.sum(others, dtype=standard.dtype)
    if training:
        share = x.shape[1] / x.numel()
        grad_out = grad_out - standard * (grad_weight * share).view(by_channel) - (grad_bias * share).view(by_channel)
    return grad_out * (scale if weight is None else scale * weight.view(by_channel)), grad_weight, grad_bias


def affine(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor | None, variance: Tensor | None, eps: float
) -> Tensor:
    """The mean, scale and bias of each channel in turn, in at least float32."""
    wide = torch.promote_types(mean.dtype, torch.float32)
    scale = (variance.to(wide) + eps).rsqrt() if rstd is None else rstd.to(wide)  # type: ignore[union-attr]
    fields = mean, scale if weight is None else scale * weight, torch.zeros_like(scale) if bias is None else bias
    return torch.stack([field.to(wide) for field in fields], 1).flatten()


def applied(x: Tensor, affine: Tensor) -> Tensor:
    mean, scale, bias = affine.view(x.shape[1], -1, *[1] * (x.ndim - 2)).unbind(1)
    return torch.addcmul(bias, x - mean, scale)


def normalised(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    variance: Tensor | None,
    eps: float,
) -> Tensor:
    """Batch norm's result for given statistics, in at least float32."""
    return applied(x, affine(weight, bias, mean, rstd, variance, eps))


def unversioned(statistic: Tensor | None) -> Tensor | None:
    """PyTorch saves running statistics for its backward pass, which would then refuse them after a kernel's update."""
    if not torch.is_grad_enabled() or is_traced():
        return statistic
    with unwatched():
        return _alias(statistic)


def _alias(statistic: Tensor | None) -> Tensor | None:
    if type(statistic) is Tensor and not statistic.requires_grad and not is_func_wrapped(statistic):
        return statistic.data
    return statistic


def forward(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.batch_norm`. Where nothing would see that call, its checks are skipped: the op has made them."""
    tensors = (input, running_mean, running_var, weight, bias)
    if torch.compiler.is_dynamo_compiling() or torch.overrides.has_torch_function(tensors) or dispatch_mode_count():
        statistics = unversioned(running_mean), unversioned(running_var)
        return torch.nn.functional.batch_norm(input, *statistics, weight, bias, training, momentum, eps)
    if not training and torch.is_grad_enabled():  # in training, dispatch has done this
        running_mean, running_var = _alias(running_mean), _alias(running_var)
    by_cudnn = input.is_cuda and torch.backends.cudnn.enabled
    return torch.batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, by_cudnn)


def _layout(x: Tensor) -> torch.memory_format | None:
    layouts = (torch.contiguous_format, torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
    return next((layout for layout in layouts if x.is_contiguous(memory_format=layout)), None)


def _uses_cudnn(x: Tensor, weight: Tensor, training: bool) -> bool:
    eligible = x.is_cuda and x.dtype in (torch.float16, torch.float32) and weight.dtype == torch.float32
    return (
        eligible
        and training
        and x.ndim > 2
        and x.numel() < 2**31
        and _layout(x) is not None
        and torch.backends.cudnn.enabled
    )


def backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    training: bool,
    variance: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    weight = torch.ones_like(mean, dtype=wide) if weight is None else weight
    # On CUDA the saved statistics are always wide; on CPU they have the parameters' dtype.
    saved = wide if x.is_cuda else weight.dtype
    if not training:
        if variance is None:
            variance, eps = rstd**-2, 0.0  # type: ignore[operator]
        statistics: tuple[Tensor | None, ...] = (
            mean.to(weight.dtype),
            variance.to(weight.dtype),
            *[mean.new_empty(0, dtype=saved)] * 2,
        )
    else:
        rstd = (variance + eps).rsqrt() if rstd is None else rstd  # type: ignore[operator, union-attr]
        statistics = (None, None, mean.to(saved), rstd.to(saved))
    if not torch.compiler.is_compiling() and _uses_cudnn(x, weight, training):
        reserve = x.new_empty(0, dtype=torch.uint8)
        grad_out = grad_out.contiguous(memory_format=_layout(x))  # type: ignore[arg-type]
        return torch.ops.aten.cudnn_batch_norm_backward.default(x, grad_out, weight, *statistics, eps, reserve)
    return torch.ops.aten.native_batch_norm_backward.default(
        grad_out, x, weight, *statistics, training, eps, [True] * 3
    )


def relu_forward(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None,
) -> Tensor:
    out = forward(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return (out if residual is None else out.add_(residual)).relu_()


def relu_backward(
    grad_out: Tensor,
    x: Tensor,
    out: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    training: bool,
    variance: Tensor | None,
    eps: float,
    residual: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    gated = torch.ops.aten.threshold_backward(grad_out, out, 0)
    return *backward(gated, x, weight, mean, rstd, training, variance, eps), gated if residual else None


def activation_forward(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    out = forward(input, running_mean, running_var, weight, bias, training, momentum, eps)
    out, functions = out if residual is None else out.add_(residual), ACTIVATIONS[activation]
    # In place, autograd would copy the argument for the backward pass.
    return functions.function(out) if out.requires_grad else functions.in_place(out)


def activation_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    training: bool,
    variance: Tensor | None,
    eps: float,
    activation: str,
    residual: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The activation's argument comes from one pass of a batch norm in evaluation mode."""
    centre, scale, shift = affine(weight, bias, mean, rstd, variance, eps).view(x.shape[1], -1).t().contiguous()
    before = torch.native_batch_norm(x, scale, shift, centre, torch.full_like(scale, 0.5), False, 0.0, 0.5)[0]
    before = before if residual is None else before.add_(residual)
    gated = ACTIVATIONS[activation].gradient(grad_out, before)
    del before
    return *backward(gated, x, weight, mean, rstd, training, variance, eps), None if residual is None else gated
