"""How the CUDA kernels divide a tensor among blocks, and which configs are valid. No TileLang here."""

from __future__ import annotations

import math
from dataclasses import dataclass

from autotune import Device, Workload

from ...pieces.sizes import WARP, ceil_div
from ...pieces.types import Index
from ..problem import Problem, run_time_sizes, supported

GENERIC_THREADS, GENERIC_STEPS, GENERIC_TURNS = 256, 2, 8
_WIDEST_LOAD = 16  # bytes
_FEWEST_THREADS = 64


def vector_width(problem: Problem, run: int) -> int:
    """The most elements that one load can take, if no vector may cross the end of a `run`."""
    return math.gcd(_WIDEST_LOAD // problem.x.itemsize, run)


def _whole_warps(threads: int) -> bool:
    return _FEWEST_THREADS <= threads <= 1024 and threads % WARP == 0


def resident_blocks(device: Device, threads: int) -> int:
    return device.units * (device.threads_per_unit // threads)


def flat_valid(workload: Workload, device: Device, threads: int, steps: int, persistent: bool) -> bool:
    problem = Problem.of(workload)
    vectors = problem.numel // vector_width(problem, problem.numel)
    if not _whole_warps(threads) or not 0 < steps <= 16 or (steps > 1 and threads * steps > vectors):
        return False
    return not persistent or vectors > resident_blocks(device, threads) * threads * steps


def flat_default(workload: Workload, device: Device) -> dict[str, int]:
    """32 bytes in flight for each thread, once that still leaves blocks for the whole card."""
    problem = Problem.of(workload)
    width = vector_width(problem, problem.numel)
    steps = min(2 * _WIDEST_LOAD // (width * problem.x.itemsize), 8)
    while steps > 1 and problem.numel < 4 * device.units * 256 * steps * width:
        steps //= 2
    return {"threads": 256, "steps": steps, "persistent": False}


def generic_flat_default(workload: Workload) -> dict[str, int]:
    problem = Problem.of(workload)
    width = vector_width(problem, problem.numel)
    return {"width": width, "straddles": problem.inner % width != 0}


@dataclass(frozen=True)
class Blocks:
    """A thread keeps its channels, and takes `turns` times `steps` positions in them.

    With a `group` of 0 a block is in one channel, and a position is a vector. Otherwise a block has `group` adjacent
    vectors of each row of `period` elements, and a position is a row.
    """

    problem: Problem
    width: int
    group: int
    threads: int
    steps: int
    turns: int

    @property
    def depth(self) -> int:
        """The positions that a block takes in one step."""
        return self.threads // (self.group or 1)

    @property
    def run(self) -> Index:
        """The vectors of a row, or of one plane of a channel."""
        return (self.problem.period if self.group else self.problem.inner) // self.width

    @property
    def positions(self) -> Index:
        return self.problem.outer if self.group else self.problem.outer * self.run

    @property
    def span(self) -> int:
        return self.depth * self.steps * self.turns

    @property
    def splits(self) -> Index:
        return ceil_div(self.positions, self.span)

    @property
    def count(self) -> Index:
        return self.splits * (ceil_div(self.run, self.group) if self.group else self.problem.channels)

    @property
    def partials(self) -> Index:
        """How many pairs of sums the blocks leave for each channel."""
        return self.splits * (self.problem.inner if self.group else 1)

    def vector_at(self, own: Index, position: Index) -> Index:
        """Where in the tensor a thread's position is. `own` is its vector of each row, or else its channel."""
        problem, run = self.problem, self.run
        if self.group:
            return position * run + own
        if isinstance(problem.outer, int) and problem.outer == 1:
            return own * run + position
        return (position // run * problem.channels + own) * run + position % run


def _by_columns(problem: Problem) -> bool:
    return not problem.one_channel and problem.inner < (256 if problem.outer >= 64 else WARP)


def planes_covers(workload: Workload) -> bool:
    return supported(workload) and not _by_columns(Problem.of(workload))


def columns_covers(workload: Workload) -> bool:
    return supported(workload) and _by_columns(Problem.of(workload))


def blocks_of(workload: Workload, threads: int, steps: int, turns: int) -> Blocks:
    problem = Problem.of(workload)
    if not _by_columns(problem):
        return Blocks(problem, vector_width(problem, problem.inner), 0, threads, steps, turns)
    width = vector_width(problem, problem.period)
    run = problem.period // width
    return Blocks(problem, width, run if run <= _FEWEST_THREADS else WARP, threads, steps, turns)


def sums_valid(workload: Workload, threads: int, steps: int, turns: int) -> bool:
    """Of the blocks that would be half empty, only small ones are kept."""
    if not _whole_warps(threads) or threads > 512 or not 0 < steps <= 8 or not 0 < turns <= 256:
        return False
    blocks = blocks_of(workload, threads, steps, turns)
    return blocks.span < 2 * blocks.positions or (turns == 1 and threads * steps <= 128 * 2)


def sums_default(workload: Workload, device: Device) -> dict[str, int]:
    """Long blocks leave fewer sums to merge, but the card needs enough of them."""
    blocks = blocks_of(workload, 256, 2, 1)
    steps = 2 if blocks.width * blocks.problem.x.itemsize == _WIDEST_LOAD else 4
    for turns, least in ((16, 32), (4, 4)):
        fills_card = blocks_of(workload, 256, steps, turns).count >= least * device.units
        if fills_card and sums_valid(workload, 256, steps, turns):
            return {"threads": 256, "steps": steps, "turns": turns}
    threads, steps = (256, steps) if sums_valid(workload, 256, steps, 1) else (128, 2)
    return {"threads": threads, "steps": steps, "turns": 1}


def _generic_blocks(workload: Workload) -> Blocks:
    return blocks_of(workload, GENERIC_THREADS, GENERIC_STEPS, GENERIC_TURNS)


def generic_sums_default(workload: Workload) -> dict[str, int]:
    blocks = _generic_blocks(workload)
    return {"width": blocks.width, "group": blocks.group}


def generic_sums_sizes(workload: Workload) -> dict[str, int | tuple[int]]:
    blocks = _generic_blocks(workload)
    return {**run_time_sizes(workload), "partials": (2 * blocks.problem.channels * blocks.partials,)}
