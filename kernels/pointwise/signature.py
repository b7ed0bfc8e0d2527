"""The parameters of a pointwise kernel.

Other kernels list their tensors in `def main(...)`. These cannot, since a formula has any number of inputs, outputs
and scalars, under names that a user chose. So `main` starts with no parameters, and its first lines add them with
`T.arg`, which is what TileLang itself calls for each one in a signature. For `add`, the outcome is the same as of

    def main(input: T.Tensor(...), other: T.Tensor(...), out: T.Tensor(...), alpha: T.float32)

Keep what these functions return in its list. TileLang renames a parameter after any variable that it is assigned to,
and the op's arguments find their parameters by name.
"""

from collections.abc import Mapping

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.signatures import as_size, tensor, tensor_of_any_size
from ..pieces.types import Buffer, Expr
from .any_shape import OperandForms, walk_of
from .formula.steps import Formula
from .problem import Walk


def declare_tensors(specs: Mapping[str, TensorSpec]) -> list[Buffer]:
    return [T.arg(name, tensor(spec)) for name, spec in specs.items()]


def declare_tensors_of_any_size(specs: Mapping[str, TensorSpec]) -> list[Buffer]:
    return [T.arg(name, tensor_of_any_size(spec)) for name, spec in specs.items()]


def declare_scalars(formula: Formula) -> list[Expr]:
    return [T.arg(name, T.float32() if dtype == "float32" else T.int64()) for name, dtype in formula.scalars.items()]


def declare_walk(width: int, flat: bool, operands: OperandForms) -> Walk:
    """A walk of this form, with an int64 parameter for each of its sizes."""
    return walk_of(width, flat, operands, lambda name: as_size(T.arg(name, T.int64())))
