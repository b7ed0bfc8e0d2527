"""Names for what kernels pass around. Unlike the other pieces, this file does not import TileLang."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from tvm import tirx

Buffer: TypeAlias = "tirx.Buffer"
"""A tensor in global memory, shared memory or registers."""
Expr: TypeAlias = "tirx.PrimExpr"
"""A value that the kernel computes."""
Index: TypeAlias = "int | tirx.PrimExpr"
"""An integer that is known either when the kernel is traced or when it runs."""
PrimFunc: TypeAlias = "tirx.PrimFunc"
"""What a template returns."""
