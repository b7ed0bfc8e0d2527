"""The `flat` strategy, for inference: nothing is summed, so the tensor is one run of vectors.

A vector may straddle two planes, which allows wide loads whatever the plane's size. Each block takes one tile; or,
if `persistent`, the blocks fill the card once and loop over the tiles.
"""

from functools import partial

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.buffers import at_most
from ...pieces.signatures import ABSENT, tensor
from ...pieces.sizes import ceil_div
from ...pieces.types import Expr, Index, PrimFunc
from ...pieces.vectors import Vectors
from ..formulas import Forward
from ..problem import Problem
from ..tensors import widened, with_bounds
from .blocks import RESIDUAL_STEPS, flat_width
from .sums import ChannelState
from .tile import load_ahead


def flat(workload: Workload, device: Device, block: int, threads: int, persistent: bool) -> PrimFunc:
    problem = with_bounds(Problem.of(workload))
    channels, plane, width = problem.channels, problem.plane, flat_width(problem)
    vectors = problem.length * channels // width
    steps = block // (threads * width)  # vectors for each thread
    tiles = ceil_div(vectors, steps * threads)
    blocks = at_most(tiles, device.units * (device.threads_per_unit // threads)) if persistent else tiles

    def place(first: Index, step: Index) -> tuple[Expr, Index]:
        """Whether there is a vector, and which. Neighbouring threads take neighbouring ones, so loads coalesce."""
        vector = first + step * threads
        return vector < vectors, vector

    @T.prim_func
    def forward(
        running_mean: tensor(problem.running_mean),  # (channels,), like the next three
        running_var: tensor(problem.running_var),
        weight: tensor(problem.weight),
        bias: tensor(problem.bias),
        input: tensor(problem.x),  # (samples, channels, plane)
        residual: tensor(problem.x) if problem.residual else ABSENT,
        out: tensor(problem.x),
        affine: tensor(problem.affine),  # (channels * 3,), if there is an activation to recompute
        momentum: T.float32,
        eps: T.float32,
    ) -> None:
        formulas = Forward(problem, running_mean, running_var, weight, bias, ABSENT, ABSENT, affine, momentum, eps)
        inputs, outputs = Vectors(input, problem.x, width), Vectors(out, problem.x, width)
        residuals = Vectors(residual, problem.x, width) if problem.residual else None

        with T.Kernel(blocks, threads=threads) as index:
            thread = T.get_thread_binding()
            held = inputs.registers(steps)
            state = ChannelState(formulas)
            for turn in T.serial(ceil_div(tiles, blocks) if persistent else 1):
                first = (widened(problem, turn) * blocks + index) * (steps * threads) + thread

                # All loads come before any store, so that they are in flight together.
                for step in T.unroll(steps):
                    exists, vector = place(first, step)
                    if exists:
                        inputs.load(held, step, vector)

                floats = T.alloc_local((width,), "float32")
                ahead = None if residuals is None else residuals.registers(RESIDUAL_STEPS)
                for step in T.unroll(steps):
                    if residuals is not None:
                        load_ahead(residuals, ahead, partial(place, first), step, steps)
                    exists, vector = place(first, step)
                    if exists:
                        for lane in T.unroll(width):
                            # The channel changes only where a vector or a plane starts.
                            if lane == 0 or (plane % width != 0 and (vector * width + lane) % plane == 0):
                                state.fetch(0, (vector * width + lane) // plane % channels)
                                state.solve()
                            operands = [inputs.element(held, step, lane)]
                            if residuals is not None:
                                operands.append(residuals.element(ahead, step % RESIDUAL_STEPS, lane))
                            value = state.apply(lane, width, operands)[0]
                            floats[lane] = value
                        outputs.store(vector, floats)

            if problem.has_records:
                for turn in T.serial(ceil_div(channels, blocks * threads)):
                    channel = (widened(problem, turn) * blocks + index) * threads + thread
                    if channel < channels:
                        state.fetch(0, channel)
                        state.record(channel)

    return forward
