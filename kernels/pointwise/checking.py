"""What pointwise kernels are timed and checked on, and how close they must come."""

import math
from typing import Any

import torch

# Those of torch.testing.
_TOLERANCES = {"float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)}
_UNIT_INTERVAL = ("acos", "asin")
_POSITIVE = ("log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sqrt")


def tolerance(dtype: str) -> tuple[float, float] | None:
    return _TOLERANCES.get(dtype)


def in_domain(function: str, values: torch.Tensor) -> torch.Tensor:
    """Libraries take slow paths outside a function's domain, which would be timed in place of the usual one."""
    if not values.is_floating_point():
        return values
    return values.tanh() if function in _UNIT_INTERVAL else values.abs() + 0.01 if function in _POSITIVE else values


def awkward(values: torch.Tensor, shift: int = 0) -> torch.Tensor:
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


def awkward_inputs(workload: Any, **values: Any) -> dict[str, torch.Tensor]:
    """Each tensor's special values go round at another pace, so that they meet in pairs."""
    return {name: awkward(values[name], shift) for shift, name in enumerate(workload.present)}
