"""The launches behind the `channel` and `columns` strategies, which differ only in what a thread holds.

A block that has whole channels needs one launch, and reads them once if it is persistent. Otherwise a first launch
leaves each block's sums in scratch memory, and a second one merges them and writes the result; or, if they are
persistent, the blocks keep their tiles and wait for each other in between.
"""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.program import Buffers, program, row_of
from ..sizes import ceil_div
from .cuda_geometry import Blocks
from .cuda_tile import Channels, Place, Tile
from .formulas import widened

_PARTIALS_IN_FLIGHT = 6


class Block:
    """One thread's view of its block. `total` is for the channel whose sums this thread helps to finish."""

    held: Channels
    total: Channels
    channel: Any
    member: Any  # this thread's rank in the team that finishes `channel`
    team: int

    def __init__(self, blocks: Blocks, buffers: Buffers, group: Any, split: Any, thread: Any) -> None:
        self.blocks, self.buffers, self.thread = blocks, buffers, thread
        self.group, self.split = widened(blocks.problem, group), split
        self.tile = Tile(blocks.problem, buffers, blocks.width, blocks.steps)

    def place(self, tile: Any) -> Place:
        raise NotImplementedError

    def fetch(self) -> None:
        """Load the parameters of `held` and `total`."""
        raise NotImplementedError

    def reduce_held(self) -> None:
        """From the sums of `held` to the block's, in `total`."""
        raise NotImplementedError

    def reduce_team(self) -> None:
        raise NotImplementedError

    def solve(self) -> None:
        """From the sums of `total` to the coefficients of `held`."""
        raise NotImplementedError

    def revisit(self, done: Any) -> Any:
        """The tile that the second pass takes after the last one and `done` others."""
        return done

    def leads(self) -> Any:
        last = T.min((self.group + 1) * self.blocks.group, self.blocks.problem.channels)
        return T.And(self.member == 0, self.channel < last)

    @inline
    def sum_elements(self) -> None:
        self.held.sums.clear()
        for tile in T.serial(self.blocks.tiles):
            self.tile.load(self.place(tile))
            self.tile.accumulate(self.place(tile), self.held)
        self.reduce_held()

    @inline
    def publish(self) -> None:
        if self.leads():
            for field, value in enumerate(self.total.sums[0]):
                self.buffers["partials"][self.channel, self.split, field] = value

    @inline
    def merge_partials(self) -> None:
        self.total.sums.clear()
        channel = T.min(self.channel, self.blocks.problem.channels - 1)
        generic, fields = self.blocks.problem.generic, self.total.sums.fields
        turns = (self.blocks.splits + self.team - 1) // self.team
        batch = _PARTIALS_IN_FLIGHT // 2 if generic else ceil_div(turns, ceil_div(turns, _PARTIALS_IN_FLIGHT))
        fetched = T.alloc_local((batch, fields), "float32")
        for first in T.serial((turns + batch - 1) // batch):
            for turn in T.unroll(batch):
                split = T.min((first * batch + turn) * self.team + self.member, self.blocks.splits - 1)
                for field in T.vectorized(fields):
                    fetched[turn, field] = self.buffers["partials"][channel, split, field]
            for turn in T.unroll(batch):
                if (first * batch + turn) * self.team + self.member < self.blocks.splits:
                    self.total.sums.absorb(0, row_of(fetched, turn))
                    if generic or turns > 4:
                        self.total.sums.recentre(0)
        self.reduce_team()

    @inline
    def finish(self) -> None:
        """Write the result. The last tile is already loaded."""
        self.solve()
        self.tile.write(self.place(self.blocks.tiles - 1), self.held)
        for done in T.serial(self.blocks.tiles - 1):
            tile = self.revisit(done)
            self.tile.load(self.place(tile))
            self.tile.write(self.place(tile), self.held)
        if self.blocks.problem.reduces and self.leads() and self.split == 0:
            self.total.record(self.channel)


@T.macro
def launch_blocks(blocks: Blocks, kind: type[Block], device: Any, buffers: Buffers, merges: bool) -> None:
    two_launches = merges and not blocks.persistent
    # From Hopper on, the second launch may start early, and load its first tile while the first one ends.
    overlaps = two_launches and int(device.arch.strip("sm_a")) >= 90
    if two_launches:
        with T.Kernel(_count(blocks), threads=blocks.threads) as index:
            T.annotate_min_blocks_per_sm(blocks.resident(device))
            if overlaps:
                T.pdl_trigger()
            first = kind(blocks, buffers, index // blocks.splits, index % blocks.splits, T.get_thread_binding())
            first.fetch()
            first.sum_elements()
            first.publish()
    with T.Kernel(_count(blocks), threads=blocks.threads) as index:
        T.annotate_min_blocks_per_sm(blocks.resident(device))
        # The groups that were read last are still in L2. Reverse after dividing: TileLang miscompiles (c - i) // k.
        group = blocks.groups - 1 - index // blocks.splits if two_launches else index // blocks.splits
        block = kind(blocks, buffers, group, index % blocks.splits, T.get_thread_binding())
        block.fetch()
        if blocks.problem.reduces and not two_launches:
            block.sum_elements()
        else:
            block.tile.load(block.place(blocks.tiles - 1))
        if overlaps:
            T.pdl_sync()
        if merges and not two_launches:
            block.publish()
            T.sync_grid()
        if merges:
            block.merge_partials()
        block.finish()


def _count(blocks: Blocks) -> Any:
    return T.cast(blocks.groups * blocks.splits, "int32") if blocks.problem.generic else blocks.groups * blocks.splits


def launches(blocks: Blocks, kind: type[Block], device: Any) -> Any:
    problem, tensors = blocks.problem, blocks.problem.tensors
    merges = blocks.splits > 1 and problem.reduces
    if merges:
        tensors["partials"] = TensorSpec((problem.channels, blocks.splits, problem.fields), "float32")
    return program(tensors, problem.scalars, lambda buffers: launch_blocks(blocks, kind, device, buffers, merges))
