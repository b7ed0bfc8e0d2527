"""The `channel` strategy: a block has one channel, or an equal share of it."""

from collections.abc import Callable
from typing import Any

from ..pieces.program import Buffers
from .cuda_geometry import Blocks, channel_blocks
from .cuda_launches import Block, launches
from .cuda_tile import Channels, Place, inside
from .formulas import widened
from .problem import Problem


def place_in_channel(
    blocks: Blocks, channel: Any, split: Any, thread: Any, tile: Any = 0, sample_of: Callable[[Any], Any] | None = None
) -> Place:
    """`sample_of` is another way to divide a position by the vectors in a plane."""
    problem = blocks.problem
    per_plane = problem.plane // blocks.width

    def locate(step: Any) -> tuple[Any, Any]:
        step = tile * blocks.steps + step
        in_span = step * blocks.threads + thread
        position = widened(problem, widened(problem, split) * blocks.span + in_span)
        if sample_of is None:
            vector = (position // per_plane * problem.channels + channel) * per_plane + position % per_plane
        else:
            vector = sample_of(position) * ((problem.channels - 1) * per_plane) + channel * per_plane + position
        return inside(blocks, split, step, in_span), vector

    return locate


class ChannelBlock(Block):
    def __init__(self, blocks: Blocks, buffers: Buffers, group: Any, split: Any, thread: Any) -> None:
        super().__init__(blocks, buffers, group, split, thread)
        self.held = self.total = Channels(blocks.problem, buffers)
        self.channel, self.member, self.team = self.group, self.thread, blocks.threads

    def place(self, tile: Any) -> Place:
        return place_in_channel(self.blocks, self.channel, self.split, self.thread, tile)

    def fetch(self) -> None:
        self.held.fetch(0, self.channel)

    def reduce_held(self) -> None:
        self.held.sums.reduce_block(self.thread, self.blocks.threads, self.blocks.span)

    def reduce_team(self) -> None:
        self.held.sums.reduce_block(self.thread, self.blocks.threads, self.blocks.splits)

    def solve(self) -> None:
        self.held.solve(0)


def channel(workload: Any, device: Any, block: int, threads: int, persistent: bool, vector_bytes: int) -> Any:
    return launches(
        channel_blocks(Problem.of(workload), block, threads, persistent, vector_bytes), ChannelBlock, device
    )
