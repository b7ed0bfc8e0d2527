"""The row reduction on a CPU. The first pass brings a row into the cache, where the others find it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import own_buffers_if
from ...pieces.halves import as_stored
from ...pieces.signatures import ABSENT, Absent
from ...pieces.sizes import FLOATS, ceil_div
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..c_math import SOURCE, exp, greater, lowest, minus
from ..problem import Problem
from ..programs import program
from ..row import Element, Exponentials, Row, Schedule, Term, Terms, present, store, wanted, when
from .halves import SOURCE as HALVES
from .halves import narrow, widen

_MOST_KEPT = 2**18  # exponentials. More would not stay in the cache
_MOST_IN_A_SUM = 256  # terms, before a lane's sum is moved to a longer one


def rows(workload: Workload, block: int, lanes: int, parallel: bool) -> PrimFunc:
    return program(Tasks(Problem.of(workload), block, lanes, parallel))


class Tasks(Schedule):
    def __init__(self, problem: Problem, block: int, lanes: int, parallel: bool) -> None:
        super().__init__(problem)
        self.block, self.parallel = block, parallel
        self.lanes = min(lanes, 1 << (problem.width.bit_length() - 1))

    def stored_dtype(self, name: str) -> str:
        return as_stored(self.problem.specs[name]).dtype

    def flag(self) -> Buffer | Absent:
        return ABSENT if self.problem.has_probabilities else T.Tensor((1,), "int32")

    def parts(self) -> Expr:
        return ceil_div(self.outer, self.block)

    def rounded(self, value: Expr, dtype: str) -> Expr:
        return value if dtype == "float32" else widen(T.bind(narrow(value, dtype)), dtype)

    def load(self, tensor: Buffer, *index: Index) -> Expr:
        dtype = self.dtype_of(tensor)
        return widen(tensor[_padded(tensor, index)], dtype) if dtype in FLOATS else tensor[_padded(tensor, index)]

    def put(self, tensor: Buffer, index: Sequence[Index], value: Expr) -> None:
        store(tensor, _padded(tensor, index), narrow(value, self.dtype_of(tensor)))

    @contextmanager
    def _grid(self, count: Index, parallel: bool = False) -> Iterator[Expr]:
        with T.Kernel(count if parallel else 1) as task:
            T.import_source(SOURCE + HALVES)
            own_buffers_if(True)
            with T.serial(1 if parallel else count) as turn:
                yield task if parallel else turn

    def rows(
        self,
        matrices: Sequence[Buffer | Absent],
        parameters: Sequence[Buffer | Absent] = (),
        statistics: Sequence[Buffer | Absent] = (),
        column_sums: Sequence[Buffer | Absent] = (),
        partials: Buffer | Absent = ABSENT,
    ) -> Iterator[Row]:
        problem, summed = self.problem, present(column_sums)
        with self._grid(self.parts(), self.parallel) as task:
            sums = _filled(len(summed) * problem.width, T.float32(0)) if summed else None
            with T.serial(self.block) as turn:
                outer = task * self.block + turn
                with when(outer < self.outer), T.serial(problem.inner) as inner:
                    yield CachedRow(self, outer, inner, [each.name for each in summed], sums)
            if sums is not None:
                with T.serial(len(summed) * problem.width) as column:
                    store(partials, (task, column), sums[column])
        if summed:
            self._add_parts(partials, summed)

    def _add_parts(self, partials: Buffer, summed: Sequence[Buffer]) -> None:
        width = self.problem.width
        with self._grid(1):
            for index, tensor in enumerate(summed):
                totals = _filled(width, T.float64(0))
                with T.serial(self.parts()) as part, T.serial(width) as column:
                    term = partials[part, index * width + column]
                    store(totals, [column], totals[column] + T.cast(term, "float64"))
                with T.serial(width) as column:
                    self.put(tensor, [column], T.cast(totals[column], "float32"))

    def require(self, target: Buffer, is_valid: Callable[[Expr], Expr], flag: Buffer | Absent) -> None:
        """In a loop of its own, since tasks that share a flag would not be independent."""
        with T.serial(self.outer) as outer, T.serial(self.problem.inner) as inner:
            is_bad = T.Not(is_valid(self.load(target, outer, inner)))
            with when(is_bad):
                store(flag, [0], T.int32(1))

    def total(
        self, tensors: Sequence[Buffer], partials: Buffer | Absent, results: Callable[..., Mapping[Buffer, Expr]]
    ) -> None:
        with self._grid(1):
            totals = _filled(len(tensors), T.float64(0))
            with T.serial(self.outer) as outer, T.serial(self.problem.inner) as inner:
                for index, tensor in enumerate(tensors):
                    store(totals, [index], totals[index] + T.cast(tensor[outer, inner], "float64"))
            for tensor, value in results(*(T.cast(totals[index], "float32") for index in range(len(tensors)))).items():
                self.put(tensor, [0], value)


@dataclass
class CachedRow(Row):
    tasks: Tasks
    outer: Expr
    inner: Expr
    summed: list[str]
    column_sums: Buffer | None  # the task's

    def _place(self, tensor: Buffer, column: Index) -> tuple[Index, ...]:
        return (column,) if len(tensor.shape) == 1 else (self.outer, column * self.tasks.problem.inner + self.inner)

    def _at(self, column: Expr) -> Element:
        return Element(lambda tensor: self.element_of(tensor, column), column)

    def _reduce(self, terms: Sequence[Term], start: Expr, merge: Callable[[Expr, Expr], Expr]) -> list[Expr]:
        """Separate lanes let the compiler vectorise without reordering additions."""
        lanes, width = self.tasks.lanes, self.tasks.problem.width
        totals = [_filled(lanes, start) for _ in terms]

        def visit(into: Sequence[Buffer], first: Index, count: int) -> None:
            """`count` columns, which go to the lanes in turn."""
            chunks, done = count // lanes, 0
            for turns, length in (chunks, lanes), (1, count % lanes):
                if turns and length:
                    with T.serial(turns) as chunk, T.serial(length) as lane:
                        at = self._at(first + done + chunk * lanes + lane)
                        for each, term in zip(into, terms, strict=True):
                            store(each, [lane], merge(each[lane], term(at)))
                done = chunks * lanes

        run = lanes * _MOST_IN_A_SUM
        if width >= run:
            with T.serial(width // run) as index:
                short = [_filled(lanes, start) for _ in terms]
                visit(short, index * run, run)
                with T.serial(lanes) as lane:
                    for each, other in zip(totals, short, strict=True):
                        store(each, [lane], merge(each[lane], other[lane]))
        visit(totals, width - width % run, width % run)
        for each in totals:
            for half in (lanes >> level for level in range(1, lanes.bit_length())):
                with T.serial(half) as lane:
                    store(each, [lane], merge(each[lane], each[lane + half]))
        return [T.bind(each[0]) for each in totals]

    def sums(self, *terms: Term) -> list[Expr]:
        return self._reduce(terms, T.float32(0), lambda a, b: a + b)

    def exponentials(self, term: Term, keep: bool = False) -> Exponentials:
        width, (peak,) = self.tasks.problem.width, self._reduce([term], lowest(), greater)

        def power(at: Element) -> Expr:
            return exp(minus(term(at), peak))

        if not keep or width > _MOST_KEPT:
            return Exponentials(peak, self.sums(power)[0], power)
        kept = T.alloc_local((width,), "float32")
        with T.serial(width) as column:
            store(kept, [column], power(self._at(column)))
        return Exponentials(peak, self.sums(lambda at: kept[at.column])[0], lambda at: kept[at.column])

    def write(self, results: Terms, column_sums: Terms | None = None) -> None:
        with T.serial(self.tasks.problem.width) as column:
            at = self._at(column)
            values = [(tensor, T.bind(term(at))) for tensor, term in wanted(results)]  # a store could change an input
            for tensor, term in wanted(column_sums):
                assert self.column_sums is not None
                place = self.summed.index(tensor.name) * self.tasks.problem.width + column
                store(self.column_sums, [place], self.column_sums[place] + term(at))
            for tensor, value in values:
                self.tasks.put(tensor, self._place(tensor, column), value)

    def value_of(self, tensor: Buffer) -> Expr:
        return T.bind(self.tasks.load(tensor, *((0,) if len(tensor.shape) == 1 else (self.outer, self.inner))))

    def element_of(self, tensor: Buffer, column: Expr) -> Expr:
        return self.tasks.load(tensor, *self._place(tensor, column))

    def record(self, values: Mapping[Buffer | Absent, Expr]) -> None:
        for tensor, value in wanted(values):
            self.tasks.put(tensor, (self.outer, self.inner), value)


def _padded(tensor: Buffer, index: Sequence[Index]) -> tuple[Index, ...]:
    return (index[0], *[0] * (len(tensor.shape) - len(index)), *index[1:])


def _filled(size: int, value: Expr) -> Buffer:
    buffer = T.alloc_local((size,), value.dtype)
    with T.serial(size) as index:
        store(buffer, [index], value)
    return buffer
