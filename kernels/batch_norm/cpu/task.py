"""What a CPU kernel's task works with. Its sums are float64, so a channel's first element will do as its pivot."""

import platform
from collections.abc import Callable

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.halves import as_stored
from ...pieces.signatures import tensor, tensor_of_any_size
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..formulas import Backward, Formulas, Forward, Values
from ..problem import Problem
from .runs import Place, Runs, store


def stored_tensor(spec: TensorSpec | None) -> Buffer:
    """The type of a parameter. 16-bit floats are declared as their bits."""
    return tensor(spec and as_stored(spec))


def stored_tensor_of_any_size(spec: TensorSpec | None) -> Buffer:
    return tensor_of_any_size(spec and as_stored(spec))


def with_wide_vectors(kernel: PrimFunc, problem: Problem) -> PrimFunc:
    """Sums in float64, activations and 16-bit floats are arithmetic and not memory traffic, so AVX-512 pays."""
    computes = problem.x.itemsize == 2 or problem.reduces or problem.recomputes
    if computes and platform.machine() == "x86_64":
        return kernel.with_attr("tilelang_compile_flags", ["-mprefer-vector-width=512"])
    return kernel


class Task:
    """The large tensors' `runs`, and `lanes` pairs of sums, `first` and `second`."""

    def __init__(self, formulas: Formulas, runs: Runs, lanes: int) -> None:
        T.sblock_attr({"lexical_alloc_scope": 1})  # or TileLang must prove its buffers private before it uses threads
        self.problem, self.formulas, self.runs, self.lanes = formulas.problem, formulas, runs, lanes
        self.first, self.second = T.alloc_local((lanes,), "float64"), T.alloc_local((lanes,), "float64")

    def constants(self, channel: Index, first: Expr) -> Values:
        """What the first pass needs of a channel whose first element is `first`. They begin with the pivot."""
        formulas = self.formulas
        return formulas.constants(formulas.parameters(channel)) if isinstance(formulas, Backward) else [first]

    @inline
    def clear(self) -> None:
        for lane in T.serial(self.lanes):
            self.first[lane] = T.float64(0)
            self.second[lane] = T.float64(0)

    @inline
    def add(self, lane: Index, operands: Values, constants: Values) -> None:
        """The first pass, for one element."""
        deviation = T.cast(operands[0], "float64") - T.cast(constants[0], "float64")
        if isinstance(self.formulas, Backward):
            term = T.cast(self.formulas.gradient(operands, *constants), "float64")
            self.first[lane] += term
            self.second[lane] += term * deviation
        else:
            self.first[lane] += deviation
            self.second[lane] += deviation * deviation

    @inline
    def solve(self, lane: Index, channel: Index, first: Expr, coefficients: Buffer) -> None:
        """Turn a lane's sums into its column of `coefficients`, and write the channel's per-channel outputs."""
        sums = [self.first[lane], self.second[lane]]
        if not self.problem.backward:
            sums = [self.problem.length, T.cast(first, "float64"), *sums]
        parameters = self.formulas.parameters(channel)
        for row, value in enumerate(self.formulas.coefficients(sums, parameters)):
            coefficients[row, lane] = value
        for record in self.formulas.records(sums, parameters):
            store(record.tensor, (channel,), record.value, self.problem)
        if isinstance(self.formulas, Forward) and self.problem.has_affine:
            self.formulas.record_affine(channel, sums, parameters)

    def write(self, place: Place, position: Index, coefficients: Values) -> None:
        """The second pass, for one element."""
        self.runs.write(place, position, self.formulas.apply(coefficients, self.runs.read(place, position)))

    def write_run(self, place: Place, coefficients: Callable[[Index], Values]) -> None:
        """The second pass, for a run. `coefficients` gives those of a position."""
        self.runs.transform(place, lambda position, operands: self.formulas.apply(coefficients(position), operands))


def column_of(table: Buffer, lane: Index, rows: int | None = None) -> Values:
    return [table[row, lane] for row in range(rows or int(table.shape[0]))]


def alloc_coefficients(formulas: Formulas, lanes: int) -> Buffer:
    return T.alloc_local((formulas.problem.coefficient_count, lanes), "float32")
