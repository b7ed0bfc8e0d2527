"""A formula's tensors as vectors, whatever their strides and dtypes. Vectors are numbered in the results' order."""

from collections.abc import Sequence

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.buffers import alias
from ...pieces.sizes import FLOATS
from ...pieces.types import Buffer, Expr, Index
from ...pieces.vectors import Vectors
from ..layout import offset
from ..problem import DENSE, LANES, SPLAT, VECTOR, Access, Problem, Walk


class Operand:
    """One input, with registers for `steps` of its vectors."""

    def __init__(self, buffer: Buffer, dtype: str, access: Access, width: int, steps: int) -> None:
        self.access, self.width, self.dtype = access, width, _stored(dtype)
        self.elements = alias(buffer, (access.extent,), self.dtype)
        self.is_vector = access.mode in (DENSE, VECTOR)
        self.is_float_vector = self.is_vector and dtype in FLOATS  # `Vectors` gives its elements as floats
        if self.is_vector:
            self.vectors = _as_vectors(buffer, dtype, access.extent, width)
        if self.is_float_vector:
            self.registers = self.vectors.registers(steps)
        else:
            self.registers = T.alloc_local((steps, 1 if access.mode == SPLAT else width), self.dtype)

    def at(self, index: Index) -> Expr:
        """The element that goes into the results' element `index`, straight from memory."""
        return self.elements[offset(self.access.terms, index)]

    def _own_vector(self, vector: Index) -> Index:
        return vector if self.access.mode == DENSE else offset(self.access.terms, vector * self.width) // self.width

    @inline
    def load(self, step: Index, vector: Index) -> None:
        if self.is_float_vector:
            self.vectors.load(self.registers, step, self._own_vector(vector))
        elif self.is_vector:
            for lane in T.vectorized(self.width):
                self.registers[step, lane] = self.vectors.as_elements[self._own_vector(vector), lane]
        else:
            for lane in T.unroll(self.width if self.access.mode == LANES else 1):
                self.registers[step, lane] = self.at(vector * self.width + lane)

    def element(self, step: Index, lane: Index) -> Expr:
        """Of a vector that has been loaded."""
        if self.is_float_vector:
            return self.vectors.element(self.registers, step, lane)
        return self.registers[step, 0 if self.access.mode == SPLAT else lane]


def operands_of(inputs: Sequence[Buffer], problem: Problem, walk: Walk, steps: int) -> list[Operand]:
    return [
        Operand(buffer, spec.dtype, walk.accesses[name], walk.width, steps)
        for buffer, (name, spec) in zip(inputs, problem.inputs.items(), strict=True)
    ]


def results_of(outputs: Sequence[Buffer], problem: Problem, walk: Walk) -> list[Vectors]:
    pairs = zip(outputs, problem.dtypes.values(), strict=True)
    return [_as_vectors(buffer, dtype, walk.count, walk.width) for buffer, dtype in pairs]


def _as_vectors(buffer: Buffer, dtype: str, elements: Index, width: int) -> Vectors:
    """A last vector that is not whole counts too."""
    return Vectors(buffer, TensorSpec((elements + width - 1,), _stored(dtype)), width)


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype
