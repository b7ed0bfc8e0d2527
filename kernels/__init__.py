"""The built-in ops, a folder per family. Importing them does not import TileLang."""

from .batch_norm.definition import batch_norm, batch_norm_backward, batch_norm_relu
from .batch_norm.op_classes import BatchNormBwdOp, BatchNormFwdOp

__all__ = ["BatchNormBwdOp", "BatchNormFwdOp", "batch_norm", "batch_norm_backward", "batch_norm_relu"]
