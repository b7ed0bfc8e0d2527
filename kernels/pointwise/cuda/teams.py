"""`sum_to_shape`, with a team of threads for each sum.

Each member of a team adds a share of the terms in registers, and the team then folds its shares in shared memory.
A few long sums would leave most of the card idle, so each is split over several blocks, and a second launch adds up
what those found. There are no atomics: the order of the additions is fixed, and results never vary.
"""

import tilelang.language as T

from autotune import Device, TensorSpec, Workload

from ...pieces.buffers import alias, at_most, widened_if
from ...pieces.signatures import ABSENT, Absent, tensor
from ...pieces.types import Buffer, Expr, PrimFunc
from ...pieces.vectors import Vectors
from ..layout import offset
from .configs import Teams

IN_FLIGHT = 4  # loads that a thread starts before it needs the first


def teams(workload: Workload, device: Device, threads: int, team: int, resident: int) -> PrimFunc:
    plan, input, shape = Teams.of(workload, device, threads, team, resident), workload["input"], workload["shape"]
    dtype, sums, splits = input.dtype, plan.reduction.sums, plan.splits

    @T.prim_func
    def main(
        input: tensor(input),  # any shape and strides
        out: T.Tensor(shape, dtype),
        partials: T.Tensor((splits, sums), "float32") if splits > 1 else ABSENT,
        scale: T.float32,
    ) -> None:
        flat_out = alias(out, (sums,), dtype)
        launch(plan, input, partials, flat_out, scale)
        if splits > 1:
            launch(plan.merging(), partials, ABSENT, flat_out, scale)

    return main


@T.macro
def launch(plan: Teams, source: Buffer, partials: Buffer | Absent, out: Buffer, scale: Expr) -> None:
    """Sums `source` into `partials` if there are any, and else into `out`. `Teams` explains units and positions."""
    reduction, team, threads, steps = plan.reduction, plan.team, plan.threads, plan.steps
    width, along = reduction.width, reduction.along
    teams_in_block, batch = threads // team, at_most(steps, IN_FLIGHT)
    # Neighbouring threads must read neighbouring memory. If the terms of a sum are neighbours, so are a team's members.
    # If the sums are, then the teams are interleaved, and each thread keeps a whole vector of sums.
    kept, apart = (1, 1) if along else (width, teams_in_block)

    with T.Kernel(plan.groups * plan.splits, threads=threads) as block:
        thread = T.get_thread_binding()
        member = thread % team if along else thread // teams_in_block
        unit = widened_if(reduction.is_large, block % plan.groups) * teams_in_block + (
            thread // team if along else thread % teams_in_block
        )
        split = widened_if(reduction.is_large, block // plan.groups)
        vectors = Vectors(source, TensorSpec((reduction.source.extent + width - 1,), reduction.source.dtype), width)
        loaded = vectors.registers(batch)
        totals = T.alloc_local((width,), "float32")

        # Each thread adds its own share of the terms.
        for lane in T.unroll(width):
            totals[lane] = 0.0
        for turn in T.serial((steps + batch - 1) // batch):
            first = (split * steps + turn * batch) * team + member
            for step in T.unroll(batch):
                if unit < plan.units and turn * batch + step < steps and first + step * team < plan.positions:
                    term = (first + step * team) * (width // kept)
                    element = offset(reduction.sum_start, unit * kept) + offset(reduction.term_offset, term)
                    vectors.load(loaded, step, element // width)
            for step in T.unroll(batch):
                if unit < plan.units and turn * batch + step < steps and first + step * team < plan.positions:
                    for lane in T.unroll(width):
                        totals[lane] += vectors.element(loaded, step, lane)
        if along:
            for lane in T.unroll(width - 1):
                totals[0] += totals[lane + 1]

        # The upper half of the team hands its totals to the lower half, until one member has them all.
        # Each member writes its place in the table only once, so one barrier for each round is enough.
        if team > 1:
            table = T.alloc_shared((kept, threads), "float32")
            for half in [team >> level for level in range(1, team.bit_length())]:
                if member >= half and member < 2 * half:
                    for lane in T.unroll(kept):
                        table[lane, thread] = totals[lane]
                T.sync_threads()
                if member < half:
                    for lane in T.unroll(kept):
                        totals[lane] += table[lane, thread + half * apart]

        if member == 0 and unit < plan.units:
            for lane in T.unroll(kept):
                index = unit * kept + lane
                total = totals[lane]
                if partials is ABSENT:
                    out[offset(reduction.place, index)] = T.cast(total * scale, out.dtype)
                else:
                    partials[split, index] = total
