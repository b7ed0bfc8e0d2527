"""What the `generic` strategy fixes when it is built, and what it is told at run time."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from autotune import Device, Workload

from ...pieces.sizes import ceil_div
from ...pieces.types import Index
from ..problem import Problem, supported
from .blocks import LONGEST_RUN, WHOLE, WIDEST_LOAD, Blocks, channel_blocks, column_blocks, vector_width

_THREADS = 256
_LARGEST_FIXED_PLANE = 64
_FEW_STEPS = 32  # cheaper than a second launch
_LARGEST_WHOLE = 2**17  # elements that one block may take, and still find in L2 when it reads them again
_RECIPROCAL_BITS = 62


class Sizes(NamedTuple):
    """The kernel's integer parameters. `Problem` and `Blocks` say what they are."""

    samples: Index
    channels: Index
    plane: Index
    positions: Index
    span: Index
    groups: Index
    splits: Index
    tiles: Index
    stride: Index
    reciprocal: Index  # of the vectors in a plane


@dataclass(frozen=True)
class GenericBlocks(Blocks):
    """Blocks as the kernel sees them: their counts are its parameters."""

    sizes: Sizes
    whole: bool

    @property
    def groups(self) -> Index:
        return self.sizes.groups

    @property
    def splits(self) -> Index:
        return 1 if self.whole else self.sizes.splits

    @property
    def count(self) -> Index:
        return (self.groups * self.splits).astype("int32")  # type: ignore[union-attr]

    @property
    def tiles(self) -> Index:
        return self.sizes.tiles

    @property
    def steps(self) -> int:
        return self.streaming_steps

    @property
    def full_steps(self) -> int:
        return 0

    def resident(self, device: Device) -> int:
        return 3 if self.whole and self.group == 1 else 2


def generic_blocks(problem: Problem, sizes: Sizes, group: int, plane: int, width: int, whole: bool) -> GenericBlocks:
    sized = problem.with_sizes(sizes.samples, sizes.channels, plane or sizes.plane)
    stride = _THREADS // (group * plane // width) if group else _THREADS
    return GenericBlocks(
        sized, _THREADS, False, width, group or 1, sizes.positions, stride, sizes.span, 0, sizes, whole
    )


def covers(workload: Workload) -> bool:
    """Dividing by a reciprocal is exact below this size."""
    problem = Problem.of(workload)
    return supported(workload) and problem.length * problem.plane < 2**_RECIPROCAL_BITS


def default(workload: Workload, device: Device) -> dict[str, int]:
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
    short = not group and problem.plane <= _THREADS * width
    blocks = _blocks(problem, device, group, short, whole=True)
    fills_card = blocks.groups >= (_enough_groups(device) if group else device.units * 2)
    whole = blocks.all_steps <= _FEW_STEPS or (fills_card and blocks.group * problem.length <= _LARGEST_WHOLE)
    plane = problem.plane if group else 0
    return {"group": group, "plane": plane, "width": blocks.width, "short": short, "whole": whole}


def sizes(
    workload: Workload, device: Device, group: int, width: int, short: bool, whole: bool
) -> dict[str, int | tuple[int]]:
    """The values of the kernel's integer parameters for one call, and the shape of its scratch buffer."""
    problem = Problem.of(workload)
    blocks = _blocks(problem, device, group, short, whole)
    given = Sizes(
        samples=problem.samples,
        channels=problem.channels,
        plane=problem.plane,
        positions=blocks.positions,
        span=blocks.span,
        groups=blocks.groups,
        splits=blocks.splits,
        tiles=ceil_div(blocks.all_steps, blocks.streaming_steps),
        stride=blocks.stride,
        reciprocal=2**_RECIPROCAL_BITS // max(problem.plane // width, 1) + 1,
    )
    return {**given._asdict(), "partials": (problem.channels * blocks.splits * problem.sum_count,)}


def _blocks(problem: Problem, device: Device, group: int, short: bool, whole: bool) -> Blocks:
    if group:
        return column_blocks(problem, device, WHOLE if whole else 2, _THREADS, False, group)
    blocks = channel_blocks(problem, WHOLE, _THREADS, False, WIDEST_LOAD)
    if short:
        stride = _THREADS * blocks.width // problem.plane
        blocks = replace(blocks, positions=problem.samples, span=problem.samples, stride=stride)
    if whole:
        return blocks
    steps = ceil_div(blocks.all_steps, ceil_div(8 * device.units, problem.channels))
    tiles = min(ceil_div(steps, blocks.streaming_steps), LONGEST_RUN // (blocks.streaming_steps * blocks.width))
    return replace(blocks, span=min(tiles * blocks.streaming_steps * blocks.stride, blocks.positions))


def _enough_groups(device: Device) -> int:
    return device.units * 3 // 4


def _plane_group(problem: Problem, device: Device) -> int:
    """The widest loads that still give most of the card a block, or else the widest of all."""
    widest = vector_width(problem, WIDEST_LOAD, problem.channels)
    filling = (group for group in (8, 4, 2) if group <= widest and problem.channels >= group * _enough_groups(device))
    return next(filling, widest)
