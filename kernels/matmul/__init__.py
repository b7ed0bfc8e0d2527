"""Matrix products: `addmm`, `mm` and `linear`."""

from .definition import addmm, linear, mm
from .op_classes import GemmFwdOp

__all__ = ["GemmFwdOp", "addmm", "linear", "mm"]
