"""A `prim_func` whose parameters depend on the workload."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tilelang.language as T
from tvm.tirx.script import builder

from autotune import TensorSpec

Buffers = dict[str, Any]


def program(tensors: Mapping[str, TensorSpec], scalars: Sequence[str], body: Callable[[Buffers], None]) -> Any:
    """`body` is a macro, and gets the parameters by name. Scalars are float32."""

    def declare() -> Buffers:
        buffers = {name: builder.arg(name, _declared(spec)) for name, spec in tensors.items()}
        return buffers | {name: builder.arg(name, T.float32()) for name in scalars}

    @T.prim_func
    def main():  # type: ignore[no-untyped-def]
        body(declare())

    return main


def _declared(spec: TensorSpec) -> Any:
    return T.StridedTensor(spec.shape, spec.strides, spec.dtype) if spec.strides else T.Tensor(spec.shape, spec.dtype)


def alias(buffer: Any, shape: Sequence[int], dtype: str) -> Any:
    """The same memory with another shape and dtype. `T.view` counts bits in int32, which large tensors overflow."""
    return T.Tensor(tuple(shape), dtype, buffer.data)


@T.macro
def assign(buffer: Any, row: Any, values: Sequence[Any]) -> None:
    for column, value in enumerate(values):
        buffer[row, column] = value


def row_of(buffer: Any, *row: Any) -> list[Any]:
    return [buffer[(*row, column)] for column in range(int(buffer.shape[-1]))]


@T.macro
def opaque(value: Any) -> Any:
    """`value` in a register that TileLang cannot see through. It folds constants, and makes `b` of `(a + b) - a`."""
    register = T.alloc_local((1,), value.dtype)
    register[0] = value
    return register[0]
