"""Small macros for buffers and indices."""

from collections.abc import Sequence

import tilelang.language as T

from .types import Buffer, Expr, Index


def at_most(size: Index, limit: int) -> int:
    """The smaller of the two, or the limit if the size is known only at run time."""
    return min(size, limit) if isinstance(size, int) else limit


def bounded(size: Expr, most: int) -> Expr:
    """A size that is known to lie between 1 and `most`. TileLang then keeps its indices in 32 bits."""
    return T.max(T.min(size, most), 1)


def alias(buffer: Buffer, shape: Sequence[Index], dtype: str) -> Buffer:
    """The same memory with another shape and dtype. `T.view` counts bits in int32, which large tensors overflow."""
    return T.Tensor(tuple(shape), dtype, buffer.data)


@T.macro
def assign(buffer: Buffer, row: Index, values: Sequence[Expr]) -> None:
    """`buffer[row, :] = values`."""
    for column, value in enumerate(values):
        buffer[row, column] = value


def row_of(buffer: Buffer, *row: Index) -> list[Expr]:
    """`buffer[row, :]`, as a list."""
    return [buffer[(*row, column)] for column in range(int(buffer.shape[-1]))]


@T.macro
def zeros(size: int, dtype: str) -> Buffer:
    """A local buffer. TileLang runs a CPU grid in parallel only if it sees each task overwrite its local buffers."""
    buffer = T.alloc_local((size,), dtype)
    for index in T.serial(size):
        buffer[index] = T.cast(0, dtype)
    return buffer


def own_buffers_if(is_needed: bool) -> None:
    """In a CPU kernel whose sizes vary. TileLang would hoist the tasks' local buffers, and then keep to one thread."""
    if is_needed:
        T.sblock_attr({"lexical_alloc_scope": 1})


def widened_if(is_large: bool, index: Index) -> Index:
    """An index that cannot overflow. TileLang narrows a plain int64 again, and then fails on large constants."""
    return opaque(T.cast(index, "int64")) if is_large else index


@T.macro
def opaque(value: Expr) -> Expr:
    """`value` in a register that TileLang cannot see through. It folds constants, and makes `b` of `(a + b) - a`."""
    held = T.alloc_local((1,), value.dtype)
    held[0] = value
    return held[0]


def once(value: Expr) -> Expr:
    """For a division by a variable, which TileLang would repeat at each use. With `opaque` alone, vectors are lost."""
    return T.bind(opaque(value))
