"""How a CPU task reads and writes the large tensors: a run of adjacent elements at a time, as float32."""

from collections.abc import Sequence

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.buffers import alias
from ...pieces.half_vectors import SOURCE, narrow_vector, widen_vector
from ...pieces.halves import as_stored, narrow, widen
from ...pieces.signatures import ABSENT
from ...pieces.sizes import HALF_VECTOR, ceil_div
from ...pieces.types import Buffer, Expr, Index
from ..problem import Problem
from ..tensors import Activations, widened
from .geometry import converts_runs

Place = tuple[Index, ...]
"""Which run: all of an element's index but the last part."""


class Runs:
    """The tensors with a `shape` whose last dimension is a run. Create it inside the task.

    A loop over a run lies between `load` and `store`. Those do nothing, unless the run is float16: the processor then
    converts all of it to and from a buffer, several times faster than arithmetic on each element would.
    """

    def __init__(self, problem: Problem, tensors: Activations, shape: Sequence[Index]) -> None:
        self.problem, self.length = problem, shape[-1]
        dtype = as_stored(problem.x).dtype
        read = [each for each in (*tensors.operands, tensors.residual) if each is not ABSENT]
        self.operands = [alias(each, shape, dtype) for each in read]
        self.results = [alias(each, shape, dtype) for each in tensors.results]
        self.converts = converts_runs(problem, self.length)
        if self.converts:
            T.import_source(SOURCE)
            self.vectors = ceil_div(self.length, HALF_VECTOR)
            padded = (self.vectors * HALF_VECTOR,)
            self.loaded = [T.alloc_local(padded, "float32") for _ in self.operands]
            self.computed = [T.alloc_local(padded, "float32") for _ in self.results]
            # TileLang has vectors only at multiples of their size, so a ragged run passes through this.
            self.ragged = T.alloc_local(padded, "uint16") if self.length % HALF_VECTOR else None

    def first(self, place: Place) -> Expr:
        """The input's first element in a run, which need not be loaded."""
        return widen(self.operands[0][self._index(place, 0)], self.problem.x.dtype)

    @inline
    def load(self, place: Place, count: int | None = None) -> None:
        """Of the first `count` operands, or of all."""
        if self.converts:
            for operand, loaded in zip(self.operands[:count], self.loaded, strict=False):
                if self.ragged is not None:
                    for position in T.serial(self.length):
                        self.ragged[position] = operand[self._index(place, position)]
                for vector in T.serial(self.vectors):
                    halves = (
                        operand[self._vector(place, vector)] if self.ragged is None else self.ragged[_vector(vector)]
                    )
                    loaded[_vector(vector)] = widen_vector(halves)

    def read(self, place: Place, position: Index) -> list[Expr]:
        if self.converts:
            return [loaded[position] for loaded in self.loaded]
        return [widen(operand[self._index(place, position)], self.problem.x.dtype) for operand in self.operands]

    @inline
    def write(self, place: Place, position: Index, values: Sequence[Expr]) -> None:
        for which, value in enumerate(values):
            if self.converts:
                self.computed[which][position] = value
            else:
                store(self.results[which], self._index(place, position), value, self.problem)

    @inline
    def store(self, place: Place) -> None:
        if self.converts:
            for result, computed in zip(self.results, self.computed, strict=True):
                for vector in T.serial(self.vectors):
                    if self.ragged is None:
                        result[self._vector(place, vector)] = narrow_vector(computed[_vector(vector)])
                    else:
                        self.ragged[_vector(vector)] = narrow_vector(computed[_vector(vector)])
                if self.ragged is not None:
                    for position in T.serial(self.length):
                        result[self._index(place, position)] = self.ragged[position]

    def _index(self, place: Place, position: Index) -> Place:
        return tuple(widened(self.problem, part) for part in (*place, position))

    def _vector(self, place: Place, vector: Index) -> Place:
        *outer, vector = self._index(place, vector)
        return *outer, *_vector(vector)


def _vector(vector: Expr) -> Place:
    return (T.Ramp(vector * HALF_VECTOR, T.cast(1, vector.dtype), HALF_VECTOR),)


@T.macro
def store(buffer: Buffer, index: Place, value: Expr, problem: Problem) -> None:
    """A tensor of 16-bit floats has the input's dtype."""
    exact = T.alloc_var("float32")  # rounding reads it several times
    exact = value
    buffer[index] = narrow(exact, problem.x.dtype if buffer.dtype == "uint16" else "float32")
