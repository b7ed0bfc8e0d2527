"""The `flat` strategy, for inference: nothing is summed, so the tensor is one run of vectors."""

from functools import partial
from typing import Any

import tilelang.language as T

from ..pieces.program import Buffers, program
from ..sizes import ceil_div
from .cuda_geometry import flat_width
from .cuda_tile import Channels, Tile
from .formulas import widened
from .problem import Problem


def flat(workload: Any, device: Any, block: int, threads: int, persistent: bool) -> Any:
    problem = Problem.of(workload)
    width, plane = flat_width(problem), problem.plane
    vectors, steps = problem.x.numel // width, block // (threads * width)
    tiles = ceil_div(vectors, steps * threads)
    count = min(tiles, device.units * (device.threads_per_unit // threads)) if persistent else tiles

    @T.macro
    def enter_channel(state: Channels, vector: Any, lane: Any) -> None:
        if lane == 0 or (plane % width != 0 and (vector * width + lane) % plane == 0):
            state.fetch(0, (vector * width + lane) // plane % problem.channels)
            state.solve(0)

    @T.macro
    def body(buffers: Buffers) -> None:
        with T.Kernel(count, threads=threads) as index:
            thread = T.get_thread_binding()
            tile, state = Tile(problem, buffers, width, steps), Channels(problem, buffers)
            for turn in T.serial(ceil_div(tiles, count)):
                first = (widened(problem, turn) * count + index) * (steps * threads) + thread
                tile.load(partial(_place, first, threads, vectors))
                tile.write(partial(_place, first, threads, vectors), state, partial(enter_channel, state))

    return program(problem.tensors, problem.scalars, body)


def _place(first: Any, threads: int, vectors: int, step: Any) -> tuple[Any, Any]:
    vector = first + step * threads
    return vector < vectors, vector
