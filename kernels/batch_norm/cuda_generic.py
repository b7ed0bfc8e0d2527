"""The `generic` strategy on CUDA: the launches of `channel` or `columns`, with sizes given at run time."""

from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import Buffers, alias, generic_program, opaque
from .cuda_channel import ChannelBlock, place_in_channel
from .cuda_columns import ColumnBlock
from .cuda_geometry import Blocks
from .cuda_launches import launch_blocks
from .cuda_tile import Place
from .generic_geometry import CUDA_SIZES, THREADS, GenericBlocks, sized
from .problem import Problem


class GenericChannelBlock(ChannelBlock):
    def place(self, tile: Any) -> Place:
        return place_in_channel(self.blocks, self.channel, self.split, self.thread, tile, self._sample_of)

    def _sample_of(self, position: Any) -> Any:
        """By a reciprocal: a 64-bit division would cost more than the rest of an element's work."""
        scaled, reciprocal = T.cast(position * 4, "uint64"), T.cast(self.buffers["reciprocal"], "uint64")
        return T.cast(T.call_pure_extern("uint64", "__umul64hi", scaled, reciprocal), "int64")


class ShortPlaneBlock(ChannelBlock):
    """Positions are samples. A thread stays on one vector of the plane, so its addresses are evenly spaced."""

    def __init__(self, blocks: Blocks, buffers: Buffers, group: Any, split: Any, thread: Any) -> None:
        super().__init__(blocks, buffers, group, split, thread)
        across = blocks.problem.plane // blocks.width
        row, column = thread // T.cast(across, "int32"), thread % T.cast(across, "int32")
        first = split * blocks.span + row
        samples = T.cast(T.min(blocks.span - row, blocks.positions - first), "int32")
        self.rows = opaque(T.cast(buffers["stride"], "int32"))
        self.samples = opaque(T.Select(row < self.rows, samples, 0))
        self.start = opaque((first * blocks.problem.channels + self.channel) * across + column)
        self.jump = opaque(buffers["stride"] * blocks.problem.channels * across)

    def place(self, tile: Any) -> Place:
        def locate(step: Any) -> tuple[Any, Any]:
            step = T.cast(tile, "int32") * self.blocks.steps + step
            return step * self.rows < self.samples, self.start + step * self.jump

        return locate


def generic(workload: Any, device: Any, group: int, plane: int, width: int, short: bool, whole: bool) -> Any:
    declared = Problem.of(workload)
    kind = ColumnBlock if group else ShortPlaneBlock if short else GenericChannelBlock
    merges = declared.reduces and not whole

    def body(buffers: Buffers) -> None:
        problem, stride = sized(declared, buffers, plane), THREADS // (group * plane // width) if group else THREADS
        positions, span = buffers["positions"], buffers["span"]
        blocks = GenericBlocks(problem, THREADS, False, width, group or 1, positions, stride, span, 0, buffers, whole)
        if merges:
            shape = (problem.channels, blocks.splits, problem.fields)
            buffers["partials"] = alias(buffers["partials"], shape, "float32")
        launch_blocks(blocks, kind, device, buffers, merges)

    scratch = {"partials": TensorSpec((None,), "float32")} if merges else {}
    return generic_program(declared.tensors | scratch, declared.scalars, CUDA_SIZES, body)
