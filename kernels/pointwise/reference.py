"""The PyTorch side: what kernels are timed and checked on, how close they must come, and what they race against."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from autotune import Workload

from .formula.derivatives import UNARY_GRADIENTS, reads
from .formula.interpreter import interpreter
from .problem import FormulaOf, problem_of

# Those of torch.testing.
_TOLERANCES = {"float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)}
_UNIT_INTERVAL = ("acos", "asin")
_POSITIVE = ("log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sqrt")

_INTERPRETED = {function: interpreter(formula) for function, formula in UNARY_GRADIENTS.items()}
# The gradients for which PyTorch has a single kernel.
_OWN_BACKWARD: dict[str, Callable[[Tensor, Tensor | None], Tensor]] = {
    "hardswish": lambda g, x: torch.ops.aten.hardswish_backward(g, x),
    "relu": lambda g, y: torch.ops.aten.threshold_backward(g, y, 0),
    "sigmoid": lambda g, y: torch.ops.aten.sigmoid_backward(g, y),
    "tanh": lambda g, y: torch.ops.aten.tanh_backward(g, y),
}


def unary_gradient(grad_out: Tensor, saved: Tensor | None, function: str) -> Tensor:
    return _INTERPRETED[function]({"grad_out": grad_out, "saved": saved})["grad_input"]


def torch_unary_backward(grad_out: Tensor, saved: Tensor | None, function: str) -> Tensor:
    if function in _OWN_BACKWARD:
        return _OWN_BACKWARD[function](grad_out, saved)
    return unary_gradient(grad_out, saved, function)


def torch_sum(input: Tensor, shape: tuple[int, ...], scale: float) -> Tensor:
    total = input.sum_to_size(shape)
    return total if scale == 1 and total is not input else total * scale


def tolerance(dtype: str) -> tuple[float, float] | None:
    return _TOLERANCES.get(dtype)


def tolerance_of_result(formula_of: FormulaOf, workload: Workload) -> tuple[float, float] | None:
    return tolerance(problem_of(formula_of, workload).dtypes["out"])


def in_domain(function: str, values: Tensor) -> Tensor:
    """Libraries take slow paths outside a function's domain, which would be timed in place of the usual one."""
    if not values.is_floating_point():
        return values
    return values.tanh() if function in _UNIT_INTERVAL else values.abs() + 0.01 if function in _POSITIVE else values


def typical_input(workload: Workload, input: Tensor) -> dict[str, Tensor]:
    return {"input": in_domain(workload.op, input)}


def typical_saved(saved: Tensor | None, function: str) -> dict[str, Tensor]:
    if saved is None:
        return {}
    x = in_domain(function, saved)
    return {"saved": getattr(torch, function)(x) if reads(function) == "y" else x}


def awkward(values: Tensor, shift: int = 0) -> Tensor:
    """Magnitudes over twenty octaves, with every other element a special value, a tie or a kink."""
    if not values.is_floating_point():
        return values - 50 if values.dtype.is_signed else values
    limits = torch.finfo(values.dtype)
    magnitudes = [0, limits.tiny / 4, limits.tiny, limits.eps, 0.5, 1, 1.5, 2, 2.5, 3, 88, 104, limits.max, math.inf]
    special = values.new_tensor([math.nan, *magnitudes, *(-float(each) for each in magnitudes)])
    flat = values.flatten() * torch.empty_like(values).flatten().uniform_(-12, 8).exp2_()
    flat.masked_fill_((flat.abs() - 89).abs() < 1, 88)  # on a CPU, PyTorch's cosh and sinh overflow too early here
    turns = torch.arange(flat[::2].numel(), device=values.device)
    flat[::2] = special[(turns + shift * (turns // len(special))) % len(special)]
    return flat


def awkward_inputs(workload: Workload, **values: Tensor) -> dict[str, Tensor]:
    """Each tensor's special values go round at another pace, so that they meet in pairs."""
    return {name: awkward(values[name], shift) for shift, name in enumerate(workload.present)}


def awkward_saved(saved: Tensor | None) -> dict[str, Tensor]:
    return {} if saved is None else {"saved": awkward(saved)}


def other_alpha(input: Tensor, other: Tensor) -> dict[str, float]:
    """`alpha` is no part of a key, so a winner must be right for any."""
    return {} if input.dtype == other.dtype == torch.bool else {"alpha": -2.0}
