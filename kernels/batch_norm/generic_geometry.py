"""What the `generic` strategy fixes when it is built, and what it is told at run time. No TileLang here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from .cuda_geometry import LONGEST_RUN, WIDEST_LOAD, Blocks, channel_blocks, column_blocks, vector_width
from .problem import Problem, ceil_div, supported

SHAPE = ("samples", "channels", "plane")
CUDA_SIZES = (*SHAPE, "positions", "span", "groups", "splits", "tiles", "reciprocal")
THREADS = 256
_RECIPROCAL_BITS = 62


@dataclass(frozen=True)
class GenericBlocks(Blocks):
    """Blocks whose counts are parameters of the kernel."""

    sizes: Any = None

    @property
    def full_steps(self) -> int:
        return 0

    @property
    def groups(self) -> Any:
        return self.sizes["groups"]

    @property
    def splits(self) -> Any:
        return self.sizes["splits"]

    @property
    def tiles(self) -> Any:
        return self.sizes["tiles"]

    @property
    def steps(self) -> int:
        return self.streaming_steps

    def resident(self, device: Any) -> int:
        return 2


def cuda_covers(workload: Any) -> bool:
    """Dividing by a reciprocal is exact below this size."""
    problem = Problem.of(workload)
    return supported(workload) and problem.length * problem.plane < 2**_RECIPROCAL_BITS


def cuda_default(workload: Any) -> dict[str, Any]:
    """A `group` of 0 stands for a channel to a block, as in the `channel` strategy; otherwise it is `columns`."""
    problem = Problem.of(workload)
    if problem.plane > 1:
        return {"group": 0, "width": vector_width(problem, WIDEST_LOAD, problem.plane)}
    return {"group": 32 if problem.channels > 8 else 8, "width": vector_width(problem, WIDEST_LOAD, problem.channels)}


def cpu_sizes(workload: Any) -> dict[str, Any]:
    problem = Problem.of(workload)
    return {name: getattr(problem, name) for name in SHAPE}


def cuda_sizes(workload: Any, device: Any, group: int, width: int) -> dict[str, Any]:
    problem = Problem.of(workload)
    if group:
        blocks = column_blocks(problem, device, 2, THREADS, False, group)
    else:
        whole = channel_blocks(problem, 0, THREADS, False, WIDEST_LOAD)
        share = ceil_div(problem.length, ceil_div(8 * device.units, problem.channels))
        block = min(max(share, THREADS * whole.streaming_steps * width), THREADS * LONGEST_RUN)
        blocks = channel_blocks(problem, block, THREADS, False, WIDEST_LOAD)
    return {
        **cpu_sizes(workload),
        **{name: getattr(blocks, name) for name in ("positions", "span", "groups", "splits")},
        "tiles": ceil_div(blocks.all_steps, blocks.streaming_steps),
        "reciprocal": 2**_RECIPROCAL_BITS // max(problem.plane // width, 1) + 1,
        "partials": (problem.channels * blocks.splits * problem.fields,),
    }


def cpu_default(workload: Any) -> dict[str, Any]:
    return {"group": 0 if Problem.of(workload).plane > 1 else 256}


def sized(problem: Problem, sizes: Any, group: int) -> Problem:
    """The problem with the kernel's parameters as its sizes."""
    shape = (sizes["samples"], sizes["channels"], 1 if group else sizes["plane"])
    return replace(problem, x=replace(problem.x, shape=shape))
