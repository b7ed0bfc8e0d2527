"""Has `patch(model, fuse=True)` join a `Conv2d` to the batch norm after it, where that was measured to gain."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune import Fusion, register_fusion
from autotune.watching import FusedCall

from ...batch_norm.definition import batch_norm, batch_norm_activation, batch_norm_relu
from ...batch_norm.layers import BatchNorm2d, begin_batch
from ...batch_norm.steps import ADD, OTHER_ACTIVATIONS, RELU
from ...pieces.derivatives import records_gradient
from ...pieces.modules import weight_and_bias
from ..definition import conv2d
from .definition import conv2d_batch_norm, conv2d_batch_norm_activation, conv2d_batch_norm_relu

_NORM_ARGUMENTS = 7  # of `F.batch_norm`, after its input
_TRAINING = 11  # its place among the ops' arguments
_ANY_MOMENTUM = 0.1  # a cumulative average has another at each step


def _separately(norm: Any, input: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Any:
    tensors, of_convolution, of_norm = others[:4], others[4:8], others[8:]
    return norm(conv2d(input, weight, bias, *of_convolution), *tensors, *of_norm)


_PLAIN = FusedCall(conv2d_batch_norm, partial(_separately, batch_norm))
_RELU = FusedCall(conv2d_batch_norm_relu, partial(_separately, batch_norm_relu))
_OTHER = FusedCall(conv2d_batch_norm_activation, partial(_separately, batch_norm_activation))


def _call_of(activation: str | None) -> FusedCall:
    return _PLAIN if activation is None else _RELU if activation == "relu" else _OTHER


def _arguments(activation: str | None, conv: Any, given: tuple[Any, ...], is_real: bool) -> tuple[Any, ...]:
    """The op's, from a layer and its input or from `F.batch_norm`'s, and then any residual."""
    if isinstance(given[0], torch.nn.Module):
        input, norm, added = given[1], begin_batch(given[0], given[1], is_real), given[2:]
    else:
        input, norm, added = given[0], given[1 : 1 + _NORM_ARGUMENTS], given[1 + _NORM_ARGUMENTS :]
    convolution = conv.stride, conv.padding, conv.dilation, conv.groups
    options = norm[4], norm[5] if is_real else _ANY_MOMENTUM, norm[6]
    named = () if activation in (None, "relu") else (activation,)
    return input, *weight_and_bias(conv), *norm[:4], *convolution, *options, *named, *added


def _accepts(activation: str | None, adds: bool, conv: Any, *given: Any) -> bool:
    input = given[1] if isinstance(given[0], torch.nn.Module) else given[0]
    if not isinstance(input, Tensor) or input.ndim != 4:
        return False
    if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return False
    if type(conv).is_monkeypatched() or "_conv_forward" in conv.__dict__:
        return False
    # The sum of two layouts would have the first one's, whereas the op's is always the convolution's.
    if adds and not (isinstance(given[-1], Tensor) and given[-1].is_contiguous(memory_format=torch.channels_last)):
        return False
    arguments = _arguments(activation, conv, given, False)
    if not arguments[_TRAINING] and records_gradient(*arguments):  # a backward pass would have to convolve again
        return False
    return _call_of(activation).serves(*arguments)


def _run(activation: str | None, conv: Any, *given: Any) -> Tensor:
    op = conv2d_batch_norm_activation
    if activation in (None, "relu"):
        op = conv2d_batch_norm if activation is None else conv2d_batch_norm_relu
    return op.nowait(*_arguments(activation, conv, given, True))


def register(conv: type[torch.nn.Module]) -> None:
    activations = (RELU, *OTHER_ACTIVATIONS)
    for steps in [(), *((each,) for each in activations), *((ADD, each) for each in activations)]:
        name = steps[-1].name if steps else None
        run, accepts = partial(_run, name), partial(_accepts, name, ADD in steps)
        for norm in (BatchNorm2d, torch.nn.functional.batch_norm):
            register_fusion(Fusion((norm,), steps, run, accepts, after=(conv,), is_idle=_call_of(name).is_idle))
