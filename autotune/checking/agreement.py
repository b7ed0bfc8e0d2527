"""Stands in for a reference: configs that give the same results form a group, and the largest group is right.

An output may be written only in part. What a config leaves unwritten is garbage to its caller, so a config that also
writes there does no harm. It gets the votes of those that write less, and they cannot win.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..core.space import Config
from ..core.text import describe_config
from .check import POISONS, Results
from .tensors import bits

MATCHES = "matches the reference"
AGREES = "agrees with the other configs"
ALONE = "had no other config to be compared with"
UNDECIDED = "was not shown to agree with the other configs, which skip_check allows"
IN_PART = "matches the reference, but was not shown to agree with the other configs in what that leaves out"
OUTVOTED, TIED = "disagrees with the other configs", "has no majority"
"""How a loser's message begins. Another set of voters may decide otherwise."""
UNSTEADY = "differs from run to run"

_KEPT_BALLOTS = 3  # they may be large, and running a kernel again is cheap

Voter = TypeVar("Voter")
Differ = Callable[[Results, Results], str | None]
"""How the first results miss the second, or None."""


def unsteady(where: str, flaw: str) -> str:
    return f"{UNSTEADY} {where}: {flaw}; it has a race, or reads an output before it writes it"


def is_lost_vote(message: str) -> bool:
    return message.startswith((OUTVOTED, TIED))


@dataclass(frozen=True)
class Ballot:
    """One config's results on one case, with zeros where it wrote nothing."""

    results: Results
    unwritten: Mapping[str, Tensor]  # a mask for each output that has such elements
    flaw: str | None  # how two runs differed

    @classmethod
    def of(cls, run: Callable[[int], Results], outputs: tuple[str, ...], differ: Differ) -> Ballot:
        """`run` takes a poison. Only an element that keeps both is unwritten."""
        runs, unwritten = [run(poison) for poison in POISONS], {}
        for name in (each for each in outputs if each in runs[0]):
            first, second = (_is_poison(each[name], poison) for each, poison in zip(runs, POISONS, strict=True))
            if (mask := first & second).any():
                unwritten[name] = mask
        one, other = (_without(each, unwritten) for each in runs)
        flaw = differ(other, one)
        if unwritten and not flaw:  # adding to either poison may leave it as it was
            zeroed = run(0)
            added = (name for name, mask in unwritten.items() if (mask & (bits(zeroed[name]) != 0)).any())
            flaw = next((f"{name} depends on what it held before" for name in added), None)
        return cls(one, unwritten, flaw)

    def lacks(self, other: Ballot) -> str | None:
        """What the other writes and this one does not."""
        for name, mask in self.unwritten.items():
            if count := int((mask & ~other.unwritten[name] if name in other.unwritten else mask).sum()):
                return f"it leaves {count} elements of {name} unwritten"
        return None

    def difference(self, other: Ballot, differ: Differ) -> str | None:
        """Where both have written, in the results that they both have."""
        shared = (name for name in self.results if name in other.results)
        names = [name for name in shared if self.results[name].shape == other.results[name].shape]
        ours, theirs = ({name: ballot.results[name] for name in names} for ballot in (self, other))
        return differ(_without(ours, other.unwritten), _without(theirs, self.unwritten))


def _is_poison(tensor: Tensor, poison: int) -> Tensor:
    pattern = torch.full((tensor.itemsize,), poison, dtype=torch.uint8, device=tensor.device)
    return bits(tensor) == pattern.view(bits(tensor).dtype)[0]


def _without(results: Results, masks: Mapping[str, Tensor]) -> Results:
    return {
        name: bits(each).masked_fill(masks[name], 0).view(each.dtype) if name in masks else each
        for name, each in results.items()
    }


@dataclass(eq=False)
class _Group(Generic[Voter]):
    members: list[Voter]
    differences: dict[_Group[Voter], str] = field(default_factory=dict)  # from each other group
    yields_to: list[_Group[Voter]] = field(default_factory=list)  # those that agree with it, and write more


class Poll(Generic[Voter]):
    """A vote on one case. If it is not `binding`, a vote that has no result lets all pass."""

    def __init__(self, config_of: Callable[[Voter], Config], where: str, binding: bool = True) -> None:
        self._config_of, self._where, self._binding = config_of, where, binding
        self._groups: list[_Group[Voter]] = []
        self._unsteady: list[tuple[Voter, str]] = []
        self._ballots: dict[_Group[Voter], Ballot] = {}

    def add(self, voter: Voter, cast: Callable[[Voter], Ballot], differ: Differ) -> None:
        ballot, own = cast(voter), _Group([voter])
        if ballot.flaw:
            self._unsteady.append((voter, ballot.flaw))
            return
        met = []
        for group in sorted(self._groups, key=lambda group: -len(group.members)):
            theirs = self._keep(group, self._ballots.get(group) or cast(group.members[0]))
            found = ballot.difference(theirs, differ), ballot.lacks(theirs), theirs.lacks(ballot)
            if not any(found):
                group.members.append(voter)
                return
            met.append((group, *found, found[0] and theirs.difference(ballot, differ)))
        for group, difference, we_lack, they_lack, their_difference in met:
            own.differences[group] = difference or we_lack or "it writes more"
            group.differences[own] = their_difference or difference or they_lack or "it writes more"
            if not (difference or (we_lack and they_lack)):
                own.yields_to.append(group) if we_lack else group.yields_to.append(own)
        self._groups.append(own)
        self._keep(own, ballot)

    def _keep(self, group: _Group[Voter], ballot: Ballot) -> Ballot:
        self._ballots[group] = ballot
        if len(self._ballots) > _KEPT_BALLOTS:
            del self._ballots[min(self._ballots, key=lambda each: len(each.members))]
        return ballot

    def _votes(self, group: _Group[Voter]) -> int:
        return sum(len(each.members) for each in self._groups if each is group or group in each.yields_to)

    def verdicts(self) -> Iterator[tuple[Voter, bool, str]]:
        """For each voter, whether it passes, and how or why not."""
        whole = [group for group in self._groups if not group.yields_to]
        most = max(map(self._votes, whole), default=0)
        leaders = [group for group in whole if self._votes(group) == most]
        is_waived = not self._binding and (len(leaders) != 1 or most <= len(self._unsteady))
        for voter, flaw in self._unsteady:
            yield voter, is_waived, UNDECIDED if is_waived else unsteady(self._where, flaw)
        for group in self._groups:
            if is_waived or leaders == [group]:
                verdict = True, UNDECIDED if is_waived else AGREES if most > 1 else ALONE
            else:
                verdict = False, self._defeat(group, leaders)
            yield from ((voter, *verdict) for voter in group.members)

    def _defeat(self, group: _Group[Voter], leaders: list[_Group[Voter]]) -> str:
        other = next(each for each in leaders if each is not group)
        beside = f"beside {describe_config(self._config_of(other.members[0]))}, {group.differences[other]}"
        if len(leaders) == 1:
            return f"{OUTVOTED} {self._where}: {beside}"
        return f"{TIED} {self._where}, where {len(leaders)} groups of {self._votes(other)} disagree: {beside}"
