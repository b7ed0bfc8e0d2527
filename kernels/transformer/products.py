"""Where `patch(fuse=True)` joins a linear layer to what follows it: only calls for which that was measured to gain.

Each `_run` gets the dtype that the model's code would give, and gives None if its op would give another.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune import Pattern, register_pattern
from autotune.watching import FusedCall

from ..matmul.definition import linear
from ..matmul.fused import linear_activation, linear_glu, linear_glu_factors
from ..pieces.derivatives import records_gradient
from ..pointwise.activations import gelu, silu
from . import gated, spellings


def _register(name: str, call: FusedCall, accepts: Any, run: Any, *written: Callable[..., Any]) -> None:
    register_pattern(Pattern(name, written, run, fuses=True, saves=(), accepts=accepts, is_idle=call.is_idle))


def _keeps_no_more(weights: tuple[Tensor, ...], *others: Any) -> bool:
    """The ops save their input in any case. PyTorch does only for a weight's gradient."""
    return (weights[0].requires_grad and weights[-1].requires_grad) or not records_gradient(*weights, *others)


def _dtype_of_product(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


# An activation, or a residual


def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, function: str, residual: Tensor | None) -> Tensor:
    saves = function != "identity" and records_gradient(x, weight, bias)  # its route would take a second call
    return linear_activation.nowait(x, weight, bias, function, residual, saves=saves)


def _separate(x: Tensor, weight: Tensor, bias: Tensor | None, function: str, residual: Tensor | None) -> Tensor:
    """PyTorch computes an activation unless it was written out, so the op may well have no winner."""
    product = linear(x, weight, bias)
    if function in ("gelu", "gelu_tanh"):
        return gelu(product, "none" if function == "gelu" else "tanh")
    return silu(product) if function == "silu" else product


ACTIVATED = FusedCall(linear_activation, _separate, _fused, draws=(gelu, silu))


def _accepts(function: str, x: Tensor, weight: Tensor, bias: Any, residual: Any = None) -> bool:
    if function == "relu" and records_gradient(x, weight, bias):  # PyTorch's keeps only its result
        return False
    return _keeps_no_more((weight,), x, bias, residual) and ACTIVATED.serves(x, weight, bias, function, residual)


def _run(
    function: str, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Any, residual: Any = None
) -> Tensor | None:
    own = _dtype_of_product(x) if residual is None else residual.dtype
    return _fused(x, weight, bias, function, residual) if own == dtype else None


def _accepts_addmm(function: str, x: Tensor, weight: Tensor, bias: Tensor, shape: Any) -> bool:
    return x.ndim == weight.ndim == 2 and not isinstance(shape, torch.dtype) and _accepts(function, x, weight.t(), bias)


def _run_addmm(function: str, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor, shape: Any) -> Tensor | None:
    return None if (out := _run(function, dtype, x, weight.t(), bias)) is None else out.view(shape)


# A gated MLP


def _fused_gate(x: Tensor, weight: Tensor, up_weight: Tensor, function: str, remakes: bool) -> Any:
    """With `remakes`, both ways have the same backward pass, so only the forward passes are compared."""
    if remakes:
        return linear_glu_factors(x.detach(), weight.detach(), up_weight.detach(), function)
    return linear_glu.nowait(x, weight, up_weight, function, saves=records_gradient(x, weight, up_weight))


def _separate_gate(x: Tensor, weight: Tensor, up_weight: Tensor, function: str, remakes: bool) -> Tensor:
    if remakes:
        x, weight, up_weight = x.detach(), weight.detach(), up_weight.detach()
    return gated.GATES[function](linear(x, weight), linear(x, up_weight))


GATED = FusedCall((linear_glu, linear_glu_factors), _separate_gate, _fused_gate)


def _remakes(x: Tensor, weight: Tensor, last: Tensor | None) -> bool:
    """As `gated_linear` decides. A compiled graph chooses for itself what it keeps."""
    if last is None or torch.compiler.is_compiling() or x.is_nested or not (last.ndim == 2 and last.requires_grad):
        return False
    return records_gradient(weight) and x.shape[:-1].numel() * weight.shape[:1].numel() >= gated.FEWEST_REMADE


def _accepts_gate(
    function: str, x: Tensor, weight: Tensor, up_weight: Tensor, last: Any = None, bias: Any = None
) -> bool:
    if last is not None and _dtype_of_product(last) != _dtype_of_product(x):  # the model's code casts in between
        return False
    remakes = _remakes(x, weight, last)
    return _keeps_no_more((weight, up_weight), x) and GATED.serves(x, weight, up_weight, function, remakes)


def _run_gate(
    function: str, dtype: torch.dtype, x: Tensor, weight: Tensor, up_weight: Tensor, last: Any = None, bias: Any = None
) -> Tensor | None:
    if dtype != _dtype_of_product(x):
        return None
    if _remakes(x, weight, last):
        return gated.gated_mlp(function, x.to(dtype), weight.to(dtype), up_weight.to(dtype), last, bias)
    hidden = _fused_gate(x, weight, up_weight, function, remakes=False)
    return hidden if last is None else linear.nowait(hidden, last, bias)


for _function, _written in spellings.ACTIVATIONS.items():
    _rules = partial(_accepts_gate, _function), partial(_run_gate, _function)
    _register("linear_glu", GATED, *_rules, *map(spellings.gated_mlp, _written), *map(spellings.linear_glu, _written))
for _function, _written in {**spellings.ACTIVATIONS, "relu": (torch.relu,)}.items():
    _rules = partial(_accepts, _function), partial(_run, _function)
    _register("linear_activation", ACTIVATED, *_rules, *map(spellings.activated_linear, _written))
    _rules = partial(_accepts_addmm, _function), partial(_run_addmm, _function)
    _register("linear_activation", ACTIVATED, *_rules, *map(spellings.activated_addmm, _written))
_rules = partial(_accepts, "identity"), partial(_run, "identity")
_register("linear_activation", ACTIVATED, *_rules, spellings.added_linear)
