"""The ops of the backward passes, and the options that all of the family's ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import autotune
from autotune import Device, TensorSpec, Workload

from . import arguments, checking, cpu, cuda, reference
from .problem import outputs_of, plainest, varied


def _output(name: str, workload: Workload) -> TensorSpec | None:
    return outputs_of(workload)[name]


def _loses_untuned(workload: Workload, device: Device) -> bool:
    return cuda.loses_untuned(workload, device) if device.kind == "cuda" else cpu.loses_untuned(workload)


def rowwise_op(*outputs: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    def declare(function: Callable[..., Any]) -> Any:
        return autotune.op(
            *cuda.TEMPLATES,
            *cpu.TEMPLATES,
            outputs={name: partial(_output, name) for name in outputs},
            zeros_if_empty=True,
            autocast="keep",  # routes.py follows it without a float32 copy of the input
            validate=arguments.validate,
            canonical=arguments.canonical,
            rows=arguments.rows_for(function.__name__),
            same_as=plainest,
            varies=varied,
            tolerance=checking.tolerance,
            torch_if_untuned=_loses_untuned,
            **options,
        )(function)

    return declare


@rowwise_op(
    "grad_input",
    "grad_weight",
    "grad_bias",
    "grad_copy",
    inputs=checking.LAYER_NORM_BACKWARD_INPUTS,
    baseline=reference.layer_norm_backward,
)
def layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    grad_sum: Tensor | None = None,
    with_grad_weight: bool = True,
    bias_dtype: torch.dtype | None = None,
    copy_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of layer norm's input, its weight and, with `bias_dtype`, its bias.

    After a residual add, `input` is the sum, and `grad_sum` is added to its gradient. With `copy_dtype`, that gradient
    is also given in a second dtype.
    """
    options = (grad_sum, with_grad_weight, bias_dtype, copy_dtype)
    return reference.norm_gradients(grad_out, input, normalized_shape, weight, mean, rstd, *options)


@rowwise_op(
    "grad_input",
    "grad_weight",
    "grad_copy",
    inputs=checking.RMS_NORM_BACKWARD_INPUTS,
    baseline=reference.rms_norm_backward,
)
def rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    rstd: Tensor,
    grad_sum: Tensor | None = None,
    with_grad_weight: bool = True,
    copy_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of RMS norm's input and weight. The other arguments are those of `layer_norm_backward`."""
    options = (grad_sum, with_grad_weight, None, copy_dtype, weight_offset, round_first)
    gradients = reference.norm_gradients(grad_out, input, normalized_shape, weight, None, rstd, *options)
    return gradients[0], gradients[1], gradients[3]


@rowwise_op("grad_input", inputs=checking.SOFTMAX_BACKWARD_INPUTS, baseline=reference.softmax_backward)
def softmax_backward(grad_out: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype | None = None) -> Tensor:
    """The gradient of softmax's input, from its result."""
    return reference.softmax_gradient(grad_out, out, dim, input_dtype, is_log=False)


@rowwise_op("grad_input", inputs=checking.LOG_SOFTMAX_BACKWARD_INPUTS, baseline=reference.log_softmax_backward)
def log_softmax_backward(grad_out: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype | None = None) -> Tensor:
    """The gradient of log-softmax's input, from its result."""
    return reference.softmax_gradient(grad_out, out, dim, input_dtype, is_log=True)


@rowwise_op("grad_input", inputs=checking.LOSS_BACKWARD_INPUTS, baseline=reference.cross_entropy_backward)
def cross_entropy_backward(
    grad_out: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    peak: Tensor,
    log_sum: Tensor,
    divisor: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The gradient of the logits. A row's log-sum-exp is `peak + log_sum`, and a mean was divided by `divisor`."""
    saved = (peak, log_sum, divisor)
    return reference.cross_entropy_gradient(grad_out, input, target, weight, *saved, ignore_index, label_smoothing)
