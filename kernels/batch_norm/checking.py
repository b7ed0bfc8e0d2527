"""The data that batch norm's kernels are checked on, and how close they must come."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from autotune import Workload

from .activations import ACTIVATIONS
from .problem import Problem
from .reference import normalised

# The arithmetic is float32 with one rounding at the end, so 16-bit results are within a few units in the last place.
RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}


def tolerance(workload: Workload) -> dict[str, tuple[float, float]]:
    """The relative and the absolute tolerance of each tensor that a kernel writes."""
    problem, atol = Problem.of(workload), RTOL["float32"]
    if not problem.backward:
        written = {"running_mean": problem.running_mean, "running_var": problem.running_var, "out": problem.x}
        written |= {"mean": problem.saved, "rstd": problem.saved, "affine": problem.affine}
        return {name: (RTOL[spec.dtype], atol) for name, spec in written.items() if spec}
    large = ("grad_input", "grad_residual") if problem.residual else ("grad_input",)
    # A parameter's gradient is a sum of `length` terms, which may cancel.
    summed = (RTOL[problem.gradient.dtype], atol * max(problem.length**0.5 / 4, 1))
    return dict.fromkeys(large, (RTOL[problem.x.dtype], atol)) | {"grad_weight": summed, "grad_bias": summed}


def _by_channel(x: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(x.shape[1], *[1] * (x.ndim - 2), device=x.device).uniform_(low, high).to(x.dtype)


def _typical(x: Tensor) -> None:
    x.mul_(_by_channel(x, 0.5, 2)).add_(_by_channel(x, -2, 2))


def _offset(x: Tensor) -> None:
    """A mean of 1e4, with the smallest spread that the dtype can hold there."""
    x.mul_(max(1.0, 1e4 * torch.finfo(x.dtype).eps)).add_(1e4)


def _outliers(x: Tensor) -> None:
    """By turns: a constant channel, and channels with an outlier at the start, in the middle and at the end."""
    x[:, 0::4] = 1234.567
    for channel, position in enumerate((lambda size: 0, lambda size: size // 2, lambda size: size - 1), start=1):
        x[(position(x.shape[0]), slice(channel, None, 4), *map(position, x.shape[2:]))] = 1e4


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of the first samples, which keeps the float32 copy small."""
    sample = x[: max(2**28 // max(x[0].numel(), 1), 1)].float()
    variance, mean = torch.var_mean(sample, [0, *range(2, x.ndim)], correction=0)
    return mean, variance


def _forward_case(
    shape: Callable[[Tensor], None], input: Tensor, running_var: Tensor | None, training: bool
) -> dict[str, Tensor]:
    shape(input)
    if running_var is None:
        return {}
    if training:
        return {"running_var": running_var.abs() + 0.5}
    mean, variance = _statistics(input)
    return {"running_mean": mean, "running_var": variance.clamp(0.5, 6e4)}


def _backward_case(shape: Callable[[Tensor], None], x: Tensor, rstd: Tensor | None, eps: float) -> dict[str, Tensor]:
    shape(x)
    mean, variance = _statistics(x)
    # The floor keeps a constant channel's gradient from being magnified beyond the absolute tolerance.
    variance = variance.clamp(min=0.25)
    return {"mean": mean, **({"variance": variance} if rstd is None else {"rstd": (variance + eps).rsqrt()})}


def _relu_backward_case(
    shape: Callable[[Tensor], None],
    grad_out: Tensor,
    x: Tensor,
    out: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rstd: Tensor | None,
    eps: float,
    residual: bool,
) -> dict[str, Tensor]:
    """`out` is what the forward pass gives. At the ReLU's kink either side is right, so the gradient is zero there."""
    given = _backward_case(shape, x, rstd, eps)
    before = normalised(x, weight, bias, given["mean"], given.get("rstd"), given.get("variance"), eps)
    before += out if residual else 0
    return {**given, "out": before.relu(), "grad_out": grad_out.masked_fill_(before.abs() < 1e-3, 0)}


def _activation_backward_case(
    shape: Callable[[Tensor], None],
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor | None,
    variance: Tensor | None,
    eps: float,
    activation: str,
    residual: Tensor | None,
) -> dict[str, Tensor]:
    """As for a ReLU, the gradient is zero at the kinks. It goes by the statistics as the kernel will see them."""
    given = _backward_case(shape, x, rstd, eps)
    for name, tensor in (("mean", mean), ("rstd", rstd), ("variance", variance)):
        if tensor is not None:
            tensor.copy_(given[name])
    before = normalised(x, weight, bias, mean, rstd, variance, eps)
    before += 0 if residual is None else residual
    for kink in ACTIVATIONS[activation].kinks:
        grad_out.masked_fill_((before - kink).abs_() < 1e-3, 0)
    return {}


_SHAPERS = {"typical": _typical, "offset": _offset, "outliers": _outliers}
FORWARD_INPUTS = {name: partial(_forward_case, shape) for name, shape in _SHAPERS.items()}
BACKWARD_INPUTS = {name: partial(_backward_case, shape) for name, shape in _SHAPERS.items()}
RELU_BACKWARD_INPUTS = {name: partial(_relu_backward_case, shape) for name, shape in _SHAPERS.items()}
ACTIVATION_BACKWARD_INPUTS = {name: partial(_activation_backward_case, shape) for name, shape in _SHAPERS.items()}
