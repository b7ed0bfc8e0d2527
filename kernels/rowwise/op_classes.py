"""The ops under TileOPs' names. `tune=True` tunes each workload that has no winner when it is first called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .definition import add_layer_norm, add_rms_norm, layer_norm, log_softmax, rms_norm, softmax


def _chosen(op: Any, tune: bool) -> Any:
    return op.tuning if tune else op


@dataclass
class LayerNormFwdOp:
    """`layer_norm`."""

    normalized_shape: Sequence[int]
    eps: float = 1e-5
    tune: bool = False

    def __call__(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return _chosen(layer_norm, self.tune)(x, self.normalized_shape, weight, bias, self.eps)


@dataclass
class RMSNormFwdOp:
    """`rms_norm`."""

    normalized_shape: Sequence[int]
    eps: float | None = None
    tune: bool = False

    def __call__(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        return _chosen(rms_norm, self.tune)(x, self.normalized_shape, weight, self.eps)


@dataclass
class FusedAddLayerNormFwdOp:
    """`add_layer_norm` over the last dimension."""

    eps: float = 1e-5
    tune: bool = False

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return _chosen(add_layer_norm, self.tune)(x, residual, x.shape[-1:], weight, bias, self.eps)


@dataclass
class FusedAddRMSNormFwdOp:
    """`add_rms_norm` over the last dimension."""

    eps: float = 1e-6
    tune: bool = False

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return _chosen(add_rms_norm, self.tune)(x, residual, x.shape[-1:], weight, self.eps)


@dataclass
class SoftmaxFwdOp:
    """`softmax`."""

    dim: int | None = None
    tune: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return _chosen(softmax, self.tune)(x, self.dim)


@dataclass
class LogSoftmaxFwdOp:
    """`log_softmax`."""

    dim: int | None = None
    tune: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return _chosen(log_softmax, self.tune)(x, self.dim)
