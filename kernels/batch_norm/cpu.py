"""The CPU strategies. Sums are float64, about the channel's first element, and loops are left to the C++ compiler."""

import platform
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.halves import as_stored, narrow, widen
from ..pieces.program import Buffers, alias, generic_program, program
from .formulas import Values, formulas_for, widened
from .generic_geometry import SHAPE, sized
from .problem import Problem


class Elements:
    """A workload's tensors, and `lanes` sets of sums and coefficients."""

    def __init__(self, problem: Problem, buffers: Buffers, lanes: int) -> None:
        self.problem, self.buffers, self.lanes = problem, buffers, lanes
        self.dtypes = {name: spec.dtype for name, spec in problem.tensors.items()}
        shape, stored = (problem.samples, problem.channels, problem.plane), as_stored(problem.x).dtype
        self.operands = [alias(buffers[name], shape, stored) for name in problem.operands]
        self.late = [alias(buffers[name], shape, stored) for name in problem.late_operands]
        self.results = [alias(buffers[name], shape, stored) for name in problem.results]
        self.formulas = formulas_for(problem)(problem, buffers, self._parameter)
        self.first, self.second = T.alloc_local((lanes,), "float64"), T.alloc_local((lanes,), "float64")

    def _parameter(self, name: str, channel: Any) -> Any:
        return widen(self.buffers[name][channel], self.dtypes[name])

    def _widened(self, index: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(widened(self.problem, part) for part in index)

    def at(self, *index: Any) -> list[Any]:
        index = self._widened(index)
        return [widen(operand[index], self.problem.x.dtype) for operand in (*self.operands, *self.late)]

    def terms(self, sample: Any, channel: Any, position: Any) -> Values:
        return self.formulas.terms(self.formulas.parameters(channel), self.at(sample, channel, position))

    def pivot(self, channel: Any) -> Any:
        return self._parameter("mean", channel) if self.problem.backward else self.at(0, channel, 0)[0]

    def sums(self, lane: Any, channel: Any) -> list[Any]:
        added = [self.first[lane], self.second[lane]]
        return added if self.problem.backward else [None, T.cast(self.pivot(channel), "float64"), *added]

    @inline
    def clear(self) -> None:
        for lane in T.serial(self.lanes):
            self.first[lane] = T.float64(0)
            self.second[lane] = T.float64(0)

    @inline
    def add(self, lane: Any, operands: Values, pivot: Any) -> None:
        deviation = T.cast(operands[0], "float64") - T.cast(pivot, "float64")
        term = T.cast(operands[1], "float64") if self.problem.backward else deviation
        self.first[lane] += term
        self.second[lane] += term * deviation

    @inline
    def sum_channel(self, channel: Any) -> None:
        """Leaves the sums in lane 0. Separate lanes let the compiler vectorise without reordering additions."""
        whole, rest = self.problem.plane // self.lanes, self.problem.plane % self.lanes
        pivot = T.alloc_var("float32", init=self.pivot(channel))
        self.clear()
        for sample in T.serial(self.problem.samples):
            for chunk in T.serial(whole):
                for lane in T.serial(self.lanes):
                    self.add(lane, self.terms(sample, channel, chunk * self.lanes + lane), pivot)
            for lane in T.serial(rest):
                self.add(lane, self.terms(sample, channel, whole * self.lanes + lane), pivot)
        for lane in T.serial(1, self.lanes):
            self.first[0] += self.first[lane]
            self.second[0] += self.second[lane]

    @inline
    def solve(self, lane: Any, channel: Any, coefficients: Any, column: Any) -> None:
        """Fill a column of `coefficients`, and record the channel's results."""
        sums, parameters = self.sums(lane, channel), self.formulas.parameters(channel)
        for row, value in enumerate(self.formulas.coefficients(sums, parameters)):
            coefficients[row, column] = value
        for name, value in self.formulas.records(sums, parameters).items():
            self._store(self.buffers[name], (channel,), value, self.dtypes[name])

    @inline
    def _store(self, buffer: Any, index: tuple[Any, ...], value: Any, dtype: str) -> None:
        exact = T.alloc_var("float32")
        exact = value
        buffer[index] = narrow(exact, dtype)

    def write(self, index: tuple[Any, ...], coefficients: Any, column: Any) -> None:
        values = [coefficients[row, column] for row in range(self.formulas.coefficient_count)]
        for result, value in zip(self.results, self.formulas.apply(values, self.at(*index)), strict=True):
            self._store(result, self._widened(index), value, self.problem.x.dtype)


@T.macro
def _private(shape: tuple[int, int]) -> Any:
    """TileLang runs a grid in parallel only if it sees each task overwrite its local buffers in one loop."""
    buffer = T.alloc_local(shape, "float32")
    T.clear(buffer)
    return buffer


@T.macro
def _each(count: int, parallel: bool, task: Any) -> None:
    with T.Kernel(count if parallel else 1) as outer:
        for inner in T.serial(1 if parallel else count):
            task(outer + inner)


def _program(problem: Problem, body: Any, sizes: tuple[str, ...] = (), **scratch: TensorSpec) -> Any:
    tensors = {name: as_stored(spec) for name, spec in problem.tensors.items()} | scratch
    function = (
        generic_program(tensors, problem.scalars, sizes, body) if sizes else program(tensors, problem.scalars, body)
    )
    if problem.x.itemsize == 2 and platform.machine() == "x86_64":  # converting is arithmetic, not memory traffic
        return function.with_attr("tilelang_compile_flags", ["-mprefer-vector-width=512"])
    return function


@T.macro
def _write_plane(elements: Elements, sample: Any, index: Any, coefficients: Any) -> None:
    for position in T.serial(elements.problem.plane):
        elements.write((sample, index, position), coefficients, 0)


@T.macro
def _solve_channel(elements: Elements, index: Any, persistent: bool) -> None:
    count = elements.formulas.coefficient_count
    own = _private((count, 1))
    if elements.problem.reduces:
        elements.sum_channel(index)
    elements.solve(0, index, own, 0)
    if persistent:
        for sample in T.serial(elements.problem.samples):
            _write_plane(elements, sample, index, own)
    else:
        for row in T.serial(count):
            elements.buffers["coefficients"][index, row] = own[row, 0]


@T.macro
def _run_group(elements: Elements, first: Any, size: Any) -> None:
    problem = elements.problem
    coefficients = _private((elements.formulas.coefficient_count, elements.lanes))
    if problem.reduces:
        elements.clear()
        for sample, lane, position in T.grid(problem.samples, size, problem.plane):
            elements.add(lane, elements.terms(sample, first + lane, position), elements.pivot(first + lane))
    for lane in T.serial(size):
        elements.solve(lane, first + lane, coefficients, lane)
    for sample, lane, position in T.grid(problem.samples, size, problem.plane):
        elements.write((sample, first + lane, position), coefficients, lane)


def channel(workload: Any, block: int, persistent: bool, parallel: bool) -> Any:
    """Vectorised along the plane, with `block` sums side by side.

    Persistent: a channel is normalised right after it is summed, while it is in cache. Otherwise all channels are
    summed first, and the result is written in the order of memory.
    """
    problem = Problem.of(workload)
    count = formulas_for(problem).coefficient_count

    @T.macro
    def write_row(buffers: Buffers, row: Any) -> None:
        own = _private((count, 1))
        for entry in T.serial(count):
            own[entry, 0] = buffers["coefficients"][row % problem.channels, entry]
        _write_plane(Elements(problem, buffers, 1), row // problem.channels, row % problem.channels, own)

    def body(buffers: Buffers) -> None:
        _each(
            problem.channels,
            parallel and (persistent or problem.reduces),
            lambda index: _solve_channel(Elements(problem, buffers, block), index, persistent),
        )
        if not persistent:
            _each(problem.samples * problem.channels, parallel, lambda row: write_row(buffers, row))

    scratch = {} if persistent else {"coefficients": TensorSpec((problem.channels, count), "float32")}
    return _program(problem, body, (), **scratch)


def columns(workload: Any, block: int, parallel: bool) -> Any:
    """Vectorised across `block` adjacent channels, for planes too short to vectorise along."""
    problem = Problem.of(workload)
    block = min(block, problem.channels)
    whole, rest = divmod(problem.channels, block)

    def body(buffers: Buffers) -> None:
        _each(whole, parallel, lambda group: _run_group(Elements(problem, buffers, block), group * block, block))
        if rest:
            _each(1, False, lambda _: _run_group(Elements(problem, buffers, rest), whole * block, rest))

    return _program(problem, body)


def generic(workload: Any, group: int) -> Any:
    """`columns` with `group` channels to a task, or if that is 0 `channel`, with sizes given at run time."""

    def body(buffers: Buffers) -> None:
        problem = sized(Problem.of(workload), buffers, 1 if group else 0)

        def run_group(index: Any) -> None:
            _run_group(Elements(problem, buffers, group), index * group, T.min(group, problem.channels - index * group))

        if group:  # on one thread: TileLang cannot prove that these groups do not overlap
            _each((problem.channels + group - 1) // group, False, run_group)
        else:
            _each(problem.channels, True, lambda index: _solve_channel(Elements(problem, buffers, 16), index, True))

    return _program(Problem.of(workload), body, SHAPE)
