"""Batch norm, forward and backward."""

from .definition import batch_norm, batch_norm_activation, batch_norm_backward, batch_norm_relu
from .op_classes import BatchNormBwdOp, BatchNormFwdOp

__all__ = [
    "BatchNormBwdOp",
    "BatchNormFwdOp",
    "batch_norm",
    "batch_norm_activation",
    "batch_norm_backward",
    "batch_norm_relu",
]
