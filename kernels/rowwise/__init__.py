"""Ops that reduce each row of a tensor: norms, softmax and cross entropy."""

from .definition import add_layer_norm, add_rms_norm, cross_entropy, layer_norm, log_softmax, rms_norm, softmax
from .op_classes import (
    FusedAddLayerNormFwdOp,
    FusedAddRMSNormFwdOp,
    LayerNormFwdOp,
    LogSoftmaxFwdOp,
    RMSNormFwdOp,
    SoftmaxFwdOp,
)

__all__ = [
    "FusedAddLayerNormFwdOp",
    "FusedAddRMSNormFwdOp",
    "LayerNormFwdOp",
    "LogSoftmaxFwdOp",
    "RMSNormFwdOp",
    "SoftmaxFwdOp",
    "add_layer_norm",
    "add_rms_norm",
    "cross_entropy",
    "layer_norm",
    "log_softmax",
    "rms_norm",
    "softmax",
]
