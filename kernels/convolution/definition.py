"""`conv2d`, and the ops of its two gradients.

reference.py    the same three in PyTorch, and the data and tolerance of the checks
arguments.py    what they accept, by PyTorch's rules for sizes and layouts, which are in geometry.py
routes.py       calls that must be rewritten before a kernel can serve them
layers.py       `nn.Conv2d`; op_classes.py has TileOPs' name for the op
problem.py      the sizes that all kernels start from
cuda/, cpu/     the kernels; each `__init__.py` says which strategy suits what
normalised/     the ops that also do the batch norm after a convolution
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

import autotune
from autotune import Device, Workload

from ..pointwise.definition import reduced
from . import arguments, cpu, cuda, reference
from .geometry import Padding, Size, as_numbers, either_suggests_channels_last
from .problem import problem_of
from .routes import router


def _loses_untuned(workload: Workload, device: Device) -> bool:
    return device.kind != "cuda" or not problem_of(workload).depthwise


_op = partial(
    autotune.op,
    modes=["conv_tf32"],
    zeros_if_empty=True,
    validate=arguments.check,
    canonical=arguments.canonical,
    tolerance=reference.tolerance,
    reference_dtype=torch.float64,
    torch_if_untuned=_loses_untuned,
    pure_backward=True,
    cost=reference.cost,
)
_gradient_op = partial(_op, autocast="keep", rows=arguments.gradient_rows)


def _output(name: str) -> dict[str, Callable[..., autotune.TensorSpec]]:
    return {name: lambda workload: problem_of(workload).tensors[name]}


def _forward_op() -> Callable[..., Tensor]:
    return conv2d


# Each op is differentiated by the other two, so gradients of any order run on tuned kernels.


def gradients_of_conv2d(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Size,
    padding: Padding,
    dilation: Size,
    groups: int,
    channels_last: bool | None,
    needs: Collection[str],
) -> dict[str, Tensor]:
    last = either_suggests_channels_last(input, weight) if channels_last is None else channels_last
    if isinstance(padding, str):
        padding = as_numbers(padding, weight.shape, dilation)
    # Once for all three gradients, which then see the workloads of a manifest's `direction: backward`.
    grad_out = grad_out.contiguous(memory_format=reference.memory_format(last))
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
    stride: Size,
    padding: Size,
    dilation: Size,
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
    stride: Size,
    padding: Size,
    dilation: Size,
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
    *cuda.TEMPLATES["forward"],
    *cpu.TEMPLATES["forward"],
    aliases=["Conv2dFwdOp"],
    outputs=_output("out"),
    autocast="lower",
    baseline=reference.forward,
    backward=gradients_of_conv2d,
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
    return reference.forward(input, weight, bias, stride, padding, dilation, groups, channels_last)


@_gradient_op(
    *cuda.TEMPLATES["input"],
    *cpu.TEMPLATES["input"],
    outputs=_output("grad_input"),
    baseline=reference.input_gradient,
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
    return reference.input_gradient(grad_out, weight, input_size, stride, padding, dilation, groups, channels_last)


@_gradient_op(
    *cuda.TEMPLATES["weight"],
    *cpu.TEMPLATES["weight"],
    outputs=_output("grad_weight"),
    modes=["conv_tf32", "deterministic", "cudnn_deterministic"],
    inputs=reference.small_gradient,
    baseline=reference.weight_gradient,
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
    return reference.weight_gradient(grad_out, input, weight_size, stride, padding, dilation, groups, channels_last)
