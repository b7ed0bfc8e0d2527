"""How models write what the ops compute. `patch` sees through casts, and the order of sums and products."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Unary = Callable[[Tensor], Tensor]


def rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def scaled_rms_norm(x: Tensor, eps: float, weight: Tensor) -> Tensor:
    return rms_norm(x, eps) * weight


def offset_rms_norm(x: Tensor, eps: float, weight: Tensor) -> Tensor:
    return rms_norm(x, eps) * (1 + weight)


def layer_norm(x: Tensor, eps: float) -> Tensor:
    return rms_norm(x - x.mean(-1, keepdim=True), eps)


def scaled_layer_norm(x: Tensor, eps: float, weight: Tensor) -> Tensor:
    return layer_norm(x, eps) * weight


def shifted_layer_norm(x: Tensor, eps: float, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(x, eps) * weight + bias


def add_scaled_rms_norm(x: Tensor, residual: Tensor, eps: float, weight: Tensor) -> tuple[Tensor, Tensor]:
    return scaled_rms_norm(total := x + residual, eps, weight), total


def add_offset_rms_norm(x: Tensor, residual: Tensor, eps: float, weight: Tensor) -> tuple[Tensor, Tensor]:
    return offset_rms_norm(total := x + residual, eps, weight), total


def add_rms_norm(x: Tensor, residual: Tensor, shape: Any, weight: Any, eps: Any) -> tuple[Tensor, Tensor]:
    return functional.rms_norm(total := x + residual, shape, weight, eps), total


def add_layer_norm(
    x: Tensor, residual: Tensor, shape: Any, weight: Any, bias: Any, eps: float
) -> tuple[Tensor, Tensor]:
    return functional.layer_norm(total := x + residual, shape, weight, bias, eps), total


def called_rms_norm(x: Tensor, shape: Any, weight: Any, eps: Any) -> Tensor:
    return functional.rms_norm(x, shape, weight, eps)


def called_layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    return functional.layer_norm(x, shape, weight, bias, eps)


def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def _gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def _gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _factored_gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


ACTIVATIONS: dict[str, tuple[Unary, ...]] = {
    "silu": (_silu,),
    "gelu": (_gelu,),
    "gelu_tanh": (_gelu_tanh, _factored_gelu_tanh),
}


def gated(activation: Unary) -> Callable[..., Tensor]:
    def spelling(gate: Tensor, up: Tensor) -> Tensor:
        return activation(gate) * up

    return spelling


def gated_linear(activation: Unary) -> Callable[..., Tensor]:
    def spelling(gate: Tensor, up: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return functional.linear(activation(gate) * up, weight, bias)

    return spelling


def linear_glu(activation: Unary) -> Callable[..., Tensor]:
    def spelling(x: Tensor, weight: Tensor, up_weight: Tensor) -> Tensor:
        return activation(functional.linear(x, weight)) * functional.linear(x, up_weight)

    return spelling


def gated_mlp(activation: Unary) -> Callable[..., Tensor]:
    def spelling(x: Tensor, weight: Tensor, up_weight: Tensor, last: Tensor, bias: Any) -> Tensor:
        return functional.linear(linear_glu(activation)(x, weight, up_weight), last, bias)

    return spelling


def activated_linear(activation: Unary) -> Callable[..., Tensor]:
    def spelling(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return activation(functional.linear(x, weight, bias))

    return spelling


def activated_addmm(activation: Unary) -> Callable[..., Tensor]:
    """As GPT-2's layers are written."""

    def spelling(x: Tensor, weight: Tensor, bias: Tensor, shape: Any) -> Tensor:
        return activation(torch.addmm(bias, x, weight).view(shape))

    return spelling


def added_linear(x: Tensor, weight: Tensor, bias: Any, residual: Tensor) -> Tensor:
    return functional.linear(x, weight, bias) + residual


def rotated_by_slices(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def rotated_by_chunks(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotated_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin
