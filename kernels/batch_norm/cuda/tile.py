"""A tile: the vectors that one thread holds in registers. Loops are unrolled, so its loads are in flight together."""

from collections.abc import Callable
from typing import TypeAlias

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.buffers import row_of
from ...pieces.signatures import ABSENT
from ...pieces.types import Buffer, Expr, Index
from ...pieces.vectors import Vectors
from ..tensors import Activations
from .blocks import RESIDUAL_STEPS, Blocks
from .sums import ChannelState

Place: TypeAlias = Callable[[Index], tuple[Expr, Index]]
"""Where a tile lies. For each step it gives whether there is a vector, and that vector's index in the tensor."""


class Tile:
    """`steps` vectors of each operand, with `width` lanes each."""

    def __init__(self, blocks: Blocks, tensors: Activations) -> None:
        self.width, self.steps = blocks.width, blocks.steps
        x = blocks.problem.x
        self.operands = [Vectors(each, x, self.width) for each in tensors.operands]
        self.results = [Vectors(each, x, self.width) for each in tensors.results]
        self.residual = None if tensors.residual is ABSENT else Vectors(tensors.residual, x, self.width)
        self.held = [operand.registers(self.steps) for operand in self.operands]

    def elements(self, step: Index, lane: Index) -> list[Expr]:
        return [operand.element(held, step, lane) for operand, held in zip(self.operands, self.held, strict=True)]

    @inline
    def load(self, place: Place) -> None:
        for step in T.unroll(self.steps):
            exists, vector = place(step)
            if exists:
                for operand, held in zip(self.operands, self.held, strict=True):
                    operand.load(held, step, vector)

    @inline
    def accumulate(self, place: Place, state: ChannelState) -> None:
        """The first pass: add the loaded tile to this thread's sums."""
        per_row = self.width // state.rows
        for step in T.unroll(self.steps):
            if place(step)[0]:
                if step == 0:
                    for row in T.unroll(state.rows):
                        state.sums.start(row, self.elements(0, row))
                for lane in T.unroll(self.width):
                    parameters = row_of(state.parameters, lane // per_row)
                    terms = state.formulas.terms(parameters, self.elements(step, lane))
                    state.sums.add(lane // per_row, terms, parameters)
                for row in T.unroll(state.rows):
                    state.sums.count(row, per_row)
            # The first pivot may be an outlier: leave it after 8 elements, and then each time the count doubles.
            if ((step + 1) * per_row >= 8 and (step & (step + 1)) == 0) or step == self.steps - 1:
                for row in T.unroll(state.rows):
                    state.sums.recentre(row)

    @inline
    def write(self, place: Place, state: ChannelState) -> None:
        """The second pass: apply the coefficients to the loaded tile, and store the results."""
        floats = [T.alloc_local((self.width,), "float32") for _ in self.results]
        ahead = None if self.residual is None else self.residual.registers(RESIDUAL_STEPS)
        for step in T.unroll(self.steps):
            if self.residual is not None:
                load_ahead(self.residual, ahead, place, step, self.steps)
            exists, vector = place(step)
            if exists:
                for lane in T.unroll(self.width):
                    operands = self.elements(step, lane)
                    if self.residual is not None:
                        operands.append(self.residual.element(ahead, step % RESIDUAL_STEPS, lane))
                    for buffer, value in zip(floats, state.apply(lane, self.width, operands), strict=True):
                        buffer[lane] = value
                for result, buffer in zip(self.results, floats, strict=True):
                    result.store(vector, buffer)


@T.macro
def load_ahead(residual: Vectors, registers: Buffer, place: Place, step: Index, steps: int) -> None:
    """Load the residual a few steps at a time: enough to hide the latency, without the registers of a second tile."""
    if step % RESIDUAL_STEPS == 0:
        for ahead in T.unroll(RESIDUAL_STEPS):
            exists, vector = place(step + ahead)
            if step + ahead < steps and exists:
                residual.load(registers, ahead, vector)
