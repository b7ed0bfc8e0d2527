"""What the `generic` strategy fixes when it is built, and what it is told at run time. No TileLang here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..sizes import ceil_div
from .cuda_geometry import LONGEST_RUN, WHOLE, WIDEST_LOAD, Blocks, channel_blocks, column_blocks, vector_width
from .problem import Problem, supported

SHAPE = ("samples", "channels", "plane")
CUDA_SIZES = (*SHAPE, "positions", "span", "groups", "splits", "tiles", "stride", "reciprocal")
THREADS = 256
_LARGEST_FIXED_PLANE = 64
_FEW_STEPS = 32  # cheaper than a second launch
_LARGEST_WHOLE = 2**17  # elements that one block may take, and still find in L2 when it reads them again
_RECIPROCAL_BITS = 62


@dataclass(frozen=True)
class GenericBlocks(Blocks):
    """Blocks whose counts are parameters of the kernel."""

    sizes: Any = None
    whole: bool = False

    @property
    def full_steps(self) -> int:
        return 0

    @property
    def groups(self) -> Any:
        return self.sizes["groups"]

    @property
    def splits(self) -> Any:
        return 1 if self.whole else self.sizes["splits"]

    @property
    def tiles(self) -> Any:
        return self.sizes["tiles"]

    @property
    def steps(self) -> int:
        return self.streaming_steps

    def resident(self, device: Any) -> int:
        return 3 if self.whole and self.group == 1 else 2


def cuda_covers(workload: Any) -> bool:
    """Dividing by a reciprocal is exact below this size."""
    problem = Problem.of(workload)
    return supported(workload) and problem.length * problem.plane < 2**_RECIPROCAL_BITS


def _blocks(problem: Problem, device: Any, group: int, short: bool, whole: bool) -> Blocks:
    if group:
        return column_blocks(problem, device, WHOLE if whole else 2, THREADS, False, group)
    blocks = channel_blocks(problem, WHOLE, THREADS, False, WIDEST_LOAD)
    if short:
        stride = THREADS * blocks.width // problem.plane
        blocks = replace(blocks, positions=problem.samples, span=problem.samples, stride=stride)
    if whole:
        return blocks
    steps = ceil_div(blocks.all_steps, ceil_div(8 * device.units, problem.channels))
    tiles = min(ceil_div(steps, blocks.streaming_steps), LONGEST_RUN // (blocks.streaming_steps * blocks.width))
    return replace(blocks, span=min(tiles * blocks.streaming_steps * blocks.stride, blocks.positions))


def _enough_groups(device: Any) -> int:
    return device.units * 3 // 4


def _plane_group(problem: Problem, device: Any) -> int:
    """The widest loads that still give most of the card a block, or else the widest of all."""
    widest = vector_width(problem, WIDEST_LOAD, problem.channels)
    filling = (group for group in (8, 4, 2) if group <= widest and problem.channels >= group * _enough_groups(device))
    return next(filling, widest)


def cuda_default(workload: Any, device: Any) -> dict[str, Any]:
    """The few facts that a build fixes.

    A block has `group` channels, as in `columns`, which needs to know the `plane`; or, if both are 0, one channel.
    It takes several `short` planes in a step. If it has `whole` channels, one launch does it all.
    """
    problem = Problem.of(workload)
    width = vector_width(problem, WIDEST_LOAD, problem.plane)
    if problem.plane == 1:
        group = 32 if problem.channels > 8 else 8
    else:
        narrow = problem.plane <= _LARGEST_FIXED_PLANE and width * problem.x.itemsize < WIDEST_LOAD
        group = _plane_group(problem, device) if narrow else 0
    short = not group and problem.plane <= THREADS * width
    blocks = _blocks(problem, device, group, short, whole=True)
    fills_card = blocks.groups >= (_enough_groups(device) if group else device.units * 2)
    whole = blocks.all_steps <= _FEW_STEPS or (fills_card and blocks.group * problem.length <= _LARGEST_WHOLE)
    plane = problem.plane if group else 0
    return {"group": group, "plane": plane, "width": blocks.width, "short": short, "whole": whole}


def cpu_sizes(workload: Any) -> dict[str, Any]:
    problem = Problem.of(workload)
    return {name: getattr(problem, name) for name in SHAPE}


def cuda_sizes(workload: Any, device: Any, group: int, width: int, short: bool, whole: bool) -> dict[str, Any]:
    problem = Problem.of(workload)
    blocks = _blocks(problem, device, group, short, whole)
    return {
        **cpu_sizes(workload),
        **{name: getattr(blocks, name) for name in ("positions", "span", "groups", "splits", "stride")},
        "tiles": ceil_div(blocks.all_steps, blocks.streaming_steps),
        "reciprocal": 2**_RECIPROCAL_BITS // max(problem.plane // width, 1) + 1,
        "partials": (problem.channels * blocks.splits * problem.fields,),
    }


def cpu_default(workload: Any) -> dict[str, Any]:
    return {"group": 0 if Problem.of(workload).plane > 1 else 256}


def sized(problem: Problem, sizes: Any, plane: int) -> Problem:
    """The problem with the kernel's parameters as its sizes, but for a `plane` other than 0."""
    shape = (sizes["samples"], sizes["channels"], plane or sizes["plane"])
    return replace(problem, x=replace(problem.x, shape=shape))
