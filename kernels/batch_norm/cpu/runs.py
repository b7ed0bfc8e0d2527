"""How a CPU task reads and writes the large tensors: a run of adjacent elements at a time, as float32."""

from collections.abc import Callable, Sequence
from functools import partial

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

    `read` and `write` take single elements. `load` and `transform` take a whole run, which lets the processor convert
    float16 in vectors, several times faster than arithmetic on each element would.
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

    def first(self, place: Place) -> Expr:
        """The input's first element in a run."""
        return self.read(place, 0)[0]

    def read(self, place: Place, position: Index) -> list[Expr]:
        return [widen(operand[self._index(place, position)], self.problem.x.dtype) for operand in self.operands]

    @inline
    def write(self, place: Place, position: Index, values: Sequence[Expr]) -> None:
        for which, value in enumerate(values):
            store(self.results[which], self._index(place, position), value, self.problem)

    def load(self, place: Place, count: int) -> Callable[[Index], list[Expr]]:
        """Gives a reader of the first `count` operands in a run."""
        if not self.converts:
            return partial(self.read, place)
        loaded = [_alloc(self.length, "float32") for _ in self.operands[:count]]
        self._widen(place, 0, loaded)
        return lambda position: [each[position] for each in loaded]

    @inline
    def transform(self, place: Place, function: Callable[[Index, Sequence[Expr]], Sequence[Expr]]) -> None:
        """Writes a run's results, which `function` makes of each position and its operands."""
        if self.converts:
            size = _piece_of(self.length)
            loaded = [_alloc(size, "float32") for _ in self.operands]
            computed = [_alloc(size, "float32") for _ in self.results]
            for piece in T.serial(self.length // size):
                self._widen(place, piece * (size // HALF_VECTOR), loaded)
                for lane in T.serial(size):
                    for which, value in enumerate(function(piece * size + lane, [each[lane] for each in loaded])):
                        computed[which][lane] = value
                self._narrow(place, piece * (size // HALF_VECTOR), computed)
        else:
            for position in T.serial(self.length):
                self.write(place, position, function(position, self.read(place, position)))

    # TileLang has vectors only at multiples of their size, so a ragged run passes through a buffer.

    @inline
    def _widen(self, place: Place, first: Index, targets: Sequence[Buffer]) -> None:
        for operand, target in zip(self.operands, targets, strict=False):
            if self.length % HALF_VECTOR:
                halves = _alloc(HALF_VECTOR, "uint16")
                for vector in T.serial(self.length // HALF_VECTOR):
                    for lane in T.serial(HALF_VECTOR):
                        halves[lane] = operand[self._index(place, vector * HALF_VECTOR + lane)]
                    target[_vector(vector)] = widen_vector(halves[_vector(T.int32(0))])
                for position in T.serial(self.length // HALF_VECTOR * HALF_VECTOR, self.length):
                    target[position] = widen(operand[self._index(place, position)], "float16")
            else:
                for vector in T.serial(int(target.shape[0]) // HALF_VECTOR):
                    target[_vector(vector)] = widen_vector(operand[self._vector(place, first + vector)])

    @inline
    def _narrow(self, place: Place, first: Index, sources: Sequence[Buffer]) -> None:
        ragged = _alloc(self.length, "uint16") if self.length % HALF_VECTOR else None
        for result, source in zip(self.results, sources, strict=True):
            for vector in T.serial(int(source.shape[0]) // HALF_VECTOR):
                if ragged is None:
                    result[self._vector(place, first + vector)] = narrow_vector(source[_vector(vector)])
                else:
                    ragged[_vector(vector)] = narrow_vector(source[_vector(vector)])
            if ragged is not None:
                for position in T.serial(self.length):
                    result[self._index(place, position)] = ragged[position]

    def _index(self, place: Place, position: Index) -> Place:
        return tuple(widened(self.problem, part) for part in (*place, position))

    def _vector(self, place: Place, vector: Index) -> Place:
        *outer, vector = self._index(place, vector)
        return *outer, *_vector(vector)


def _alloc(size: int, dtype: str) -> Buffer:
    return T.alloc_local((ceil_div(size, HALF_VECTOR) * HALF_VECTOR,), dtype)


def _piece_of(length: int) -> int:
    """A short piece stays in registers. g++ would unroll a loop over a single vector, and then not vectorise it."""
    return next((each for each in range(2 * HALF_VECTOR, length, HALF_VECTOR) if length % each == 0), length)


def _vector(vector: Expr) -> Place:
    return (T.Ramp(vector * HALF_VECTOR, T.cast(1, vector.dtype), HALF_VECTOR),)


@T.macro
def store(buffer: Buffer, index: Place, value: Expr, problem: Problem) -> None:
    """A tensor of 16-bit floats has the input's dtype."""
    exact = T.alloc_var("float32")  # rounding reads it several times
    exact = value
    buffer[index] = narrow(exact, problem.x.dtype if buffer.dtype == "uint16" else "float32")
