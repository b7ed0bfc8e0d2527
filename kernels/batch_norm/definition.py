"""The ops `batch_norm` and `batch_norm_backward`. Both run on the same templates."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

import autotune

from ..spaces import space_file
from . import arguments, baselines, checking
from . import cpu_geometry as cpu
from . import cuda_geometry as cuda
from .problem import supported

# The kernels guard their own bounds and place their own barriers.
_UNGUARDED = {
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_buffer_init_check": True,
    "arith.z3_rlimit": 1,  # the solver otherwise takes most of a build, to prove nothing that they need
}
_CUDA_PASSES = {
    **_UNGUARDED,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_warp_specialized": True,
    "tl.disable_loop_unswitching": True,
}


def _template(device: str, kernel: str, **options: Any) -> autotune.Template:
    return autotune.Template(
        f"{__package__}.{kernel}",
        device=device,
        space=space_file("batch_norm"),
        pass_configs=_CUDA_PASSES if device == "cuda" else _UNGUARDED,
        **options,
    )


_cuda, _cpu = partial(_template, "cuda"), partial(_template, "cpu")
_TEMPLATES = (
    _cuda("cuda_flat:flat", covers=cuda.flat_covers, valid=cuda.flat_valid, default=cuda.flat_default),
    _cuda(
        "cuda_channel:channel",
        covers=cuda.reduces,
        valid=cuda.channel_valid,
        default=cuda.channel_default,
        scratch=["partials"],
    ),
    _cuda(
        "cuda_columns:columns",
        covers=cuda.columns_covers,
        valid=cuda.columns_valid,
        default=cuda.columns_default,
        scratch=["partials"],
    ),
    _cuda("cuda_grid:grid", covers=cuda.grid_covers, valid=cuda.grid_valid, scratch=["mailbox"]),
    _cpu(
        "cpu:channel", covers=supported, valid=cpu.channel_valid, default=cpu.channel_default, scratch=["coefficients"]
    ),
    _cpu("cpu:columns", covers=cpu.columns_covers, valid=cpu.columns_valid, default=cpu.columns_default),
)


@autotune.op(
    *_TEMPLATES,
    aliases=["BatchNormBwdOp"],
    scalars=["eps"],
    outputs={
        "grad_input": arguments.like_activations,
        "grad_weight": arguments.parameter_gradient,
        "grad_bias": arguments.parameter_gradient,
    },
    zeros_if_empty=True,
    validate=arguments.check_backward,
    tolerance=checking.tolerance,
    reference_dtype=torch.float64,
    inputs=checking.BACKWARD_INPUTS,
    baseline=baselines.backward,
    cost=lambda x: (3 * x.nbytes, 8 * x.numel),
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
    if training:
        gradients = batch_norm_backward(grad_out, input, weight, mean, rstd)
    else:
        gradients = batch_norm_backward(grad_out, input, weight, running_mean, None, False, running_var, eps)
    return dict(zip(("input", "weight", "bias"), gradients, strict=True))


@autotune.op(
    *_TEMPLATES,
    aliases=["BatchNormFwdOp"],
    scalars=["momentum", "eps"],
    mutates={"running_mean": "training", "running_var": "training"},
    outputs={
        "out": lambda input: arguments.like_activations(input),
        "mean": arguments.statistic,
        "rstd": arguments.statistic,
    },
    hidden=["mean", "rstd"],
    zeros_if_empty=True,
    validate=arguments.check_forward,
    tolerance=checking.tolerance,
    reference_dtype=torch.float64,
    inputs=checking.FORWARD_INPUTS,
    baseline=torch.nn.functional.batch_norm,
    backward=_gradients,
    cost=lambda input: (2 * input.nbytes, 5 * input.numel),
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
