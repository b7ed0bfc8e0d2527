"""How the CPU kernels declare their tensors, and read and write them as float32."""

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.buffers import alias, opaque
from ...pieces.halves import as_stored, narrow, widen
from ...pieces.signatures import tensor
from ...pieces.types import Buffer, Expr, Index
from ..problem import Problem


def stored(spec: TensorSpec | None) -> Buffer:
    """The type of a parameter. 16-bit floats are declared as integers."""
    return tensor(spec and as_stored(spec))


class Floats:
    """A `stored` tensor, indexed as PyTorch does whatever its layout."""

    def __init__(self, buffer: Buffer, spec: TensorSpec) -> None:
        self.spec, self.flat = spec, alias(buffer, (spec.numel,), as_stored(spec).dtype)

    def _offset(self, index: tuple[Index, ...]) -> Index:
        return sum(part * stride for part, stride in zip(index, self.spec.element_strides, strict=True))

    def at(self, *index: Index) -> Expr:
        return widen(self.flat[self._offset(index)], self.spec.dtype)

    @inline
    def store(self, index: tuple[Index, ...], value: Expr) -> None:
        self.flat[self._offset(index)] = narrow(value, self.spec.dtype)

    def take_address(self) -> None:
        """For `reading_ahead`, and before the grid: TileLang keeps one on a single thread if it passes a pointer."""
        self.address = opaque(T.reinterpret(T.address_of(self.flat[0]), "int64"))

    def reading_ahead(self, passed: Index, start: Index, count: int) -> Expr:
        """`passed`. Asking for it starts to load these elements, which need not exist, into L2."""
        address = self.address + T.cast(start, "int64") * self.spec.itemsize
        return T.call_pure_extern("int32", "read_ahead", passed, address, count * self.spec.itemsize)


def tap_of(problem: Problem, tap: Index) -> tuple[Index, Index]:
    """The weight's row and column. An input's gradient takes them in reverse."""
    (height, width), row, column = problem.kernel, tap // problem.kernel[1], tap % problem.kernel[1]
    return (height - 1 - row, width - 1 - column) if problem.direction == "input" else (row, column)


@T.macro
def clear(buffer: Buffer, count: int, start: Index = 0) -> None:
    """A plain loop, which the compiler vectorises."""
    for index in T.serial(count):
        buffer[start + index] = T.float32(0)
