"""Calls of `conv2d` that no kernel sees as they are: those on one image, and those that are being traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune import watching

from .geometry import Padding, Size, as_numbers, either_suggests_channels_last, pair


def _unbatched(op: Callable[..., Tensor], /, **arguments: object) -> Tensor:
    return op(**arguments).squeeze(0)


def router(get_op: Callable[[], Any]) -> Callable[..., Any]:
    """The op's `route`, which is needed before the op exists."""

    def route(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Size,
        padding: Padding,
        dilation: Size,
        groups: int,
        channels_last: bool | None,
    ) -> tuple[Callable[..., Tensor], Mapping[str, object]] | None:
        rank = getattr(input, "ndim", None)
        if rank == 3:
            input = input.unsqueeze(0)
        elif not torch.compiler.is_compiling() and not (isinstance(padding, str) and _is_intercepted()):
            return None
        else:
            is_text = padding == "valid" or (padding == "same" and pair(stride) == (1, 1))
            if rank != 4 or getattr(weight, "ndim", None) != 4 or (channels_last is not None and not is_text):
                return None
            if is_text:  # an operator's schema takes only numbers
                padding = as_numbers(padding, weight.shape, dilation)
            if channels_last is None:  # a compiler may change the strides of dimensions of size 1
                channels_last = either_suggests_channels_last(input, weight)
        arguments = {"input": input, "weight": weight, "bias": bias, "stride": stride, "padding": padding}
        arguments |= {"dilation": dilation, "groups": groups, "channels_last": channels_last}
        return partial(_unbatched, get_op()) if rank == 3 else get_op(), arguments

    return route


def _is_intercepted() -> bool:
    return bool(watching.dispatch_mode_count() or watching.is_jit_tracing())
