"""Pointwise ops: the unary ones, `add` and fused functions. Start with `definition.py`."""

from .definition import OPS
from .op_classes import CLASSES

globals().update(OPS | CLASSES)
__all__ = [*OPS, *CLASSES]
