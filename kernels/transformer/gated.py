"""A gated MLP's last product. Its input is a third of the MLP's activations, and one cheap pass can make it again."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from autotune.watching import is_func_wrapped

from ..matmul.backward import of_factors
from ..matmul.definition import linear, mm
from ..matmul.fused import GATE, UP, linear_glu_factors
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
        return _remaking(function, gate, up, weight, bias)
    return linear.nowait(GATES[function](gate, up), weight, bias)


def gated_mlp(function: str, x: Tensor, weight: Tensor, up_weight: Tensor, last: Tensor, bias: Tensor | None) -> Tensor:
    """The same with the two products before it, in one kernel with their gate. It keeps no more than that does."""
    gated, gate, up = _Factors.apply(function, x, weight, up_weight)
    return _remaking(function, gate, up, last, bias, gated)


def _remaking(
    function: str, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, gated: Tensor | None = None
) -> Tensor:
    if torch.is_autocast_enabled(gate.device.type):  # in there, autocast would cache casts that have no gradient
        weight, bias = weight.to(gate.dtype), None if bias is None else bias.to(gate.dtype)
    return _Remaking.apply(function, gate, up, weight, bias, gated)


def _is_transformed(*tensors: Tensor) -> bool:
    return any(
        is_func_wrapped(each) or torch.autograd.forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


class _Remaking(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: str, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, gated: Tensor | None
    ) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(gate, up, weight)
        return linear.nowait(GATES[function](gate, up) if gated is None else gated, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """The weight's gradient comes first, so that its operand is gone before the other gradients take memory."""
        gate, up, weight = ctx.saved_tensors
        rows, product = grad_out.reshape(-1, len(weight)), mm.nowait
        grad_weight = product(rows.t(), GATES[ctx.function](gate, up).reshape(len(rows), -1))
        seed = product(rows, weight).view(gate.shape)
        gradients = activation_backward.nowait(seed, gate, up, ctx.function)
        return None, *gradients, grad_weight, rows.sum(0) if ctx.needs_input_grad[4] else None, None


class _Factors(torch.autograd.Function):
    """Only the two products take gradients, so they can be freed before this backward pass runs."""

    @staticmethod
    def forward(ctx: Any, function: str, x: Tensor, weight: Tensor, up_weight: Tensor) -> tuple[Tensor, ...]:
        gated, gate, up = linear_glu_factors.nowait(x, weight, up_weight, function)
        ctx.save_for_backward(x, weight, up_weight)
        ctx.mark_non_differentiable(gated)
        ctx.set_materialize_grads(False)
        return gated, gate, up

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(("input", GATE.weight, UP.weight), ctx.saved_tensors, strict=True))
        shapes, strides = (
            {name: x.shape for name, x in tensors.items()},
            {name: x.stride() for name, x in tensors.items()},
        )
        needs = set(compress(tensors, ctx.needs_input_grad[1:]))
        seeds = [(factor, seed) for factor, seed in zip((GATE, UP), grads, strict=True) if seed is not None]
        return None, *map(of_factors(mm.nowait, "input", seeds, tensors, shapes, strides, needs).get, tensors)
