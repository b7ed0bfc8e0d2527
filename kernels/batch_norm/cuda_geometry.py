"""How each CUDA strategy divides a workload, and which configs are valid. Nothing here imports TileLang."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ..sizes import ceil_div
from .problem import Problem, supported

WIDEST_LOAD = 16
WHOLE = 0
"""The `block`, or the `resident` of `columns`, at which one block takes all of a channel."""
LATE_STEPS = 4
"""Vectors of a residual that a thread loads at once."""
LONGEST_RUN = 1024
"""The float32 terms that one thread adds in turn, before rounding shows."""

_BYTES_IN_FLIGHT = 128  # per thread, when it streams
_MOST_STEPS = 64  # unrolled, so more makes builds slow
_WIDEST_PLANE = 1024  # of `columns`


def vector_width(problem: Problem, vector_bytes: int, *multiples: int) -> int:
    """The most elements in a load, which must divide each of `multiples`."""
    return math.gcd(max(vector_bytes // problem.x.itemsize, 1), *multiples)


@dataclass(frozen=True)
class Blocks:
    """The work of `groups x splits` blocks. A block has `span` positions, and takes `stride` of them in a step."""

    problem: Problem
    threads: int
    persistent: bool
    width: int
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
    def all_steps(self) -> int:
        return ceil_div(self.span, self.stride)

    @property
    def full_steps(self) -> int:
        """The steps in which every thread of every block has a position."""
        return (self.positions - (self.splits - 1) * self.span) // self.stride

    @property
    def streaming_steps(self) -> int:
        """The most steps in a tile that is not kept."""
        tensors = len((*self.problem.operands, *self.problem.late_operands))
        return min(_BYTES_IN_FLIGHT // (self.width * self.problem.x.itemsize * tensors), 16)

    @property
    def tiles(self) -> int:
        return 1 if self.persistent else ceil_div(self.all_steps, self.streaming_steps)

    @property
    def steps(self) -> int:
        return ceil_div(self.all_steps, self.tiles)

    def room(self, device: Any) -> int:
        """How many of these blocks the registers of a multiprocessor can hold."""
        vectors = self.steps * len(self.problem.operands) + min(self.steps, LATE_STEPS) * len(
            self.problem.late_operands
        )
        registers = (
            ceil_div(vectors * ceil_div(self.width * self.problem.x.itemsize, 4) + self.working_registers, 8) * 8
        )
        if self.steps > _MOST_STEPS or registers > 255:
            return 0
        return min(device.registers_per_unit // (registers * self.threads), device.threads_per_unit // self.threads, 16)

    def resident(self, device: Any) -> int:
        """How many to ask the compiler to leave room for. Left alone, it spends registers that keep blocks waiting."""
        return max(min(self.room(device), ceil_div(self.groups * self.splits, device.units)), 1)


def _span(positions: int, most: int, granule: int) -> int:
    """Equal shares of at most about `most` positions."""
    return min(ceil_div(ceil_div(positions, ceil_div(positions, most)), granule) * granule, positions)


def channel_blocks(problem: Problem, block: int, threads: int, persistent: bool, vector_bytes: int) -> Blocks:
    width = vector_width(problem, vector_bytes, problem.plane)
    vectors = problem.length // width
    span = vectors if block == WHOLE else _span(vectors, max(block // width, 1), 32)
    return Blocks(problem, threads, persistent, width, 1, vectors, threads, span, 24)


def column_blocks(
    problem: Problem, device: Any, resident: int, threads: int, persistent: bool, group: int, least_steps: int = 1
) -> Blocks:
    """The samples are split so that the blocks fill the card once: each has a merge to pay for."""
    columns = group * problem.plane
    width = vector_width(problem, WIDEST_LOAD, columns, problem.channels * problem.plane)
    stride = threads // (columns // width)
    wave = max(device.units * resident // ceil_div(problem.channels, group), 1)
    waves = ceil_div(problem.samples, wave * max(stride, 1) * LONGEST_RUN)
    most = max(ceil_div(problem.samples, wave * waves), least_steps * stride)
    span = problem.samples if resident == WHOLE else _span(problem.samples, most, max(stride, 1))
    per_lane = 4 if problem.backward and not problem.relu else 5
    return Blocks(problem, threads, persistent, width, group, problem.samples, stride, span, 20 + per_lane * width)


def grid_blocks(problem: Problem, device: Any, block: int, threads: int, resident: int) -> tuple[Blocks, int] | None:
    """The blocks, and how many channels are in flight at once; None if one channel does not fit on the card."""
    width = vector_width(problem, WIDEST_LOAD, problem.plane)
    vectors, capacity = problem.length // width, device.units * resident
    most_teams = min(capacity // ceil_div(problem.length, block), problem.channels)
    if most_teams == 0:
        return None
    teams = ceil_div(problem.channels, ceil_div(problem.channels, most_teams))
    span = min(ceil_div(ceil_div(vectors, capacity // teams), 8) * 8, vectors)
    return Blocks(problem, threads, True, width, 1, vectors, threads, span, 32), teams


def channel_covers(workload: Any) -> bool:
    """With a plane of 1 each element is a load of its own, which only a short channel can afford."""
    problem = Problem.of(workload)
    return supported(workload) and problem.reduces and (problem.plane > 1 or problem.length <= 1024)


def _launchable(block: int, threads: int) -> bool:
    """A manifest can give a knob any value."""
    return block >= 0 and 0 < threads <= 1024 and threads % 32 == 0


def _sensible(blocks: Blocks, block: int, device: Any, lanes: int) -> bool:
    """What `channel` and `columns` share. `lanes` is how many elements of a vector go into one sum."""
    if (block == WHOLE) != (blocks.splits == 1):
        return False
    if blocks.stride >= 2 * blocks.span and blocks.threads > 32:  # most threads would idle
        return False
    if blocks.persistent:
        return block == WHOLE and blocks.room(device) > 0
    if block == WHOLE and blocks.tiles == 1:  # the persistent kernel, with a needless second read
        return False
    return blocks.all_steps * lanes <= LONGEST_RUN and blocks.room(device) > 0


def channel_valid(workload: Any, device: Any, block: int, threads: int, persistent: bool, vector_bytes: int) -> bool:
    problem = Problem.of(workload)
    if not _launchable(block, threads) or vector_bytes not in (4, 8, 16):
        return False
    blocks = channel_blocks(problem, block, threads, persistent, vector_bytes)
    # Narrow loads only pay where they spread a small channel over more threads.
    widest = vector_width(problem, WIDEST_LOAD, problem.plane)
    if vector_bytes < WIDEST_LOAD and not (persistent and blocks.width < widest):
        return False
    # Every block of the second launch reads all partial sums of its channel. The largest block always may.
    merge_is_cheap = 32 * blocks.splits <= block or block == WHOLE or block >= 2**17
    return _sensible(blocks, block, device, blocks.width) and merge_is_cheap


def channel_default(workload: Any, device: Any) -> dict[str, Any] | None:
    problem = Problem.of(workload)
    if problem.plane < 64 and problem.length > 256 and columns_default(workload, device):
        return None
    vectors = problem.length // vector_width(problem, WIDEST_LOAD, problem.plane)
    threads = min(max(1 << (vectors // 4).bit_length(), 32), 512)
    for block, persistent in ((WHOLE, True), (8192, False), (32768, False), (131072, False)):
        config: dict[str, Any] = {"block": block, "threads": threads if persistent else 256, "persistent": persistent}
        if channel_valid(workload, device, **config, vector_bytes=WIDEST_LOAD):
            return {**config, "vector_bytes": WIDEST_LOAD}
    return None


def columns_covers(workload: Any) -> bool:
    """Where planes are short or allow only narrow loads, a run of adjacent channels loads better than one."""
    problem = Problem.of(workload)
    awkward = vector_width(problem, WIDEST_LOAD, problem.plane) * problem.x.itemsize < WIDEST_LOAD
    return supported(workload) and problem.plane <= (_WIDEST_PLANE if awkward else 64)


def columns_valid(
    workload: Any, device: Any, resident: int, threads: int, persistent: bool, group: int, least_steps: int
) -> bool:
    problem = Problem.of(workload)
    if not _launchable(resident, threads) or not 1 <= group <= threads or group >= 2 * problem.channels:
        return False
    blocks = column_blocks(problem, device, resident, threads, persistent, group, least_steps)
    if least_steps != 1 and blocks == column_blocks(problem, device, resident, threads, persistent, group):
        return False
    row_bytes = group * problem.plane * problem.x.itemsize
    # Narrow rows waste memory sectors, which pays only to keep a channel in one block.
    narrow = row_bytes < (8 if resident == WHOLE else 32) and 2 * group <= problem.channels
    if blocks.stride == 0 or narrow or (row_bytes > 1024 and group > 8):
        return False
    shared = threads * channels_in_vector(blocks) * 16 + group * 20 + 1024
    if shared > device.shared_bytes_per_block or shared * resident > device.shared_bytes_per_unit:
        return False
    if resident != WHOLE and (blocks.room(device) < resident or threads * resident < 256):
        return False
    if resident == WHOLE and blocks.all_steps > _MOST_STEPS and blocks.groups < device.units // 2:
        return False  # most of the card would idle for long
    if not problem.reduces:
        return not persistent and (resident == WHOLE) == (blocks.splits == 1)
    if persistent and resident != WHOLE:  # the blocks wait for each other, so all must be on the card at once
        return problem.plane == 1 and blocks.splits > 1 and blocks.groups * blocks.splits <= device.units * resident
    return _sensible(blocks, resident, device, 1)


def channels_in_vector(blocks: Blocks) -> int:
    plane, width = blocks.problem.plane, blocks.width
    return max((start % plane + width - 1) // plane + 1 for start in range(0, plane * width, width))


def columns_default(workload: Any, device: Any) -> dict[str, Any] | None:
    problem = Problem.of(workload)
    # Wide rows suit the memory, and narrow ones keep the merge short.
    row_bytes = (
        128 if problem.plane > 1 else 256 if problem.x.nbytes > 2**24 else 64 if problem.x.nbytes > 2**21 else 32
    )
    fewest = ceil_div(row_bytes, problem.plane * problem.x.itemsize)
    group = min(1 << (fewest - 1).bit_length(), 1 << (problem.channels - 1).bit_length())
    splitting = [(2, False), (1, False)]
    whole = [(WHOLE, True), (WHOLE, False)]
    fills_card = problem.channels >= group * device.units // 2 or problem.samples <= 1024
    for resident, persistent in whole + splitting if fills_card else splitting + whole:
        for threads in (256, 512, 128, 64, 32, 1024):
            config = {"resident": resident, "threads": threads, "persistent": persistent, "group": group}
            if columns_valid(workload, device, resident, threads, persistent, group, 1):
                return {**config, "least_steps": 1}
    return None


def grid_covers(workload: Any) -> bool:
    """Asynchronous copies move at least 4 bytes."""
    problem = Problem.of(workload)
    wide_enough = vector_width(problem, WIDEST_LOAD, problem.plane) * problem.x.itemsize >= 4
    return supported(workload) and problem.reduces and problem.plane > 1 and wide_enough


def grid_valid(workload: Any, device: Any, block: int, threads: int, resident: int) -> bool:
    problem = Problem.of(workload)
    if not _launchable(block, threads) or block == WHOLE or resident < 1:
        return False
    if (found := grid_blocks(problem, device, block, threads, resident)) is None:
        return False
    blocks, _ = found
    if blocks.steps < 2 or threads * resident > min(device.threads_per_unit, 1024):
        return False
    if 2 * blocks.span * blocks.width <= block and block > 8192:  # a smaller block gives the same kernel
        return False
    shared = blocks.steps * threads * blocks.width * problem.x.itemsize * len(problem.operands) + 1024
    # All blocks must be on the card at once. The driver keeps 1 KiB of shared memory for each.
    if shared > device.shared_bytes_per_block or (shared + 1024) * resident > device.shared_bytes_per_unit:
        return False
    return blocks.room(device) >= resident


def grid_default(workload: Any, device: Any) -> dict[str, Any] | None:
    """Few, large blocks: each round costs a wait for the team. It only starts a search, since `channel` comes first."""
    for block in (65536, 49152, 32768, 24576):
        if grid_valid(workload, device, block, 256, 1):
            return {"block": block, "threads": 256, "resident": 1}
    return None


def flat_covers(workload: Any) -> bool:
    return supported(workload) and not Problem.of(workload).reduces


def flat_width(problem: Problem) -> int:
    return vector_width(problem, WIDEST_LOAD, problem.x.numel)


def flat_valid(workload: Any, device: Any, block: int, threads: int, persistent: bool) -> bool:
    problem = Problem.of(workload)
    if not _launchable(block, threads):
        return False
    steps = block // (threads * flat_width(problem))
    return 1 <= steps <= 8 and not (persistent and problem.x.numel <= block * device.units)


def flat_default(workload: Any, device: Any) -> dict[str, Any] | None:
    if Problem.of(workload).plane == 1 and columns_default(workload, device):
        return None
    return {"block": 1024 if flat_width(Problem.of(workload)) < 8 else 2048, "threads": 256, "persistent": False}
