"""A gated MLP's last product. Its input is a third of the MLP's activations, and one cheap pass can make it again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune.watching import is_func_wrapped

from ..matmul.definition import linear, mm
from ..pointwise.activations import activation_backward, gelu_and_mul, silu_and_mul

FEWEST_REMADE = 2**24  # elements. With fewer, the memory is not worth a backward pass in Python

GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": silu_and_mul.nowait,
    "gelu": gelu_and_mul.nowait,
    "gelu_tanh": lambda gate, up: gelu_and_mul.nowait(gate, up, "tanh"),
}


def gated_linear(function: str, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear(function(gate) * up, weight, bias)`."""
    is_kept_twice = gate.numel() >= FEWEST_REMADE and weight.requires_grad and gate.requires_grad
    if is_kept_twice and torch.is_grad_enabled() and not _is_transformed(gate, up, weight):
        if torch.is_autocast_enabled(gate.device.type):  # in there, autocast would cache casts that have no gradient
            weight, bias = weight.to(gate.dtype), None if bias is None else bias.to(gate.dtype)
        return _Remaking.apply(function, gate, up, weight, bias)
    return linear.nowait(GATES[function](gate, up), weight, bias)


def _is_transformed(*tensors: Tensor) -> bool:
    return any(
        is_func_wrapped(each) or torch.autograd.forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


class _Remaking(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: str, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(gate, up, weight)
        return linear.nowait(GATES[function](gate, up), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """The weight's gradient comes first, so that its operand is gone before the other gradients take memory."""
        gate, up, weight = ctx.saved_tensors
        rows, product = grad_out.reshape(-1, len(weight)), mm.nowait
        grad_weight = product(rows.t(), GATES[ctx.function](gate, up).reshape(len(rows), -1))
        seed = product(rows, weight).view(gate.shape)
        gradients = activation_backward.nowait(seed, gate, up, ctx.function)
        return None, *gradients, grad_weight, rows.sum(0) if ctx.needs_input_grad[4] else None
