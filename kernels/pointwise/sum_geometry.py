"""How a tensor is summed down to a shape that broadcasts to it, and which configs are valid. No TileLang here."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from autotune import TensorSpec

from ..sizes import FLOATS, ceil_div
from . import layout
from .layout import Term
from .templates import WORTH_THREADS

LONGEST_RUN = 2048
"""The float32 terms that one thread adds in turn, before rounding shows."""
_FEWEST_STEPS = 4  # for each thread, before a sum is split further


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@dataclass(frozen=True)
class Reduction:
    """`sums` results of `length` terms each. Both are counted in the order of the input's memory."""

    source: TensorSpec
    sums: int
    length: int
    sum_start: tuple[Term, ...]
    term_offset: tuple[Term, ...]
    place: tuple[Term, ...]  # of a sum in the contiguous result
    along: bool  # whether the terms of a sum are neighbours, and not the sums
    run: int  # of those neighbours, how many are evenly spaced

    @classmethod
    def of(cls, source: TensorSpec, shape: tuple[int, ...]) -> Reduction:
        places = layout.broadcast_strides(TensorSpec(shape, source.dtype), source.shape)
        strides = source.element_strides
        axes = [axis for axis in reversed(range(source.ndim)) if source.shape[axis] > 1]
        axes.sort(key=lambda axis: strides[axis] or math.inf)
        kept, summed = ([axis for axis in axes if bool(places[axis]) == keep] for keep in (True, False))

        def terms(group: list[int], steps: Any) -> tuple[Term, ...]:
            return layout.terms_of((source.shape[axis], steps[axis]) for axis in group)

        sums, length = (math.prod(source.shape[axis] for axis in group) for group in (kept, summed))
        start, offset, along = terms(kept, strides), terms(summed, strides), not axes or axes[0] in summed
        nearest, count = (offset, length) if along else (start, sums)
        run = (nearest[0].size or count) if nearest and nearest[0].divisor == 1 else 1
        return cls(source, sums, length, start, offset, terms(kept, places), along, run)

    @property
    def width(self) -> int:
        """The elements in the widest load."""
        near, far = (self.term_offset, self.sum_start) if self.along else (self.sum_start, self.term_offset)
        width = math.gcd(16 // self.source.itemsize, self.run, *(each.stride for each in far))
        while width > 1 and not layout.is_vector(near, self.source, width):
            width //= 2
        return width

    @property
    def is_large(self) -> bool:
        return layout.needs_64_bits(self.source.numel, layout.extent(self.source))


@dataclass(frozen=True)
class Teams:
    """On CUDA, a team of threads takes a `span` of one unit's positions. Of the two, the neighbours are vectors."""

    reduction: Reduction
    threads: int
    team: int
    wanted_blocks: int

    @property
    def units(self) -> int:
        return self.reduction.sums // (1 if self.reduction.along else self.reduction.width)

    @property
    def positions(self) -> int:
        return self.reduction.length // (self.reduction.width if self.reduction.along else 1)

    @property
    def groups(self) -> int:
        return ceil_div(self.units, self.threads // self.team)

    @property
    def steps(self) -> int:
        whole = ceil_div(self.positions, self.team)
        if not self.wanted_blocks:
            return whole
        share = ceil_div(whole, ceil_div(self.wanted_blocks, self.groups))
        return min(max(share, _FEWEST_STEPS), LONGEST_RUN, whole)

    @property
    def splits(self) -> int:
        return ceil_div(self.positions, self.steps * self.team)

    def merging(self) -> Teams:
        """The second launch, which sums each unit's splits."""
        first = self.reduction
        partials = Reduction.of(TensorSpec((self.splits, first.sums), "float32"), (1, first.sums))
        team = min(_power_of_two(ceil_div(self.splits, _FEWEST_STEPS)), 256 if first.sums < 32 else 32)
        return Teams(Reduction(**{**vars(partials), "place": first.place}), 256, team, 0)


def covers(input: TensorSpec) -> bool:
    return input.dtype in FLOATS


def teams_of(input: TensorSpec, shape: tuple[int, ...], device: Any, threads: int, team: int, resident: int) -> Teams:
    return Teams(Reduction.of(input, shape), threads, team, resident * device.units)


def cuda_valid(input: TensorSpec, shape: tuple[int, ...], device: Any, threads: int, team: int, resident: int) -> bool:
    if not 1 <= team <= threads <= 1024 or threads % 32 or threads % team or team & (team - 1) or resident < 0:
        return False
    teams = teams_of(input, shape, device, threads, team, resident)
    if teams.steps > LONGEST_RUN or (resident > 0) != (teams.splits > 1):
        return False
    # Neighbouring threads should read neighbouring vectors, and most should have any to read.
    side_by_side, available = (team, teams.positions) if teams.reduction.along else (threads // team, teams.units)
    return side_by_side >= min(4, available // 2) and team < 4 * teams.positions


def cuda_default(input: TensorSpec, shape: tuple[int, ...], device: Any) -> dict[str, int]:
    alone = teams_of(input, shape, device, 256, 1, 0)
    if alone.reduction.along:
        team = min(_power_of_two(ceil_div(alone.positions, _FEWEST_STEPS)), 256)
        team = max(team, min(4, _power_of_two(alone.positions)))
    else:
        team = min(256 // min(_power_of_two(alone.units), 32), _power_of_two(alone.positions))
    split = teams_of(input, shape, device, 256, team, 4)
    worth_a_launch = split.splits > 1 and split.splits * split.steps > 32
    return {"threads": 256, "team": team, "resident": 4 if worth_a_launch else 0}


def cpu_valid(input: TensorSpec, shape: tuple[int, ...], device: Any, block: int, parallel: bool) -> bool:
    reduction = Reduction.of(input, shape)
    if not 1 <= block <= 1024 or (block > 16 and reduction.run < block):
        return False
    return not parallel or (device.units > 1 and reduction.sums > (1 if reduction.along else block))


def cpu_default(input: TensorSpec, shape: tuple[int, ...], device: Any) -> dict[str, Any]:
    reduction = Reduction.of(input, shape)
    block = 64 if reduction.run >= (256 if reduction.along else 64) else 16
    return {"block": block, "parallel": input.numel >= WORTH_THREADS and cpu_valid(input, shape, device, block, True)}
