"""A formula's tensors as flat arrays of types that the C++ compiler can vectorise."""

from collections.abc import Mapping, Sequence

import tilelang.language as T

from autotune import TensorSpec

from ...pieces.buffers import alias
from ...pieces.halves import as_stored, narrow, widen
from ...pieces.sizes import FLOATS
from ...pieces.types import Buffer, Expr, Index
from ..layout import offset
from ..problem import Access, Problem, Walk


class Operand:
    def __init__(self, buffer: Buffer, dtype: str, access: Access) -> None:
        self.dtype, self.access = dtype, access
        self.elements = alias(buffer, (access.extent,), _stored(dtype))

    def element(self, start: Index, position: Index) -> Expr:
        """Of the run that begins at the results' element `start`. Only finding that beginning takes divisions."""
        element = self.elements[offset(self.access.terms, start) + position * self.access.step]
        return widen(element, self.dtype) if self.dtype in FLOATS else element


class Result:
    def __init__(self, buffer: Buffer, dtype: str, count: Index) -> None:
        self.dtype = dtype
        self.elements = alias(buffer, (count,), _stored(dtype))

    def rounded(self, value: Expr) -> Expr:
        return narrow(value, self.dtype) if self.dtype in FLOATS else T.cast(value, _stored(self.dtype))


def operands_of(inputs: Sequence[Buffer], problem: Problem, walk: Walk) -> list[Operand]:
    return [
        Operand(buffer, spec.dtype, walk.accesses[name])
        for buffer, (name, spec) in zip(inputs, problem.inputs.items(), strict=True)
    ]


def results_of(outputs: Sequence[Buffer], problem: Problem, walk: Walk) -> list[Result]:
    return [Result(buffer, dtype, walk.count) for buffer, dtype in zip(outputs, problem.dtypes.values(), strict=True)]


def halves_as_bits(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """The tensors as a kernel declares them, with uint16 for 16-bit floats."""
    return {name: as_stored(spec) if spec.dtype in FLOATS else spec for name, spec in specs.items()}


def _stored(dtype: str) -> str:
    if dtype in FLOATS:
        return as_stored(TensorSpec((), dtype)).dtype
    return "uint8" if dtype == "bool" else dtype  # as bytes, bools are vectorised
