"""What the kernels are checked on, and how close they must come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import Workload

from . import reference

Inputs = dict[str, Callable[..., dict[str, Any]]]


def tolerance(workload: Workload) -> dict[str, tuple[float, float, float]]:
    """A value that is rounded on the way may go to either neighbour, however wide the result is."""
    specs = [spec for name, spec in workload.present.items() if name in ("input", "residual")]
    if not workload.statics.get("round_first") or any(spec.itemsize > 2 for spec in specs):
        return {}
    step = 2e-2 if specs[0].dtype == "bfloat16" else 4e-3
    return {"grad_weight" if workload.op.endswith("backward") else "out": (step, 0, step)}


def _offset(input: Tensor) -> dict[str, Tensor]:
    """A variance that is taken from the sum of squares loses its digits here."""
    return {"input": input + 100}


NORM_INPUTS: Inputs = {"typical": lambda: {}, "offset": _offset}


def _statistics(input: Tensor, normalized_shape: Sequence[int], mean: Tensor | None = None) -> dict[str, Tensor]:
    centre, rstd = reference.statistics(input, normalized_shape, 1e-5, centred=mean is not None)
    return {"rstd": rstd} if centre is None else {"mean": centre, "rstd": rstd}


LAYER_NORM_BACKWARD_INPUTS: Inputs = {
    "typical": lambda input, normalized_shape, mean: _statistics(input, normalized_shape, mean)
}
RMS_NORM_BACKWARD_INPUTS: Inputs = {"typical": lambda input, normalized_shape: _statistics(input, normalized_shape)}


def _masked(input: Tensor) -> dict[str, Tensor]:
    """Large logits, most of them masked, as in attention. Whole lanes then see only -inf."""
    return {"input": (input + 1000).masked_fill_(torch.rand_like(input) < 0.75, -torch.inf)}


SOFTMAX_INPUTS: Inputs = {"typical": lambda: {}, "masked": _masked}
SOFTMAX_BACKWARD_INPUTS: Inputs = {"typical": lambda out, dim: {"out": out.softmax(dim)}}
LOG_SOFTMAX_BACKWARD_INPUTS: Inputs = {"typical": lambda out, dim: {"out": out.log_softmax(dim)}}


def _targets(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> dict[str, Tensor]:
    """Any class, the last one too. An eighth are ignored, but never the first."""
    dim = reference.class_dim(input)
    found = {} if weight is None else {"weight": weight.abs() + 0.125}
    if target.is_floating_point():
        return found | {"target": target.softmax(dim)}
    limits = torch.iinfo(target.dtype)
    classes = min(input.shape[dim], limits.max + 1)
    drawn = torch.randint(classes, (target.numel(),), device=target.device)
    drawn[-1] = classes - 1
    if limits.min <= ignore_index <= limits.max:
        drawn[1::8] = ignore_index
    return found | {"target": drawn.to(target.dtype).view(target.shape)}


def _large_logits(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> dict[str, Tensor]:
    return _targets(input, target, weight, ignore_index) | {"input": input * 8 + 1000}


def _after_forward(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> dict[str, Tensor]:
    """The divisor is small, since float16 would flush most of a mean's gradient to zero."""
    peak, log_sum = reference.log_sum_exp(input)
    return _targets(input, target, weight, ignore_index) | {
        "peak": peak,
        "log_sum": log_sum,
        "divisor": peak.new_full((), 0.25),
    }


def _likely(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> dict[str, Tensor]:
    """Every class counts as much as the target. A wide row's true probabilities would all lie within the tolerance."""
    found = _after_forward(input, target, weight, ignore_index)
    return found | {"log_sum": input.float().mean(reference.class_dim(input)) - found["peak"]}


LOSS_INPUTS: Inputs = {"typical": _targets, "large": _large_logits}
LOSS_BACKWARD_INPUTS: Inputs = {"typical": _after_forward, "likely": _likely}
