"""How each CUDA strategy divides a workload among blocks. The kernels and their configs both go by this."""

from __future__ import annotations

import math
from dataclasses import dataclass

from autotune import Device

from ...pieces.sizes import ceil_div
from ...pieces.types import Index
from ..problem import Problem

WIDEST_LOAD = 16
WHOLE = 0
"""The `block`, or the `resident` of `columns`, at which one block takes all of a channel."""
RESIDUAL_STEPS = 4
"""Vectors of a residual that a thread loads at once."""
LONGEST_RUN = 1024
"""The float32 terms that one thread adds in turn, before rounding shows."""
MOST_STEPS = 64
"""In a tile. They are unrolled, so more makes builds slow."""
_BYTES_IN_FLIGHT = 128  # per thread, when it streams


def vector_width(problem: Problem, vector_bytes: int, *multiples: int) -> int:
    """The most elements in a load, which must divide each of `multiples`."""
    return math.gcd(max(vector_bytes // problem.x.itemsize, 1), *multiples)


@dataclass(frozen=True)
class Blocks:
    """The work of `groups x splits` blocks.

    The channels are cut into groups, and a group's positions into splits of `span` each. A block takes one split, in
    `tiles` turns of `steps` steps. In a step each thread takes one vector, and the block `stride` positions.
    """

    problem: Problem
    threads: int
    persistent: bool
    width: int  # elements in a vector
    group: int  # channels in a block
    positions: int  # of a group: vectors for `channel` and `grid`, samples for `columns`
    stride: int
    span: int
    working_registers: int  # what a thread needs beside its tile

    @property
    def groups(self) -> int:
        return ceil_div(self.problem.channels, self.group)

    @property
    def splits(self) -> int:
        return ceil_div(self.positions, self.span)

    @property
    def is_split(self) -> bool:
        return self.splits > 1

    @property
    def count(self) -> Index:
        return self.groups * self.splits

    @property
    def all_steps(self) -> int:
        return ceil_div(self.span, self.stride)

    @property
    def full_steps(self) -> int:
        """The steps in which every thread of every block has a position."""
        return (self.positions - (self.splits - 1) * self.span) // self.stride

    @property
    def streaming_steps(self) -> int:
        """The most steps in a tile that is not kept."""
        tensors = self.problem.operand_count + self.problem.adds_residual
        return min(_BYTES_IN_FLIGHT // (self.width * self.problem.x.itemsize * tensors), 16)

    @property
    def tiles(self) -> int:
        return 1 if self.persistent else ceil_div(self.all_steps, self.streaming_steps)

    @property
    def steps(self) -> int:
        return ceil_div(self.all_steps, self.tiles)

    def room(self, device: Device) -> int:
        """How many of these blocks the registers of a multiprocessor can hold."""
        problem = self.problem
        vectors = self.steps * problem.operand_count + min(self.steps, RESIDUAL_STEPS) * problem.adds_residual
        registers = ceil_div(vectors * ceil_div(self.width * problem.x.itemsize, 4) + self.working_registers, 8) * 8
        if self.steps > MOST_STEPS or registers > 255:
            return 0
        return min(device.registers_per_unit // (registers * self.threads), device.threads_per_unit // self.threads, 16)

    def resident(self, device: Device) -> int:
        """How many to ask the compiler to leave room for. Left alone, it spends registers that keep blocks waiting."""
        return max(min(self.room(device), ceil_div(self.count, device.units)), 1)


@dataclass(frozen=True)
class VaryingBlocks(Blocks):
    """Blocks whose `positions` come at run time. So does their span, unless it `is_fixed`. None is persistent."""

    whole: bool
    is_fixed: bool
    most_resident: int

    @property
    def is_split(self) -> bool:
        return not self.whole

    @property
    def splits(self) -> int:
        return 1 if self.whole else super().splits

    @property
    def full_steps(self) -> int:
        return 0

    @property
    def steps(self) -> int:
        return super().steps if self.is_fixed else self.streaming_steps

    def resident(self, device: Device) -> int:
        return super().resident(device) if self.whole else max(min(self.room(device), self.most_resident), 1)


def _span(positions: int, most: int, granule: int) -> int:
    """Equal shares of at most about `most` positions."""
    return min(ceil_div(ceil_div(positions, ceil_div(positions, most)), granule) * granule, positions)


def _for_slopes(problem: Problem) -> int:
    """The registers that an activation's gradient needs, where a kept tile would otherwise take them all."""
    return 16 if problem.backward and problem.recomputes else 0


def channel_blocks(problem: Problem, block: int, threads: int, persistent: bool, vector_bytes: int) -> Blocks:
    width = vector_width(problem, vector_bytes, problem.plane)
    vectors = problem.length // width
    if problem.varies:
        whole, span = block == WHOLE, max(block // width, 1)
        return VaryingBlocks(
            problem,
            threads,
            persistent,
            width,
            1,
            vectors,
            threads,
            vectors if whole else span,
            24,
            whole,
            not whole,
            16,
        )
    span = vectors if block == WHOLE else _span(vectors, max(block // width, 1), 32)
    working = 24 + persistent * _for_slopes(problem)
    return Blocks(problem, threads, persistent, width, 1, vectors, threads, span, working)


def column_blocks(
    problem: Problem, device: Device, resident: int, threads: int, persistent: bool, group: int, least_steps: int = 1
) -> Blocks:
    """The samples are split so that the blocks fill the card once: each has a merge to pay for."""
    columns = group * problem.plane
    width = vector_width(problem, WIDEST_LOAD, columns, problem.channels * problem.plane)
    stride = threads // (columns // width)
    wave = max(device.units * resident // ceil_div(problem.channels, group), 1)
    working = 20 + (4 if problem.backward and not problem.activation else 5) * width
    if problem.varies:
        whole, samples = resident == WHOLE, problem.samples
        span = samples if whole else ceil_div(samples, wave * max(stride, 1)) * stride
        return VaryingBlocks(
            problem, threads, persistent, width, group, samples, stride, span, working, whole, False, resident
        )
    waves = ceil_div(problem.samples, wave * max(stride, 1) * LONGEST_RUN)
    most = max(ceil_div(problem.samples, wave * waves), least_steps * stride)
    span = problem.samples if resident == WHOLE else _span(problem.samples, most, max(stride, 1))
    return Blocks(problem, threads, persistent, width, group, problem.samples, stride, span, working)


def channels_in_vector(blocks: Blocks) -> int:
    """The most channels that one vector of `columns` reaches into."""
    plane, width = blocks.problem.plane, blocks.width
    return max((start % plane + width - 1) // plane + 1 for start in range(0, plane * width, width))


def grid_teams(problem: Problem, device: Device, block: int, resident: int) -> int:
    """How many channels are in flight at once; 0 if one channel does not fit on the card."""
    most = min(device.units * resident // ceil_div(problem.length, block), problem.channels)
    return most and ceil_div(problem.channels, ceil_div(problem.channels, most))


def grid_blocks(problem: Problem, device: Device, teams: int, threads: int, resident: int) -> Blocks:
    width = vector_width(problem, WIDEST_LOAD, problem.plane)
    vectors, blocks_in_team = problem.length // width, device.units * resident // teams
    span = min(ceil_div(ceil_div(vectors, blocks_in_team), 8) * 8, vectors)
    return Blocks(problem, threads, True, width, 1, vectors, threads, span, 32 + _for_slopes(problem))


def flat_width(problem: Problem) -> int:
    return vector_width(problem, WIDEST_LOAD, math.prod(problem.x.shape[problem.varies :]))
