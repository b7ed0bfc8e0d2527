"""A `prim_func` whose parameters depend on the workload."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tilelang.language as T
from tvm.tirx.script import builder

from autotune import TensorSpec

from .types import Buffer, Expr, Index

Buffers = dict[str, Any]
Scalars = Sequence[str] | Mapping[str, Any]
"""The names of float32 parameters, or each parameter's type."""


def program(tensors: Mapping[str, TensorSpec], scalars: Scalars, body: Callable[[Buffers], None]) -> Any:
    """`body` is a macro, and gets the parameters by name."""

    def declare(name: str, spec: TensorSpec) -> Any:
        if not spec.strides:
            return T.Tensor(spec.shape, spec.dtype)
        # TileLang warns of each constant stride of 0.
        strides = [stride or T.dynamic(f"{name}_stride{axis}") for axis, stride in enumerate(spec.strides)]
        return T.StridedTensor(spec.shape, strides, spec.dtype)

    return _program(tensors, declare, _typed(scalars), body)


def generic_program(
    tensors: Mapping[str, TensorSpec], scalars: Scalars, sizes: Sequence[str], body: Callable[[Buffers], None]
) -> Any:
    """Likewise, but of each tensor only the rank and the dtype are fixed. `sizes` are int64, and not negative."""

    def declare(name: str, spec: TensorSpec) -> Any:
        shape = [T.dynamic(f"{name}_size{axis}", "int64") for axis in range(spec.ndim)]
        if spec.ndim == 1:
            return T.Tensor(shape, spec.dtype)
        strides = [T.dynamic(f"{name}_stride{axis}", "int64") for axis in range(spec.ndim)]
        return T.StridedTensor(shape, strides, spec.dtype)

    def run(buffers: Buffers) -> None:
        # A macro would rename a bare parameter. The mask also spares divisions their tests of sign.
        body(buffers | {name: buffers[name] & T.int64(2**63 - 1) for name in sizes})

    return _program(tensors, declare, _typed(scalars) | dict.fromkeys(sizes, T.int64), run)


def _typed(scalars: Scalars) -> dict[str, Any]:
    return dict(scalars) if isinstance(scalars, Mapping) else dict.fromkeys(scalars, T.float32)


def _program(
    tensors: Mapping[str, TensorSpec],
    declare: Callable[[str, TensorSpec], Any],
    scalars: Mapping[str, Any],
    body: Callable[[Buffers], None],
) -> Any:
    def parameters() -> Buffers:
        buffers = {name: builder.arg(name, declare(name, spec)) for name, spec in tensors.items()}
        return buffers | {name: builder.arg(name, dtype()) for name, dtype in scalars.items()}

    @T.prim_func
    def main():  # type: ignore[no-untyped-def]
        body(parameters())

    return main


def at_most(size: Index, limit: int) -> int:
    """The smaller of the two, or the limit if the size is known only at run time."""
    return min(size, limit) if isinstance(size, int) else limit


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


def widened_if(is_large: bool, index: Index) -> Index:
    """An index that cannot overflow. TileLang narrows a plain int64 again, and then fails on large constants."""
    return opaque(T.cast(index, "int64")) if is_large else index


@T.macro
def opaque(value: Expr) -> Expr:
    """`value` in a register that TileLang cannot see through. It folds constants, and makes `b` of `(a + b) - a`."""
    held = T.alloc_local((1,), value.dtype)
    held[0] = value
    return held[0]
