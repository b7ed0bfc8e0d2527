"""Which CUDA configs are valid, which is the default, and how each divides the work. No TileLang here."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autotune import Device, TensorSpec, Workload

from ...pieces.sizes import ceil_div
from ...pieces.varying import with_numbers
from ..problem import FormulaOf, problem_of
from ..reduction import Reduction

_MOST_VECTORS = 8  # of each operand, in one thread's registers
_LONGEST_RUN = 2048  # the float32 terms that one thread adds in turn, before rounding shows
_FEWEST_STEPS = 4  # for each thread, before a sum is split further
_TYPICAL_ROWS = 64  # of a sum whose rows vary: one team then serves all of its ranges


def resident_blocks(device: Device, threads: int) -> int:
    """The blocks that the card runs at once."""
    return device.units * (device.threads_per_unit // threads)


def tiles_valid(
    formula_of: FormulaOf,
    workload: Workload,
    device: Device,
    block: int,
    threads: int,
    vector_bytes: int,
    persistent: bool,
) -> bool:
    if vector_bytes not in (4, 8, 16) or not 0 < threads <= 1024 or threads % 32:
        return False
    problem = problem_of(formula_of, with_numbers(workload))
    width = problem.width(vector_bytes)
    steps, rest = divmod(block, threads * width)
    if rest or not 1 <= steps <= _MOST_VECTORS or (steps > 1 and problem.count < block):
        return False
    if vector_bytes < 16 and width == problem.width(2 * vector_bytes):  # the same kernel as with the wider vector
        return False
    return not persistent or problem.count > block * resident_blocks(device, threads)


def tiles_default(formula_of: FormulaOf, workload: Workload, device: Device) -> dict[str, int]:
    """Two loads in flight for each thread, once there is enough to fill the card."""
    problem = problem_of(formula_of, with_numbers(workload))
    width = problem.width(16)
    steps = 2 if problem.count >= 2 * width * device.units * device.threads_per_unit else 1
    return {"block": 128 * width * steps, "threads": 128, "vector_bytes": 16, "persistent": False}


@dataclass(frozen=True)
class Teams:
    """How one launch divides a reduction among teams of `team` threads.

    Neighbours in memory are loaded as vectors. Where those are terms, a team's `unit` of work is one sum, and each of
    its `positions` is a vector of terms. Where they are sums, a unit is a vector of sums, and a position is one term.
    """

    reduction: Reduction
    threads: int
    team: int
    wanted_blocks: int  # reached by splitting each unit over several blocks; 0 never splits
    varies: bool = False  # whether the terms are counted only at run time, so that the splits cannot follow them

    @classmethod
    def of(cls, workload: Workload, device: Device, threads: int, team: int, resident: int) -> Teams:
        reduction = Reduction.of(workload["input"], workload["shape"])
        return cls(reduction, threads, team, resident * device.units, workload.varies)

    @property
    def units(self) -> int:
        return self.reduction.sums // (1 if self.reduction.along else self.reduction.width)

    @property
    def positions(self) -> int:
        return self.reduction.length // (self.reduction.width if self.reduction.along else 1)

    @property
    def groups(self) -> int:
        """The blocks that it takes to give every unit a team."""
        return ceil_div(self.units, self.threads // self.team)

    @property
    def steps(self) -> int:
        """The positions that one thread adds."""
        whole = ceil_div(self.positions, self.team)
        if not self.wanted_blocks:
            return whole
        if self.varies:
            return ceil_div(whole, self.splits)
        share = ceil_div(whole, ceil_div(self.wanted_blocks, self.groups))
        return min(max(share, _FEWEST_STEPS), _LONGEST_RUN, whole)

    @property
    def splits(self) -> int:
        """The blocks that share a unit."""
        if self.varies:
            return max(ceil_div(self.wanted_blocks, self.groups), 1)
        return ceil_div(self.positions, self.steps * self.team)

    def merging(self) -> Teams:
        """The second launch, which sums each unit's splits."""
        first = self.reduction
        partials = Reduction.of(TensorSpec((self.splits, first.sums), "float32"), (1, first.sums))
        team = min(_power_of_two(ceil_div(self.splits, _FEWEST_STEPS)), 256 if first.sums < 32 else 32)
        return Teams(replace(partials, place=first.place), 256, team, 0)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def teams_valid(workload: Workload, device: Device, threads: int, team: int, resident: int) -> bool:
    if not 1 <= team <= threads <= 1024 or threads % 32 or threads % team or team & (team - 1) or resident < 0:
        return False
    teams = Teams.of(with_numbers(workload), device, threads, team, resident)
    if teams.steps > _LONGEST_RUN or (resident > 0) != (teams.splits > 1):
        return False
    # Neighbouring threads should read neighbouring vectors, and most should have any to read.
    side_by_side, available = (team, teams.positions) if teams.reduction.along else (threads // team, teams.units)
    return side_by_side >= min(4, available // 2) and team < 4 * max(teams.positions, _TYPICAL_ROWS * teams.varies)


def teams_default(workload: Workload, device: Device) -> dict[str, int]:
    workload = with_numbers(workload)
    alone = Teams.of(workload, device, threads=256, team=1, resident=0)
    if alone.reduction.along:
        team = min(_power_of_two(ceil_div(alone.positions, _FEWEST_STEPS)), 256)
        team = max(team, min(4, _power_of_two(alone.positions)))
    else:
        positions = _TYPICAL_ROWS if alone.varies else alone.positions
        team = min(256 // min(_power_of_two(alone.units), 32), _power_of_two(positions))
    split = Teams.of(workload, device, threads=256, team=team, resident=4)
    steps = ceil_div(split.positions, team) if split.varies else split.splits * split.steps
    worth_a_launch = split.splits > 1 and steps > 32
    return {"threads": 256, "team": team, "resident": 4 if worth_a_launch else 0}
