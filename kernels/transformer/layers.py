"""What `patch` finds in a transformer's own code, and the op that serves each. Larger patterns come first.

Each function gets the dtype that the model's code would give, and gives None for shapes that its op does not take.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune import Pattern, register_loss, register_pattern

from ..matmul.definition import linear
from ..pointwise.activations import gelu, silu
from ..rowwise.definition import add_layer_norm, add_rms_norm, cross_entropy, layer_norm, rms_norm
from . import products, spellings  # noqa: F401 - `products` registers patterns of its own
from .definition import rotary_embedding
from .gated import GATES, gated_linear
from .loss import linear_cross_entropy

__all__: list[str] = []

_ACTIVATIONS: dict[str, Any] = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu}
_SAVED = {  # for the backward pass
    **dict.fromkeys(("layer_norm", "rms_norm", "silu", "gelu"), ("x", "weight")),
    **dict.fromkeys(("add_layer_norm", "add_rms_norm"), ("weight",)),
    **dict.fromkeys(("silu_and_mul", "gelu_and_mul"), ("gate", "up")),
    "rotary_embedding": ("cos", "sin"),
}


def _register(name: str, run: Callable[..., Any], *written: Callable[..., Any], fuses: bool = False) -> None:
    saves = tuple(each for each in _SAVED[name] if each in inspect.signature(written[0]).parameters)
    register_pattern(Pattern(name, written, run, fuses, saves))


# Norms


def _scales_rows(x: Tensor, *vectors: Tensor | None) -> bool:
    row = x.shape[-1:]
    for vector in vectors:
        if vector is not None and vector.shape != row:
            return False
    return x.ndim > 0 and x.stride(-1) == 1


def _norm(op: Any, dtype: torch.dtype, x: Tensor, eps: float, *vectors: Tensor, **options: float) -> Tensor | None:
    if not _scales_rows(x, *vectors):
        return None
    if op is layer_norm and x.is_cpu and x.itemsize == 2 and torch.is_grad_enabled():
        vectors = tuple(
            each.float() for each in vectors
        )  # where PyTorch serves, it would sum their gradients in 16 bits
    if x.is_contiguous():
        return op.nowait(x, x.shape[-1:], *vectors, eps=eps, out_dtype=dtype, **options)
    # The model's code keeps the order of its input's memory, as for heads that have been transposed.
    order = [*sorted(range(x.ndim - 1), key=x.stride, reverse=True), x.ndim - 1]
    result = op.nowait(x.permute(order), x.shape[-1:], *vectors, eps=eps, out_dtype=dtype, **options)
    return result.permute([order.index(axis) for axis in range(x.ndim)])


def _norm_into(op: Any, dtype: torch.dtype, *arguments: Any) -> Tensor:
    """PyTorch's own function, before a product. Under autocast it would write float32, for the product to round."""
    return op.nowait(*arguments, out_dtype=dtype)


def _add_and_norm(
    op: Any, dtype: torch.dtype, x: Tensor, residual: Tensor, shape: Sequence[int], *rest: Any, **options: float
) -> tuple[Tensor, Tensor] | None:
    if x.shape != residual.shape or not (x.is_contiguous() and residual.is_contiguous()):
        return None
    return op.nowait(x, residual, shape, *rest, out_dtype=dtype, **options)


def _add_and_scale(
    offset: float, dtype: torch.dtype, x: Tensor, residual: Tensor, eps: float, weight: Tensor
) -> tuple[Tensor, Tensor] | None:
    if _scales_rows(x, weight) and (
        found := _add_and_norm(add_rms_norm, dtype, x, residual, weight.shape, weight, eps, weight_offset=offset)
    ):
        return found
    normed = _norm(rms_norm, dtype, total := x + residual, eps, weight, weight_offset=offset)
    return None if normed is None else (normed, total)


_register("add_layer_norm", partial(_add_and_norm, add_layer_norm), spellings.add_layer_norm, fuses=True)
_register("add_rms_norm", partial(_add_and_norm, add_rms_norm), spellings.add_rms_norm, fuses=True)
_register("layer_norm", partial(_norm_into, layer_norm), spellings.called_layer_norm, fuses=True)
_register("rms_norm", partial(_norm_into, rms_norm), spellings.called_rms_norm, fuses=True)
for _spelling in (spellings.shifted_layer_norm, spellings.scaled_layer_norm, spellings.layer_norm):
    _register("layer_norm", partial(_norm, layer_norm), _spelling)
_register("add_rms_norm", partial(_add_and_scale, 1.0), spellings.add_offset_rms_norm, fuses=True)
_register("add_rms_norm", partial(_add_and_scale, 0.0), spellings.add_scaled_rms_norm, fuses=True)
_register("rms_norm", partial(_norm, rms_norm, weight_offset=1.0), spellings.offset_rms_norm)
for _spelling in (spellings.scaled_rms_norm, spellings.rms_norm):
    _register("rms_norm", partial(_norm, rms_norm), _spelling)


# Activations. Under autocast, a power in the model's code makes the result float32.


def _in(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _widened(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.float() if dtype == torch.float32 else x


def _activate(function: str, dtype: torch.dtype, x: Tensor) -> Tensor:
    options = {"approximate": "tanh"} if function == "gelu_tanh" else {}
    return _in(dtype, _ACTIVATIONS[function].nowait(_widened(dtype, x), **options))


def _gate(function: str, dtype: torch.dtype, gate: Tensor, up: Tensor) -> Tensor | None:
    return _in(dtype, GATES[function](_widened(dtype, gate), up)) if gate.shape == up.shape else None


def _gate_and_project(
    function: str, dtype: torch.dtype, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    if gate.shape != up.shape:
        return None
    if gate.dtype == up.dtype == dtype and weight.ndim == 2:
        return gated_linear(function, gate, up, weight, bias)
    return (
        linear.nowait(GATES[function](gate, up), weight, bias) if torch.is_autocast_enabled(gate.device.type) else None
    )


for _function, _written in spellings.ACTIVATIONS.items():
    _name = f"{_function.removesuffix('_tanh')}_and_mul"
    _register(_name, partial(_gate_and_project, _function), *map(spellings.gated_linear, _written), fuses=True)
    _register(_name, partial(_gate, _function), *map(spellings.gated, _written))
    _register(_function.removesuffix("_tanh"), partial(_activate, _function), *_written)


# Rotary embeddings


def _rotate(interleaved: bool, dtype: torch.dtype, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    shape, table = x.shape, cos.shape
    if (
        not 0 < len(table) <= len(shape)
        or table != sin.shape
        or table[-1] != shape[-1]
        or shape[-1] % 2
        or x.stride(-1) != 1
    ):
        return None
    for own, full in zip(table, shape[-len(table) :], strict=True):
        if own != 1 and own != full:
            return None
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():  # only then is it saved
        x = x.clone()
    return _in(dtype, rotary_embedding.nowait(x if cos.dtype == dtype else _widened(dtype, x), cos, sin, interleaved))


_register("rotary_embedding", partial(_rotate, False), spellings.rotated_by_slices, spellings.rotated_by_chunks)
_register("rotary_embedding", partial(_rotate, True), spellings.rotated_neighbours)

register_loss(cross_entropy.nowait, linear_cross_entropy.nowait)
