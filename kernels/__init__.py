"""The built-in ops, a folder per family. Importing them does not import TileLang."""

from .batch_norm.definition import batch_norm, batch_norm_backward, batch_norm_relu
from .batch_norm.op_classes import BatchNormBwdOp, BatchNormFwdOp
from .pointwise import op_classes, unary
from .pointwise.add import add

__all__ = ["BatchNormBwdOp", "BatchNormFwdOp", "add", "batch_norm", "batch_norm_backward", "batch_norm_relu"]

_GENERATED = {**unary.OPS, **op_classes.CLASSES}
globals().update(_GENERATED)
__all__ += _GENERATED
