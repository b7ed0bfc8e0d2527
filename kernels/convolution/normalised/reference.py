"""The two halves in PyTorch, one after the other, and how autograd goes back through them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..definition import conv2d, gradients_of_conv2d
from ..geometry import Size
from ..reference import forward

_RENAMED = {"input": "convolved", "weight": "norm_weight", "bias": "norm_bias"}  # from a batch norm's names
_OPTIONS = ("stride", "padding", "dilation", "groups")


def is_channels_last(input: Tensor, weight: Tensor, channels_last: bool | None) -> bool:
    """Unlike PyTorch, it ignores the strides of dimensions of size 1, which a compiler may change."""
    if channels_last is not None:
        return channels_last
    return any(each.is_contiguous(memory_format=torch.channels_last) > each.is_contiguous() for each in (input, weight))


def convolved(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple[Size, Size, Size, int],
    channels_last: bool | None,
) -> Tensor:
    return forward(input, weight, bias, *options, is_channels_last(input, weight, channels_last))


def baseline(of_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """From that of a batch norm's op."""

    def both(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        stride: Size,
        padding: Size,
        dilation: Size,
        groups: int,
        channels_last: bool | None,
        **others: Any,
    ) -> Tensor:
        result = convolved(input, weight, bias, (stride, padding, dilation, groups), channels_last)
        return of_norm(input=result, weight=norm_weight, bias=norm_bias, **others)

    return both


def backward(of_norm: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """From that of a batch norm's op. It names what both halves name, so no more is saved than they would save."""
    asked = {name: _RENAMED.get(name, name) for name in inspect.signature(of_norm).parameters}

    def gradients(**given: Any) -> dict[str, Any]:
        input, weight, options = given["input"], given["weight"], {name: given[name] for name in _OPTIONS}
        last = is_channels_last(input, weight, given["channels_last"])
        # Inference keeps no convolution, and a second derivative must go through one.
        if torch.is_grad_enabled() or not given["training"]:
            given["convolved"] = conv2d(input, weight, given["bias"], **options, channels_last=last)
        found = of_norm(**{theirs: given[ours] for theirs, ours in asked.items() if ours in given})
        found = {_RENAMED.get(name, name): gradient for name, gradient in found.items()}
        grad_out = found.pop("convolved")
        return found | gradients_of_conv2d(grad_out, input, weight, channels_last=last, needs=given["needs"], **options)

    names = dict.fromkeys([*asked.values(), "input", "weight", "bias", *_OPTIONS, "channels_last", "needs"])
    vars(gradients)["__signature__"] = _signature(list(names))
    vars(gradients)["may_change"] = [_RENAMED.get(name, name) for name in vars(of_norm)["may_change"]]
    return gradients


def _signature(names: Sequence[str]) -> inspect.Signature:
    kind, defaults = inspect.Parameter.KEYWORD_ONLY, {"changed": ()}
    return inspect.Signature(
        [inspect.Parameter(name, kind, default=defaults.get(name, inspect.Parameter.empty)) for name in names]
    )
