"""What a CPU kernel's task works with. Its sums are float64, so a channel's first element will do as its pivot."""

import platform

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.buffers import alias
from ...pieces.halves import as_stored, narrow, widen
from ...pieces.signatures import ABSENT, tensor, tensor_of_any_size
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..formulas import Formulas, Values
from ..problem import Problem
from ..tensors import Activations, widened


def stored_tensor(spec: TensorSpec | None) -> Buffer:
    """The type of a parameter. 16-bit floats are declared as their bits."""
    return tensor(spec and as_stored(spec))


def stored_tensor_of_any_size(spec: TensorSpec | None) -> Buffer:
    return tensor_of_any_size(spec and as_stored(spec))


def with_wide_vectors(kernel: PrimFunc, problem: Problem) -> PrimFunc:
    """Converting 16-bit floats is arithmetic and not memory traffic, so AVX-512 pays."""
    if problem.x.itemsize == 2 and platform.machine() == "x86_64":
        return kernel.with_attr("tilelang_compile_flags", ["-mprefer-vector-width=512"])
    return kernel


class Task:
    """The large tensors as (samples, channels, plane), and `lanes` pairs of sums, `first` and `second`."""

    def __init__(self, formulas: Formulas, tensors: Activations, lanes: int) -> None:
        problem = formulas.problem
        self.problem, self.formulas, self.lanes = problem, formulas, lanes
        shape, dtype = (problem.samples, problem.channels, problem.plane), as_stored(problem.x).dtype
        read = [each for each in (*tensors.operands, tensors.residual) if each is not ABSENT]
        self.operands = [alias(each, shape, dtype) for each in read]
        self.results = [alias(each, shape, dtype) for each in tensors.results]
        self.first, self.second = T.alloc_local((lanes,), "float64"), T.alloc_local((lanes,), "float64")

    def pivot(self, channel: Index) -> Expr:
        """What is taken off each element before it is summed. Backward, that is the mean."""
        return self.formulas.parameters(channel)[0] if self.problem.backward else self._read(0, channel, 0)[0]

    def terms(self, sample: Index, channel: Index, position: Index) -> Values:
        return self.formulas.terms(self.formulas.parameters(channel), self._read(sample, channel, position))

    @inline
    def clear(self) -> None:
        for lane in T.serial(self.lanes):
            self.first[lane] = T.float64(0)
            self.second[lane] = T.float64(0)

    @inline
    def add(self, lane: Index, terms: Values, pivot: Expr) -> None:
        """The first pass, for one element."""
        deviation = T.cast(terms[0], "float64") - T.cast(pivot, "float64")
        term = T.cast(terms[1], "float64") if self.problem.backward else deviation
        self.first[lane] += term
        self.second[lane] += term * deviation

    @inline
    def solve(self, lane: Index, channel: Index, coefficients: Buffer) -> None:
        """Turn a lane's sums into its column of `coefficients`, and write the channel's per-channel outputs."""
        sums = [self.first[lane], self.second[lane]]
        if not self.problem.backward:
            sums = [self.problem.length, T.cast(self.pivot(channel), "float64"), *sums]
        parameters = self.formulas.parameters(channel)
        for row, value in enumerate(self.formulas.coefficients(sums, parameters)):
            coefficients[row, lane] = value
        for record in self.formulas.records(sums, parameters):
            self._store(record.tensor, (channel,), record.value)
        if self.problem.has_affine:
            self.formulas.record_affine(channel, sums, parameters)

    def write(self, sample: Index, channel: Index, position: Index, coefficients: Buffer, lane: Index = 0) -> None:
        """The second pass, for one element."""
        own = [coefficients[row, lane] for row in range(self.problem.coefficient_count)]
        values = self.formulas.apply(own, self._read(sample, channel, position))
        for result, value in zip(self.results, values, strict=True):
            self._store(result, self._widened(sample, channel, position), value)

    def _widened(self, *index: Index) -> tuple[Index, ...]:
        return tuple(widened(self.problem, part) for part in index)

    def _read(self, *index: Index) -> list[Expr]:
        index = self._widened(*index)
        return [widen(operand[index], self.problem.x.dtype) for operand in self.operands]

    @inline
    def _store(self, buffer: Buffer, index: tuple[Index, ...], value: Expr) -> None:
        exact = T.alloc_var("float32")  # rounding reads it several times
        exact = value
        buffer[index] = narrow(exact, self.problem.x.dtype if buffer.dtype == "uint16" else "float32")


@T.macro
def alloc_coefficients(formulas: Formulas, lanes: int) -> Buffer:
    """Cleared, since TileLang runs a grid in parallel only if it sees each task overwrite its buffers in one loop."""
    coefficients = T.alloc_local((formulas.problem.coefficient_count, lanes), "float32")
    T.clear(coefficients)
    return coefficients
