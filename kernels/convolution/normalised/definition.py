"""`conv2d` followed by `batch_norm`, `batch_norm_relu` or `batch_norm_activation`, each as one op.

They have no backward ops of their own: autograd calls those of the batch norm, and then those of the convolution.

    cuda/, cpu/             the kernels. Start with cuda/kernels.py
    problem.py              a workload's two halves
    arguments.py            validation, outputs and manifest rows
    reference.py            the baselines and the gradients
    checking.py             the inputs and the comparison of the check
    fusions.py              how `patch` finds them
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import autotune

from ...batch_norm import definition as norms
from ...batch_norm import reference as norm_reference
from ...batch_norm.backward import activation_callback, callback, relu_callback
from . import arguments, checking, cpu, cuda, reference
from .problem import NORM_TENSORS, cost


def _op(
    baseline: Callable[..., Tensor],
    backward: Callable[..., Any],
    outputs: Mapping[str, Callable[..., Any]] = arguments.OUTPUTS,
    uncast: Sequence[str] = (*NORM_TENSORS, "residual"),
    applied: str | None = None,
    **options: Any,
) -> Any:
    """`baseline` and `backward` are those of the batch norm's op. `applied` is as for `checking.compare`."""
    return autotune.op(
        *cuda.TEMPLATES,
        *cpu.TEMPLATES,
        modes=["conv_tf32"],
        scalars=["momentum", "eps"],
        mutates={"running_mean": "training", "running_var": "training"},
        outputs=outputs,
        hidden=list(outputs)[1:],
        zeros_if_empty=True,
        autocast="lower",
        uncast=uncast,
        validate=arguments.check,
        canonical=arguments.canonical,
        rows=arguments.rows,
        inputs=checking.INPUTS,
        compare=partial(checking.compare, applied),
        reference_dtype=torch.float64,
        baseline=reference.baseline(baseline),
        backward=reference.backward(backward),
        pure_backward=True,
        torch_if_untuned=True,
        cost=cost,
        **options,
    )


# The compiler fuses a plain batch norm with what follows it, which may save more than this does.
@_op(norm_reference.forward, callback(norms.batch_norm_backward), uncast=NORM_TENSORS, torch_if_compiled=True)
def conv2d_batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channels_last: bool | None = None,
) -> Any:
    """`batch_norm(conv2d(input, weight, bias, ...), running_mean, running_var, norm_weight, norm_bias, ...)`."""
    x = reference.convolved(input, weight, bias, (stride, padding, dilation, groups), channels_last)
    state = running_mean, running_var, norm_weight, norm_bias
    out, *saved = norms.batch_norm.__wrapped__(x, *state, training, momentum, eps)
    return out, x, *saved


@_op(
    norm_reference.relu_forward,
    relu_callback(norms.batch_norm_backward, norms.batch_norm_relu_backward),
    applied="relu",
)
def conv2d_batch_norm_relu(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    *,
    channels_last: bool | None = None,
) -> Any:
    """`relu(conv2d_batch_norm(...) + residual)`. `residual` has the result's shape and dtype."""
    x = reference.convolved(input, weight, bias, (stride, padding, dilation, groups), channels_last)
    state = running_mean, running_var, norm_weight, norm_bias
    out, *saved = norms.batch_norm_relu.__wrapped__(x, *state, training, momentum, eps, residual)
    return out, x, *saved


@_op(
    norm_reference.activation_forward,
    activation_callback(norms.batch_norm_backward, norms.batch_norm_activation_backward),
    outputs={**arguments.OUTPUTS, "affine": arguments.affine},
)
def conv2d_batch_norm_activation(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "silu",
    residual: Tensor | None = None,
    *,
    channels_last: bool | None = None,
) -> Any:
    """`activation(conv2d_batch_norm(...) + residual)`, for the activations of `batch_norm_activation`."""
    x = reference.convolved(input, weight, bias, (stride, padding, dilation, groups), channels_last)
    state = running_mean, running_var, norm_weight, norm_bias
    out, *saved = norms.batch_norm_activation.__wrapped__(x, *state, training, momentum, eps, activation, residual)
    return out, x, *saved
