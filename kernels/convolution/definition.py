"""`conv2d`, and the ops of its gradients. Each of the three is differentiated by the other two."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import autotune
from autotune import Workload

from ..pointwise.definition import reduced
from . import arguments, baselines, checking
from .cpu import templates as cpu
from .dense import templates as dense
from .depthwise import templates as depthwise
from .geometry import as_numbers, either_suggests_channels_last
from .problem import problem_of
from .routes import router


def _loses_untuned(workload: Workload, device: Any) -> bool:
    return device.kind != "cuda" or not problem_of(workload).depthwise


_op = partial(
    autotune.op,
    modes=["conv_tf32"],
    zeros_if_empty=True,
    validate=arguments.check,
    canonical=arguments.canonical,
    tolerance=checking.tolerance,
    reference_dtype=torch.float64,
    torch_if_untuned=_loses_untuned,
    cost=checking.cost,
)
_gradient_op = partial(_op, autocast="keep", rows=arguments.gradient_rows)


def _output(name: str) -> dict[str, Callable[..., autotune.TensorSpec]]:
    return {name: lambda workload: problem_of(workload).tensors[name]}


def _forward_op() -> Any:
    return conv2d


def _gradients(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    channels_last: bool | None,
    needs: Collection[str],
) -> dict[str, Tensor]:
    last = either_suggests_channels_last(input, weight) if channels_last is None else channels_last
    if isinstance(padding, str):
        padding = as_numbers(padding, weight.shape, dilation)
    # Once for all three gradients, which then see the workloads of a manifest's `direction: backward`.
    grad_out = grad_out.contiguous(memory_format=baselines.memory_format(last))
    options, gradients = (stride, padding, dilation, groups), {}
    if "input" in needs:
        gradients["input"] = conv2d_input_gradient(grad_out, weight, input.shape, *options, channels_last=last)
    if "weight" in needs:
        gradients["weight"] = conv2d_weight_gradient(grad_out, input, weight.shape, *options, channels_last=last)
    if "bias" in needs:
        gradients["bias"] = reduced(grad_out, (weight.shape[0], 1, 1)).view(-1)
    return gradients


def _gradients_of_input_gradient(
    grad_grad_input: Tensor,
    grad_out: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    needs: Collection[str],
) -> dict[str, Tensor]:
    options, gradients = (stride, padding, dilation, groups), {}
    if "grad_out" in needs:
        gradients["grad_out"] = conv2d(grad_grad_input, weight, None, *options)
    if "weight" in needs:
        gradients["weight"] = conv2d_weight_gradient(grad_out, grad_grad_input, weight.shape, *options)
    return gradients


def _gradients_of_weight_gradient(
    grad_grad_weight: Tensor,
    grad_out: Tensor,
    input: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    needs: Collection[str],
) -> dict[str, Tensor]:
    options, gradients = (stride, padding, dilation, groups), {}
    if "grad_out" in needs:
        gradients["grad_out"] = conv2d(input, grad_grad_weight, None, *options)
    if "input" in needs:
        gradients["input"] = conv2d_input_gradient(grad_out, grad_grad_weight, input.shape, *options)
    return gradients


@_op(
    *depthwise.FORWARD,
    *dense.FORWARD,
    *cpu.FORWARD,
    aliases=["Conv2dFwdOp"],
    outputs=_output("out"),
    autocast="lower",
    baseline=baselines.forward,
    backward=_gradients,
    rows=arguments.forward_rows,
    route=router(_forward_op),
)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """`torch.nn.functional.conv2d`, on tuned kernels.

    `channels_last` is the result's layout. By default it follows from the operands' strides, as in PyTorch.
    """
    return baselines.forward(input, weight, bias, stride, padding, dilation, groups, channels_last)


@_gradient_op(
    *depthwise.INPUT_GRADIENT,
    *dense.INPUT_GRADIENT,
    *cpu.INPUT_GRADIENT,
    outputs=_output("grad_input"),
    baseline=baselines.input_gradient,
    backward=_gradients_of_input_gradient,
)
def conv2d_input_gradient(
    grad_out: Tensor,
    weight: Tensor,
    input_size: Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """The gradient of `conv2d`'s input."""
    return baselines.input_gradient(grad_out, weight, input_size, stride, padding, dilation, groups, channels_last)


@_gradient_op(
    *depthwise.WEIGHT_GRADIENT,
    *dense.WEIGHT_GRADIENT,
    *cpu.WEIGHT_GRADIENT,
    outputs=_output("grad_weight"),
    modes=["conv_tf32", "deterministic", "cudnn_deterministic"],
    inputs=checking.small_gradient,
    baseline=baselines.weight_gradient,
    backward=_gradients_of_weight_gradient,
)
def conv2d_weight_gradient(
    grad_out: Tensor,
    input: Tensor,
    weight_size: Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """The gradient of `conv2d`'s weight."""
    return baselines.weight_gradient(grad_out, input, weight_size, stride, padding, dilation, groups, channels_last)
