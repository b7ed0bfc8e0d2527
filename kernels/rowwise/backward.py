"""How autograd calls the backward ops. Of the forward call's tensors, only those that a callback names are saved.

With gradients on, a second derivative may follow. PyTorch's ops then serve, from the input alone.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from autotune import ArgumentError
from autotune.watching import count_torch_call

from . import backward_ops, reference
from .problem import implied_dim

Gradients = dict[str, Tensor | None]
Dtypes = Mapping[str, torch.dtype]


def _of_norm(
    grad_out: Tensor,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    grad_sum: Tensor | None,
    eps: float,
    dtypes: Dtypes,
    needs: Collection[str],
    *options: float | bool,
) -> Gradients:
    """`x` is what was normalised. If an addend is narrower than that, the kernel writes its gradient too."""
    addends = [name for name in ("input", "residual") if name in needs]
    copy_dtype = next((dtypes[name] for name in addends if dtypes[name] != x.dtype), None)
    bias_dtype, shared = dtypes["bias"] if "bias" in needs else None, (grad_out, x, normalized_shape, weight)
    wanted = (grad_sum, "weight" in needs)
    if torch.is_grad_enabled():
        count_torch_call()
        statistics = reference.statistics(x, normalized_shape, eps, centred=mean is not None)
        results = reference.norm_gradients(*shared, *statistics, *wanted, bias_dtype, copy_dtype, *options)  # type: ignore[arg-type]
        gradient, grad_weight, grad_bias, copy = results
    elif mean is None:
        gradient, grad_weight, copy = backward_ops.rms_norm_backward(*shared, rstd, *wanted, copy_dtype, *options)
        grad_bias = None
    else:
        results = backward_ops.layer_norm_backward(*shared, mean, rstd, *wanted, bias_dtype, copy_dtype)
        gradient, grad_weight, grad_bias, copy = results
    found = {name: copy if dtypes[name] == copy_dtype else gradient for name in addends}
    return found | {"weight": grad_weight, "bias": grad_bias}


def of_layer_norm(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    eps: float,
    dtypes: Dtypes,
    needs: Collection[str],
) -> Gradients:
    return _of_norm(grad_out, input, normalized_shape, weight, mean, rstd, None, eps, dtypes, needs)


def of_add_layer_norm(
    grad_out: Tensor,
    grad_sum: Tensor,
    sum: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    eps: float,
    dtypes: Dtypes,
    needs: Collection[str],
) -> Gradients:
    return _of_norm(grad_out, sum, normalized_shape, weight, mean, rstd, grad_sum, eps, dtypes, needs)


def of_rms_norm(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    rstd: Tensor,
    eps: float,
    weight_offset: float,
    round_first: bool,
    dtypes: Dtypes,
    needs: Collection[str],
) -> Gradients:
    options = (weight_offset, round_first)
    return _of_norm(grad_out, input, normalized_shape, weight, None, rstd, None, eps, dtypes, needs, *options)


def of_add_rms_norm(
    grad_out: Tensor,
    grad_sum: Tensor,
    sum: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    rstd: Tensor,
    eps: float,
    weight_offset: float,
    round_first: bool,
    dtypes: Dtypes,
    needs: Collection[str],
) -> Gradients:
    options = (weight_offset, round_first)
    return _of_norm(grad_out, sum, normalized_shape, weight, None, rstd, grad_sum, eps, dtypes, needs, *options)


def _of_softmax(grad_out: Tensor, out: Tensor, dim: int | None, dtype: torch.dtype, is_log: bool) -> Gradients:
    if torch.is_grad_enabled():
        count_torch_call()
        return {"input": reference.softmax_gradient(grad_out, out, dim, dtype, is_log)}
    op = backward_ops.log_softmax_backward if is_log else backward_ops.softmax_backward
    return {"input": op(grad_out, out, implied_dim(dim, out.ndim), dtype)}


def of_softmax(grad_out: Tensor, out: Tensor, dim: int | None, dtypes: Dtypes) -> Gradients:
    return _of_softmax(grad_out, out, dim, dtypes["input"], is_log=False)


def of_log_softmax(grad_out: Tensor, out: Tensor, dim: int | None, dtypes: Dtypes) -> Gradients:
    return _of_softmax(grad_out, out, dim, dtypes["input"], is_log=True)


def of_cross_entropy(
    grad_out: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    peak: Tensor,
    log_sum: Tensor,
    divisor: Tensor | None,
    size_average: bool | None,
    ignore_index: int,
    reduce: bool | None,
    reduction: str,
    label_smoothing: float,
    needs: Collection[str],
) -> Gradients:
    reduction, is_soft = reference.reduction_of(size_average, reduce, reduction), target.is_floating_point()
    if not input.numel():
        return {"input": torch.zeros_like(input), "target": torch.zeros_like(target), "weight": None}
    if not is_soft and "weight" in needs and not input.is_meta:
        raise ArgumentError("with classes as targets, cross_entropy is not differentiable with respect to weight")
    if not (torch.is_grad_enabled() or (is_soft and {"target", "weight"}.intersection(needs))):
        saved, options = (
            (peak, log_sum, divisor if reduction == "mean" else None),
            (ignore_index, reduction, label_smoothing),
        )
        return {"input": backward_ops.cross_entropy_backward(grad_out, input, target, weight, *saved, *options)}

    count_torch_call()
    dim, (peak, log_sum) = reference.class_dim(input), reference.log_sum_exp(input)
    divisor = reference.divisor(input, target, weight, ignore_index) if reduction == "mean" else None
    saved = (peak, log_sum, divisor)
    found: Gradients = {
        "input": reference.cross_entropy_gradient(
            grad_out, input, target, weight, *saved, ignore_index, label_smoothing
        )
    }
    if is_soft:  # the loss is linear in the target and in the weight
        scale = (grad_out if divisor is None else grad_out / divisor).expand(peak.shape).unsqueeze(dim)
        of_shares = -input.log_softmax(dim, peak.dtype) * scale
        found["target"] = of_shares * (1 - label_smoothing)
        if weight is not None:
            by_class, smoothed = reference.per_class(weight, input), target * (1 - label_smoothing)
            shares = smoothed + label_smoothing / input.shape[dim]
            found["target"] = of_shares * (1 - label_smoothing) * by_class
            found["weight"] = (of_shares * shares).sum_to_size(by_class.shape).flatten()
    return found
