"""The vectors that one thread holds, and the per-channel values that go with them."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ..pieces.program import Buffers, assign, row_of
from ..pieces.vectors import Vectors
from .cuda_geometry import LATE_STEPS, Blocks
from .cuda_sums import GradientSums, Moments
from .formulas import formulas_for
from .problem import Problem

Place = Callable[[Any], tuple[Any, Any]]
"""For a step of the tile: whether there is a vector, and its index in the tensor."""


def inside(blocks: Blocks, split: Any, step: Any, position: Any) -> Any:
    """Whether a position in a block's span exists. Once steps are unrolled, only the last few test anything."""
    if not blocks.problem.generic and blocks.span * blocks.splits == blocks.positions:
        return T.Or(step < blocks.full_steps, position < blocks.span)
    return T.Or(step < blocks.full_steps, position < T.min(blocks.span, blocks.positions - split * blocks.span))


class Channels:
    """The sums, parameters and coefficients of `rows` channels, in registers."""

    def __init__(self, problem: Problem, buffers: Buffers, rows: int = 1) -> None:
        self.rows = rows
        self.formulas = formulas_for(problem)(problem, buffers)
        self.sums = GradientSums(rows) if problem.backward else Moments(rows)
        self.parameters = T.alloc_local((rows, len(self.formulas.parameter_defaults)), "float32")
        self.coefficients = T.alloc_local((rows, self.formulas.coefficient_count), "float32")

    def fetch(self, row: Any, channel: Any) -> None:
        """Call this early: the loads then wait alongside the tile's, not after the reduction."""
        assign(self.parameters, row, self.formulas.parameters(channel))

    def solve(self, row: Any) -> None:
        assign(self.coefficients, row, self.formulas.coefficients(self.sums[row], row_of(self.parameters, row)))

    @inline
    def record(self, channel: Any) -> None:
        for name, value in self.formulas.records(self.sums[0], row_of(self.parameters, 0)).items():
            self.formulas.buffers[name][channel] = T.cast(value, self.formulas.buffers[name].dtype)


class Tile:
    """`steps` vectors of each operand. `Channels` has one row for all of them, or a row for each lane."""

    def __init__(self, problem: Problem, buffers: Buffers, width: int, steps: int) -> None:
        self.width, self.steps = width, steps
        self.operands = [Vectors(buffers[name], problem.x, width) for name in problem.operands]
        self.late = [Vectors(buffers[name], problem.x, width) for name in problem.late_operands]
        self.results = [Vectors(buffers[name], problem.x, width) for name in problem.results]
        self.held = [operand.registers(steps) for operand in self.operands]

    def elements(self, step: Any, lane: Any) -> list[Any]:
        return [operand.element(held, step, lane) for operand, held in zip(self.operands, self.held, strict=True)]

    @inline
    def load(self, place: Place) -> None:
        for step in T.unroll(self.steps):
            exists, vector = place(step)
            if exists:
                for operand, held in zip(self.operands, self.held, strict=True):
                    operand.load(held, step, vector)

    @inline
    def accumulate(self, place: Place, channels: Channels) -> None:
        per_row = self.width // channels.rows
        for step in T.unroll(self.steps):
            if place(step)[0]:
                if step == 0:
                    for row in T.unroll(channels.rows):
                        channels.sums.start(row, self.elements(0, row))
                for lane in T.unroll(self.width):
                    parameters = row_of(channels.parameters, lane // per_row)
                    terms = channels.formulas.terms(parameters, self.elements(step, lane))
                    channels.sums.add(lane // per_row, terms, parameters)
                for row in T.unroll(channels.rows):
                    channels.sums.count(row, per_row)
            # The first pivot may be an outlier: leave it after 8 elements, and then each time the count doubles.
            if ((step + 1) * per_row >= 8 and (step & (step + 1)) == 0) or step == self.steps - 1:
                for row in T.unroll(channels.rows):
                    channels.sums.recentre(row)

    @inline
    def write(self, place: Place, channels: Channels, before_lane: Callable[[Any, Any], None] | None = None) -> None:
        """`before_lane` gets each element's vector and lane, and may change the coefficients."""
        floats = [T.alloc_local((self.width,), "float32") for _ in self.results]
        late = [operand.registers(LATE_STEPS) for operand in self.late]
        for step in T.unroll(self.steps):
            if len(self.late) > 0:
                self._load_late(place, late, step)
            exists, vector = place(step)
            if exists:
                for lane in T.unroll(self.width):
                    if before_lane is not None:
                        before_lane(vector, lane)
                    coefficients = row_of(channels.coefficients, lane // (self.width // channels.rows))
                    more = [
                        each.element(own, step % LATE_STEPS, lane) for each, own in zip(self.late, late, strict=True)
                    ]
                    values = channels.formulas.apply(coefficients, [*self.elements(step, lane), *more])
                    for buffer, value in zip(floats, values, strict=True):
                        buffer[lane] = value
                for result, buffer in zip(self.results, floats, strict=True):
                    result.store(vector, buffer)

    @inline
    def _load_late(self, place: Place, late: list[Any], step: Any) -> None:
        """A few steps at a time: enough to hide the latency, without the registers of a second tile."""
        if step % LATE_STEPS == 0:
            for ahead in T.unroll(LATE_STEPS):
                exists, vector = place(step + ahead)
                if step + ahead < self.steps and exists:
                    for operand, registers in zip(self.late, late, strict=True):
                        operand.load(registers, ahead, vector)
