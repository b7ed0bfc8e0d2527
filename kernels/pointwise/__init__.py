"""Pointwise ops: the unary ones, `add` and fused functions, all on one engine."""

from .definition import OPS
from .op_classes import CLASSES

globals().update(OPS | CLASSES)
__all__ = [*OPS, *CLASSES]
