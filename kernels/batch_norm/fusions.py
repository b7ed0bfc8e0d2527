"""What `autotune.patch(model, fuse=True)` fuses into a batch norm."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from autotune.patching.declarations import Fusion, Step

from .definition import batch_norm_relu
from .layers import LAYERS, begin_batch

RELU = Step(
    "relu",
    spellings=(torch.nn.ReLU, torch.nn.functional.relu, torch.relu, torch.relu_, "relu", "relu_"),
)
ADD = Step("add", spellings=(operator.add, operator.iadd, torch.add, "add", "add_"), binary=True)


def _run(layer: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
    mean, variance, weight, bias, training, momentum, eps = begin_batch(layer, input)
    return batch_norm_relu(input, mean, variance, weight, bias, training, momentum, eps, residual)


def _adds_elementwise(layer: Any, input: Tensor, residual: Any) -> bool:
    """The kernel neither broadcasts nor promotes."""
    return (
        type(residual) is type(input)
        and residual.shape == input.shape
        and residual.dtype == input.dtype
        and residual.device == input.device
        and residual.layout == input.layout
    )


FUSIONS = (
    Fusion(tuple(LAYERS.values()), (RELU,), _run),
    Fusion(tuple(LAYERS.values()), (ADD, RELU), _run, accepts=_adds_elementwise),
)
