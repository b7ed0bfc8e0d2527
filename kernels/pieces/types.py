"""Names for what kernels pass around.

Buffer      a tensor in global memory, shared memory or registers
Expr        a value that the kernel computes
Index       an integer that is known either when the kernel is traced or when it runs
PrimFunc    what a template returns
"""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from tvm.tirx import Buffer, PrimFunc
    from tvm.tirx import PrimExpr as Expr
else:  # TileLang evaluates a macro's annotations, so these must be types at run time too
    Buffer = Expr = PrimFunc = object

Index: TypeAlias = int | Expr

__all__ = ["Buffer", "Expr", "Index", "PrimFunc"]
