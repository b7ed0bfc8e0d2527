"""`sum_to_shape` on CUDA. The order of the additions is fixed, so results never vary."""

from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import Buffers, alias, program, widened_if
from ..pieces.vectors import Vectors
from .layout import extent, offset
from .sum_geometry import Teams, teams_of

_IN_FLIGHT = 4


@T.macro
def _launch(teams: Teams, buffers: Buffers, source: str, write: Any) -> None:
    """`write` gets a split, the number of a sum, and that split's share of it."""
    reduction, team, threads = teams.reduction, teams.team, teams.threads
    width, along, across, batch = reduction.width, reduction.along, threads // team, min(_IN_FLIGHT, teams.steps)
    kept, apart = (1, 1) if along else (width, across)  # the sums of a thread, and the distance to its team's next
    with T.Kernel(teams.groups * teams.splits, threads=threads) as block:
        thread = T.get_thread_binding()
        member = thread % team if along else thread // across
        unit = widened_if(reduction.is_large, block % teams.groups) * across + (
            thread // team if along else thread % across
        )
        split = widened_if(reduction.is_large, block // teams.groups)
        vectors = Vectors(
            buffers[source], TensorSpec((extent(reduction.source) + width - 1,), reduction.source.dtype), width
        )
        held, totals = vectors.registers(batch), T.alloc_local((width,), "float32")
        for lane in T.unroll(width):
            totals[lane] = 0.0
        for turn in T.serial((teams.steps + batch - 1) // batch):
            first = (split * teams.steps + turn * batch) * team + member
            for step in T.unroll(batch):
                if unit < teams.units and turn * batch + step < teams.steps and first + step * team < teams.positions:
                    term = (first + step * team) * (width // kept)
                    element = offset(reduction.sum_start, unit * kept) + offset(reduction.term_offset, term)
                    vectors.load(held, step, element // width)
            for step in T.unroll(batch):
                if unit < teams.units and turn * batch + step < teams.steps and first + step * team < teams.positions:
                    for lane in T.unroll(width):
                        totals[lane] += vectors.element(held, step, lane)
        if along:
            for lane in T.unroll(width - 1):
                totals[0] += totals[lane + 1]
        if team > 1:
            table = T.alloc_shared((kept, threads), "float32")
            for half in tuple(team >> level for level in range(1, team.bit_length())):
                if member >= half and member < 2 * half:
                    for lane in T.unroll(kept):
                        table[lane, thread] = totals[lane]
                T.sync_threads()
                if member < half:
                    for lane in T.unroll(kept):
                        totals[lane] += table[lane, thread + half * apart]
        if member == 0 and unit < teams.units:
            for lane in T.unroll(kept):
                write(split, unit * kept + lane, totals[lane])


def teams(input: TensorSpec, shape: tuple[int, ...], device: Any, threads: int, team: int, resident: int) -> Any:
    first = teams_of(input, shape, device, threads, team, resident)
    sums, merges = first.reduction.sums, first.splits > 1
    tensors = {"input": input, "out": TensorSpec(shape, input.dtype)}
    tensors |= {"partials": TensorSpec((first.splits, sums), "float32")} if merges else {}

    def body(buffers: Buffers) -> None:
        out = alias(buffers["out"], (sums,), input.dtype)

        @T.macro
        def finish(split: Any, index: Any, total: Any) -> None:
            out[offset(first.reduction.place, index)] = T.cast(total * buffers["scale"], input.dtype)

        @T.macro
        def publish(split: Any, index: Any, total: Any) -> None:
            buffers["partials"][split, index] = total

        _launch(first, buffers, "input", publish if merges else finish)
        if merges:
            _launch(first.merging(), buffers, "partials", finish)

    return program(tensors, ["scale"], body)
