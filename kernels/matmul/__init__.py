"""Matrix products: `addmm`, `mm` and `linear`, and `linear` fused with what follows it."""

from .definition import addmm, linear, mm
from .fused import linear_activation, linear_glu, linear_glu_factors
from .op_classes import GemmFwdOp

__all__ = ["GemmFwdOp", "addmm", "linear", "linear_activation", "linear_glu", "linear_glu_factors", "mm"]
