"""How one `prim_func` serves a workload's fixed sizes, and also any size as the `generic` strategy."""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from autotune import TensorSpec, Workload

from ..pieces.signatures import ABSENT, Absent, as_size, tensor, tensor_of_any_size
from ..pieces.types import Buffer, Expr, Index
from .problem import Problem


class Types(NamedTuple):
    """Those of a kernel's tensors, and of its sizes by name."""

    tensor: Callable[[TensorSpec], Buffer]
    size: Callable[[str], "Expr | Absent"]


FIXED_SIZES = Types(tensor, lambda name: ABSENT)


def any_size(workload: Workload) -> tuple[Problem, Types]:
    """A problem whose sizes are the kernel's parameters."""
    sizes = {name: T.dynamic(name, "int64") for name in ("outer", "channels", "inner")}
    outer, channels, inner = map(as_size, sizes.values())
    if "axis" not in workload.statics:
        outer = channels = 1
    return Problem(workload, outer, channels, inner), Types(tensor_of_any_size, sizes.__getitem__)


@T.macro
def once(size: Index) -> Index:
    """Makes a variable of an expression of the sizes, as a macro does of its arguments. A number stays one."""
    return size
