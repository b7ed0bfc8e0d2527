"""The `columns` strategy: a block has a group of adjacent channels, which is one run of memory in each sample.

That allows wide loads in channels-last, or where a plane has 49 elements. A thread stays on one vector's columns and
walks down the samples, so each lane of its vectors belongs to one channel.
"""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ..pieces.program import Buffers, assign, at_most, opaque, row_of
from ..sizes import WARP
from .cuda_geometry import Blocks, channels_in_vector, column_blocks
from .cuda_launches import Block, launches
from .cuda_tile import Channels, Place, inside
from .formulas import widened
from .problem import Problem


class ColumnBlock(Block):
    def __init__(self, blocks: Blocks, buffers: Buffers, group: Any, split: Any, thread: Any) -> None:
        super().__init__(blocks, buffers, group, split, thread)
        problem = blocks.problem
        self.held, self.total = Channels(problem, buffers, blocks.width), Channels(problem, buffers)
        self.across = blocks.group * problem.plane // blocks.width  # vectors in a sample of the group
        self.row, self.column = thread // self.across, thread % self.across
        self.team = min(1 << (blocks.threads // blocks.group).bit_length() - 1, WARP)
        self.finishes, self.member = thread // self.team, thread % self.team
        self.channel = self.group * blocks.group + self.finishes

    def _channel_in_group(self, lane: Any) -> Any:
        return (self.column * self.blocks.width + lane) // self.blocks.problem.plane

    def place(self, tile: Any) -> Place:
        blocks = self.blocks
        per_sample = blocks.problem.channels * blocks.problem.plane // blocks.width
        column = self.group * self.across + self.column
        busy = T.And(self.row < blocks.stride, column < per_sample)

        def locate(step: Any) -> tuple[Any, Any]:
            step = tile * blocks.steps + step
            sample = step * blocks.stride + self.row
            vector = (widened(blocks.problem, self.split) * blocks.span + sample) * per_sample + column
            return T.And(busy, inside(blocks, self.split, step, sample)), vector

        return locate

    @inline
    def fetch(self) -> None:
        last = self.blocks.problem.channels - 1
        self.total.fetch(0, T.min(self.channel, last))
        if self.blocks.problem.backward:
            for lane in T.unroll(self.blocks.width):
                self.held.fetch(lane, T.min(self.group * self.blocks.group + self._channel_in_group(lane), last))

    @inline
    def reduce_held(self) -> None:
        blocks, plane, width = self.blocks, self.blocks.problem.plane, self.blocks.width
        sums, slots = self.total.sums, channels_in_vector(self.blocks)
        table = T.alloc_shared((slots * blocks.threads, sums.fields), "float32")
        for slot in T.unroll(slots):  # first the lanes of a thread that share a channel
            sums.clear()
            for lane in T.unroll(width):
                if self._channel_in_group(lane) - self._channel_in_group(0) == slot:
                    sums.absorb(0, self.held.sums[lane])
            sums.recentre(0)
            assign(table, slot * blocks.threads + self.thread, sums[0])
        T.sync_threads()
        touched = max((start % width + plane - 1) // width + 1 for start in range(0, plane * width, plane))
        entries = at_most(blocks.span, blocks.stride) * touched
        sums.clear()
        if self.finishes < blocks.group:
            for turn in T.unroll(-(-entries // self.team)):
                entry = turn * self.team + self.member
                column = self.finishes * plane // width + entry % touched
                if entry < entries and column * width < (self.finishes + 1) * plane:
                    slot = self.finishes - column * width // plane
                    sums.absorb(0, row_of(table, slot * blocks.threads + entry // touched * self.across + column))
                if turn % 8 == 7:
                    sums.recentre(0)
        self.reduce_team()

    def revisit(self, done: Any) -> Any:
        """Backwards, since what was read last is still in L2. Opaque, since TileLang miscompiles `(c - i) // k`."""
        return opaque(self.blocks.tiles - 2 - done)

    def reduce_team(self) -> None:
        self.total.sums.reduce_lanes(self.team)

    @inline
    def solve(self) -> None:
        table = T.alloc_shared((self.blocks.group, self.total.formulas.coefficient_count), "float32")
        if self.member == 0 and self.finishes < self.blocks.group:
            self.total.solve(0)
            assign(table, self.finishes, row_of(self.total.coefficients, 0))
        T.sync_threads()
        for lane in T.unroll(self.blocks.width):
            assign(self.held.coefficients, lane, row_of(table, self._channel_in_group(lane)))


def columns(
    workload: Any, device: Any, resident: int, threads: int, persistent: bool, group: int, least_steps: int
) -> Any:
    blocks = column_blocks(Problem.of(workload), device, resident, threads, persistent, group, least_steps)
    return launches(blocks, ColumnBlock, device)
