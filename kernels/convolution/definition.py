"""`conv2d`, and the ops of its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import autotune

from .cpu import templates as cpu
from .dense import templates as dense
from .depthwise import templates as depthwise
from .problem import problem_of

_op = partial(autotune.op, reference_dtype=torch.float64, modes=["conv_tf32"])
_NONE = autotune.Template(f"{__package__}.problem:supported", covers=lambda: False, name="none", space={}, device="cpu")


def _output(name: str):  # type: ignore[no-untyped-def]
    return {name: lambda workload: problem_of(workload).tensors[name]}


def _tolerance(workload):  # type: ignore[no-untyped-def]
    problem = problem_of(workload)
    return (4e-3, 0, 4e-3) if problem.dtype == "float32" and problem.tf32 and not problem.depthwise else None


@_op(*depthwise.FORWARD, *dense.FORWARD, *cpu.FORWARD, _NONE, outputs=_output("out"), tolerance=_tolerance)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    return torch.nn.functional.conv2d(input, weight, bias, stride, padding, dilation, groups)


@_op(*depthwise.INPUT_GRADIENT, *dense.INPUT_GRADIENT, *cpu.INPUT_GRADIENT, _NONE, outputs=_output("grad_input"), tolerance=_tolerance)
def conv2d_input_gradient(
    grad_out: Tensor,
    weight: Tensor,
    input_size: Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    return torch.nn.grad.conv2d_input(input_size, weight, grad_out, stride, padding, dilation, groups)


@_op(
    *depthwise.WEIGHT_GRADIENT,
    *dense.WEIGHT_GRADIENT,
    *cpu.WEIGHT_GRADIENT,
    _NONE,
    outputs=_output("grad_weight"),
    tolerance=_tolerance,
    modes=["conv_tf32", "deterministic"],
)
def conv2d_weight_gradient(
    grad_out: Tensor,
    input: Tensor,
    weight_size: Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    return torch.nn.grad.conv2d_weight(input, weight_size, grad_out, stride, padding, dilation, groups)
