"""The `generic` strategy on CUDA: the two launches of `channel` or `columns`, with sizes given at run time."""

from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import Buffers, alias, generic_program
from .cuda_channel import ChannelBlock, place_in_channel
from .cuda_columns import ColumnBlock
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


def generic(workload: Any, device: Any, group: int, width: int) -> Any:
    declared = Problem.of(workload)

    def body(buffers: Buffers) -> None:
        problem, stride = sized(declared, buffers, group), THREADS // (group // width) if group else THREADS
        positions, span = buffers["positions"], buffers["span"]
        blocks = GenericBlocks(problem, THREADS, False, width, group or 1, positions, stride, span, 0, buffers)
        if problem.reduces:
            shape = (problem.channels, blocks.splits, problem.fields)
            buffers["partials"] = alias(buffers["partials"], shape, "float32")
        launch_blocks(blocks, ColumnBlock if group else GenericChannelBlock, device, buffers, problem.reduces)

    scratch = {"partials": TensorSpec((None,), "float32")} if declared.reduces else {}
    return generic_program(declared.tensors | scratch, declared.scalars, CUDA_SIZES, body)
