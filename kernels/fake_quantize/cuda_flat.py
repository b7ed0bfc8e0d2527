"""The `flat` strategy, for the ops that sum nothing: the tensor is one run of vectors."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ..pieces.program import Buffers, alias, generic_program, program
from ..pieces.vectors import Vectors
from ..sizes import ceil_div
from .cuda_geometry import GENERIC_STEPS, GENERIC_THREADS, resident_blocks, vector_width
from .cuda_lanes import Lanes
from .formulas import HELPERS, gated
from .problem import SIZES, Problem, kernel_scalars, kernel_tensors


class Tile:
    """One thread's `steps` vectors. All are loaded before the first is used."""

    def __init__(self, problem: Problem, buffers: Buffers, width: int, steps: int) -> None:
        self.problem, self.width, self.steps = problem, width, steps
        self.source, self.result = (
            Vectors(buffers[name], problem.x, width) for name in (problem.source, problem.result)
        )
        self.mask = None if problem.learnable else alias(buffers["mask"], (ceil_div(problem.numel, 8),), "uint8")
        self.sharing = 8 // width  # neighbouring threads whose bits fill a byte
        self.loaded = self.source.registers(steps)
        self.bits = T.alloc_local((steps,), "int32")
        self.values = T.alloc_local((width,), "float32")

    def exists(self, vector: Any) -> Any:
        return vector < self.problem.numel // self.width

    @inline
    def load(self, step: Any, vector: Any) -> None:
        if self.exists(vector):
            self.source.load(self.loaded, step, vector)
            if not self.problem.forward:
                self.bits[step] = T.cast(self.mask[vector // self.sharing], "int32")  # type: ignore[index]

    @inline
    def quantize(self, step: Any, vector: Any, lanes: Lanes) -> None:
        self.bits[step] = 0
        if self.exists(vector):
            for lane in T.unroll(self.width):
                level = lanes.formulas.level(self.source.element(self.loaded, step, lane), lanes[lane])
                clamped = lanes.formulas.clamp(level)
                self.values[lane] = lanes.formulas.value(clamped, lanes[lane])
                self.bits[step] = self.bits[step] | T.Select(level == clamped, 1 << lane, 0)
            self.result.store(vector, self.values)

    @inline
    def store_mask(self, step: Any, vector: Any) -> None:
        """The whole warp must come here."""
        for level in tuple(range(self.sharing.bit_length() - 1)):
            self.bits[step] = self.bits[step] | (T.shfl_xor(self.bits[step], 1 << level) << (self.width << level))
        if vector % self.sharing == 0 and self.exists(vector):
            self.mask[vector // self.sharing] = T.cast(self.bits[step], "uint8")  # type: ignore[index]

    @inline
    def gate(self, step: Any, vector: Any) -> None:
        if self.exists(vector):
            own = self.bits[step] >> (T.cast(vector % self.sharing, "int32") * self.width)
            for lane in T.unroll(self.width):
                self.values[lane] = gated(self.source.element(self.loaded, step, lane), own & (1 << lane) != 0)
            self.result.store(vector, self.values)


@T.macro
def _launch(
    problem: Problem, buffers: Buffers, width: int, straddles: bool, threads: int, steps: int, count: Any, turns: int
) -> None:
    # A thread needs one set of parameters if the tile lies in one channel, or if each step skips whole periods.
    uniform = problem.one_channel or (not problem.generic and problem.inner % (threads * steps * width) == 0)
    periodic = not problem.generic and threads * width % problem.period == 0
    with T.Kernel(count, threads=threads) as index:
        T.import_source(HELPERS)
        thread = T.get_thread_binding()
        tile, lanes = Tile(problem, buffers, width, steps), Lanes(problem, buffers, width, straddles)
        for turn in T.serial(turns):
            start = (T.cast(turn, problem.index_dtype) * count + index) * (threads * steps)
            for step in T.unroll(steps):
                tile.load(step, start + step * threads + thread)
            if problem.forward and (uniform or periodic):
                lanes.fetch((start if uniform else thread) * width)
            for step in T.unroll(steps):
                vector = start + step * threads + thread
                if problem.forward:
                    if not (uniform or periodic):
                        lanes.fetch(vector * width)
                    tile.quantize(step, vector, lanes)
                    if not problem.learnable:
                        tile.store_mask(step, vector)
                else:
                    tile.gate(step, vector)


def flat(workload: Any, device: Any, threads: int, steps: int, persistent: bool) -> Any:
    problem = Problem.of(workload)
    width = vector_width(problem, problem.numel)
    tiles = ceil_div(problem.numel, threads * steps * width)
    turns = ceil_div(tiles, resident_blocks(device, threads)) if persistent else 1

    def body(buffers: Buffers) -> None:
        _launch(problem, buffers, width, problem.inner % width != 0, threads, steps, ceil_div(tiles, turns), turns)

    return program(kernel_tensors(workload), kernel_scalars(workload), body)


def generic(workload: Any, width: int, straddles: bool) -> Any:
    def body(buffers: Buffers) -> None:
        problem, steps = Problem.sized(workload, buffers), GENERIC_STEPS * (1 if width > 2 else 2)
        count = T.cast(ceil_div(problem.numel, GENERIC_THREADS * steps * width), "int32")
        _launch(problem, buffers, width, straddles, GENERIC_THREADS, steps, count, 1)

    return generic_program(kernel_tensors(workload), kernel_scalars(workload), SIZES, body)
