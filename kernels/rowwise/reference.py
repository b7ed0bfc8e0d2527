"""PyTorch's side.

A reference computes in float32 or wider and rounds once, as the kernels do; autograd can differentiate it. A baseline
is the call that a user would make, which serves where no kernel does.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .problem import implied_dim

Shape = Sequence[int]
Dtype = torch.dtype | None


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _axes(normalized_shape: Shape) -> tuple[int, ...]:
    return tuple(range(-len(normalized_shape), 0))


def _by_row(statistic: Tensor, normalized_shape: Shape) -> Tensor:
    return statistic[(..., *[None] * len(normalized_shape))]


def default_eps(dtype: torch.dtype) -> float:
    """Of RMS norm: that of the dtype in which it sums."""
    return 2.0**-52 if dtype == torch.float64 else 2.0**-23


def statistics(
    input: Tensor, normalized_shape: Shape, eps: float | None, centred: bool
) -> tuple[Tensor | None, Tensor]:
    """The mean, if it is taken, and the reciprocal of the deviation."""
    x, axes = input.to(wide_dtype(input)), _axes(normalized_shape)
    eps = default_eps(input.dtype) if eps is None else eps
    variance, mean = torch.var_mean(x, axes, correction=0) if centred else (x.square().mean(axes), None)
    return mean, (variance + eps).rsqrt()


def _normalised(input: Tensor, normalized_shape: Shape, mean: Tensor | None, rstd: Tensor) -> Tensor:
    centred = input if mean is None else input - _by_row(mean, normalized_shape)
    return centred.to(wide_dtype(input)) * _by_row(rstd, normalized_shape)


def _gain(weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) + offset if offset else weight


def norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    out_dtype: Dtype,
    centred: bool,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The result and the statistics."""
    mean, rstd = statistics(input, normalized_shape, eps, centred)
    out = _normalised(input, normalized_shape, mean, rstd)
    if round_first:
        out = out.to(input.dtype).to(out.dtype)
    if weight is not None:
        out = out * _gain(weight, weight_offset, out.dtype)
    return (out if bias is None else out + bias).to(out_dtype or input.dtype).contiguous(), mean, rstd


def norm_gradients(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    grad_sum: Tensor | None,
    with_grad_weight: bool,
    bias_dtype: Dtype,
    copy_dtype: Dtype,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    normalised, axes = _normalised(input, normalized_shape, mean, rstd), _axes(normalized_shape)
    grad_out = grad_out.to(normalised.dtype)
    pulled = grad_out if weight is None else grad_out * _gain(weight, weight_offset, grad_out.dtype)
    centred = pulled if mean is None else pulled - pulled.mean(axes, keepdim=True)
    gradient = (centred - normalised * (pulled * normalised).mean(axes, keepdim=True)) * _by_row(rstd, normalized_shape)
    if grad_sum is not None:
        gradient = gradient + grad_sum
    grad_weight = None
    if with_grad_weight and weight is not None:
        factor = normalised.to(input.dtype) if round_first else normalised
        grad_weight = (grad_out * factor).sum_to_size(weight.shape).to(weight.dtype)
    grad_bias = None if bias_dtype is None else grad_out.sum_to_size(normalized_shape).to(bias_dtype, copy=True)
    grad_copy = None if copy_dtype is None else gradient.to(copy_dtype, copy=True)
    return gradient.to(input.dtype), grad_weight, grad_bias, grad_copy


def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float, out_dtype: Dtype
) -> Tensor:
    dtype = input.dtype
    if out_dtype in (None, dtype) and all(each is None or each.dtype == dtype for each in (weight, bias)):
        out = functional.layer_norm(input, normalized_shape, weight, bias, eps)
    else:
        wide = wide_dtype(input)
        out = functional.layer_norm(input.to(wide), normalized_shape, _cast(weight, wide), _cast(bias, wide), eps)
    return out.to(out_dtype or dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    eps: float | None,
    out_dtype: Dtype,
    weight_offset: float,
    round_first: bool,
) -> Tensor:
    dtype, wide = input.dtype, wide_dtype(input)
    gain = None if weight is None else _gain(weight, weight_offset, wide)
    if round_first:
        out = functional.rms_norm(input, normalized_shape, None, eps).to(dtype)
        out = out.to(torch.promote_types(dtype, out_dtype or dtype))
        out = out if gain is None else out * gain
    elif out_dtype in (None, dtype) and (gain is None or gain.dtype == dtype):
        out = functional.rms_norm(input, normalized_shape, gain, eps)
    else:
        out = functional.rms_norm(input.to(wide), normalized_shape, _cast(gain, wide), eps)
    return out.to(out_dtype or dtype)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: Dtype,
) -> tuple[Tensor, Tensor]:
    total = (input + residual).contiguous()
    return layer_norm(total, normalized_shape, weight, bias, eps, out_dtype), total


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    eps: float | None,
    out_dtype: Dtype,
    weight_offset: float,
    round_first: bool,
) -> tuple[Tensor, Tensor]:
    total = (input + residual).contiguous()
    return rms_norm(total, normalized_shape, weight, eps, out_dtype, weight_offset, round_first), total


def layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    grad_sum: Tensor | None,
    with_grad_weight: bool,
    bias_dtype: Dtype,
    copy_dtype: Dtype,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """On a CPU, PyTorch's op wants the statistics in the dtype of the parameters."""
    is_plain = input.is_cuda and grad_out.dtype == input.dtype and (weight is None or weight.dtype == input.dtype)
    dtype = input.dtype if is_plain else wide_dtype(input)
    bias = None if bias_dtype is None else input.new_empty(normalized_shape, dtype=dtype)
    saved = (_by_row(each.to(wide_dtype(input)).contiguous(), normalized_shape) for each in (mean, rstd))
    mask = [True, with_grad_weight and weight is not None, bias is not None]
    gradient, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
        grad_out.to(dtype).contiguous(), input.to(dtype), normalized_shape, *saved, _cast(weight, dtype), bias, mask
    )
    gradient = gradient if grad_sum is None else gradient + grad_sum
    return (
        gradient.to(input.dtype),
        grad_weight.to(weight.dtype) if weight is not None and with_grad_weight else None,
        None if bias_dtype is None else grad_bias.to(bias_dtype),
        None if copy_dtype is None else gradient.to(copy_dtype, copy=True),
    )


def rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    rstd: Tensor,
    grad_sum: Tensor | None,
    with_grad_weight: bool,
    copy_dtype: Dtype,
    weight_offset: float,
    round_first: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """PyTorch has a kernel for this only on CUDA, and for tensors of one dtype."""
    is_alike = all(each is None or each.dtype == input.dtype for each in (grad_out, weight))
    if not (input.is_cuda and is_alike) or weight_offset:
        options = (grad_sum, with_grad_weight, None, copy_dtype, weight_offset, round_first)
        gradients = norm_gradients(grad_out, input, normalized_shape, weight, None, rstd, *options)
        return gradients[0], gradients[1], gradients[3]
    saved, has_grad_weight = (
        _by_row(rstd.to(wide_dtype(input)).contiguous(), normalized_shape),
        with_grad_weight and weight is not None,
    )
    gradient, grad_weight = torch.ops.aten._fused_rms_norm_backward(
        grad_out.contiguous(), input, normalized_shape, saved, weight, [True, has_grad_weight]
    )
    gradient = gradient if grad_sum is None else gradient + grad_sum
    copy = None if copy_dtype is None else gradient.to(copy_dtype, copy=True)
    return gradient.to(input.dtype), grad_weight if has_grad_weight else None, copy


def softmax_gradient(grad_out: Tensor, out: Tensor, dim: int | None, input_dtype: Dtype, is_log: bool) -> Tensor:
    dim, y = implied_dim(dim, out.ndim), out.to(wide_dtype(out))
    grad_out = grad_out.to(y.dtype)
    if is_log:
        gradient = grad_out - y.exp() * grad_out.sum(dim, keepdim=True)
    else:
        gradient = (grad_out - (grad_out * y).sum(dim, keepdim=True)) * y
    return gradient.to(input_dtype or out.dtype)


def softmax_backward(grad_out: Tensor, out: Tensor, dim: int, input_dtype: Dtype) -> Tensor:
    gradient = torch.ops.aten._softmax_backward_data(grad_out.to(out.dtype), out, dim, out.dtype)
    return gradient.to(input_dtype or out.dtype)


def log_softmax_backward(grad_out: Tensor, out: Tensor, dim: int, input_dtype: Dtype) -> Tensor:
    gradient = torch.ops.aten._log_softmax_backward_data(grad_out.to(out.dtype), out, dim, out.dtype)
    return gradient.to(input_dtype or out.dtype)


def reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's older arguments take the place of `reduction`."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is not None and not reduce else "mean" if size_average is None or size_average else "sum"


def class_dim(input: Tensor) -> int:
    return int(input.ndim > 1)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    size_average: bool | None,
    ignore_index: int,
    reduce: bool | None,
    reduction: str,
    label_smoothing: float,
    out_dtype: Dtype,
) -> Tensor:
    is_soft = target.is_floating_point()
    is_mixed = (weight is not None and weight.dtype != input.dtype) or (is_soft and target.dtype != input.dtype)
    dtype = wide_dtype(input) if is_mixed or out_dtype not in (None, input.dtype) else input.dtype
    loss = functional.cross_entropy(
        input.to(dtype),
        target.to(dtype if is_soft else torch.int64),
        _cast(weight, dtype),
        ignore_index=ignore_index,
        reduction=reduction_of(size_average, reduce, reduction),
        label_smoothing=label_smoothing,
    )
    return loss.to(out_dtype or input.dtype)


def log_sum_exp(input: Tensor) -> tuple[Tensor, Tensor]:
    """In two parts: each row's maximum, and the rest."""
    x, dim = input.to(wide_dtype(input)), class_dim(input)
    peak = x.detach().nan_to_num(-torch.inf, torch.inf).amax(dim, keepdim=True).clamp(min=torch.finfo(x.dtype).min)
    return peak.squeeze(dim), (x - peak).exp().sum(dim).log()


def divisor(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Of a mean."""
    if target.is_floating_point():
        return input.new_full((), input.numel() // input.shape[class_dim(input)], dtype=wide_dtype(input))
    counts, index = _classes(target, ignore_index)
    return (counts if weight is None else weight.detach().take(index).where(counts, 0)).to(wide_dtype(input)).sum()


def _classes(target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    counts = target.long() != ignore_index
    return counts, target.long().where(counts, 0)


def per_class(weight: Tensor, input: Tensor) -> Tensor:
    return weight.to(wide_dtype(input)).view(-1, *[1] * max(input.ndim - 2, 0))


def cross_entropy_gradient(
    grad_out: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    peak: Tensor,
    log_sum: Tensor,
    divisor: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    dim, wide = class_dim(input), wide_dtype(input)
    scale = (grad_out.to(wide) if divisor is None else grad_out.to(wide) / divisor).expand(peak.shape)
    if target.is_floating_point():
        shares = target.to(wide)
    else:
        counts, index = _classes(target.reshape(peak.shape), ignore_index)
        scale = scale.where(counts, 0)
        shares = torch.zeros_like(input, dtype=wide).scatter_(dim, index.unsqueeze(dim), 1.0)
    if label_smoothing:
        shares = shares * (1 - label_smoothing) + label_smoothing / input.shape[dim]
    if weight is not None:
        shares = shares * per_class(weight, input)
    probabilities = (input.to(wide) - peak.unsqueeze(dim) - log_sum.unsqueeze(dim)).exp()
    return ((probabilities * shares.sum(dim, keepdim=True) - shares) * scale.unsqueeze(dim)).to(input.dtype)


def cross_entropy_backward(
    grad_out: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    peak: Tensor,
    log_sum: Tensor,
    divisor: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    """The ops of PyTorch's own backward pass, after the log-softmax that its forward pass would have saved."""
    if input.ndim != 2 or target.is_floating_point() or label_smoothing:
        saved = (peak, log_sum, divisor)
        return cross_entropy_gradient(grad_out, input, target, weight, *saved, ignore_index, label_smoothing)
    dtype, aten = torch.promote_types(input.dtype, grad_out.dtype), torch.ops.aten
    scale = (grad_out if divisor is None else grad_out / divisor).to(dtype).expand(peak.shape)
    logs = input.log_softmax(1, dtype)
    of_logs = aten.nll_loss_backward(scale, logs, target, _cast(weight, dtype), 0, ignore_index, logs.new_zeros(()))
    return aten._log_softmax_backward_data(of_logs, logs, 1, dtype).to(input.dtype)
