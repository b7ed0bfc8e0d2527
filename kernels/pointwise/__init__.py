"""Pointwise ops: the unary ones, `add`, the activations and fused functions. Start with `definition.py`."""

from .activations import ACTIVATIONS
from .definition import OPS
from .op_classes import CLASSES

globals().update(OPS | ACTIVATIONS | CLASSES)
__all__ = [*OPS, *ACTIVATIONS, *CLASSES]
