"""The check of results that have no reference. No config loses for good before the finals, when all have voted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING

from ...checking.agreement import IN_PART, MATCHES, UNDECIDED, Ballot, Poll
from ...checking.cases import Case, Recipe
from ..checker import where
from ..evaluator import Evaluator
from ..task import Candidate

if TYPE_CHECKING:
    from .measure import Trials


def outvoted_so_far(trials: Trials) -> set[int]:
    """On the first case, among all that this runner has met. A fast wrong config must not lead the search astray."""
    polls = trials.evaluator.polls
    _vote(trials, range(len(trials.candidates)), trials.evaluator.recipes[0].name, polls)
    losers = [voter.config for poll in polls.values() for voter, passes, _ in poll.verdicts() if not passes]
    return {index for index, candidate in enumerate(trials.candidates) if candidate.config in losers}


def decide(trials: Trials, indices: Sequence[int]) -> dict[int, str]:
    """Fails those that lose on any case, and says how each of the others has passed."""
    passed: dict[int, str] = {}
    places = {id(candidate): index for index, candidate in enumerate(trials.candidates)}
    trials.evaluator.polls.clear()
    for recipe in trials.evaluator.recipes:
        polls: dict[str, Poll[Candidate]] = {}
        _vote(trials, indices, recipe.name, polls)
        for voter, passes, message in (each for poll in polls.values() for each in _verdicts(trials, poll, recipe)):
            index = places[id(voter)]
            if not passes:
                trials.fail(index, "wrong", message)
            elif index not in passed or message == UNDECIDED:  # later cases may have lost it its company
                passed[index] = message
    if trials.task.op.has_reference:
        return {index: IN_PART if message == UNDECIDED else MATCHES for index, message in passed.items()}
    return passed


def _verdicts(trials: Trials, poll: Poll[Candidate], recipe: Recipe) -> list[tuple[Candidate, bool, str]]:
    """None from a case on which right configs may disagree."""
    verdicts = list(poll.verdicts())
    if not trials.evaluator.may_be_unfit(recipe) or all(passes for _, passes, _ in verdicts):
        return verdicts
    leader = max(verdicts, key=lambda each: each[1])[0]
    evaluator = trials.evaluator_of(leader)
    for case in evaluator.make_cases(each for each in evaluator.recipes if each.name == recipe.name):
        with trials.blaming(trials.candidates.index(leader)):
            if evaluator.is_chaotic(leader.config, evaluator.kernel(leader), case):
                return []
    return verdicts


def _vote(trials: Trials, indices: Sequence[int], name: str, polls: dict[str, Poll[Candidate]]) -> None:
    workspaces = _workspaces(trials.candidates)

    @lru_cache(maxsize=2)  # they may be large
    def case_of(evaluator: Evaluator) -> Case | None:
        """None if a reference refuses it."""
        kept = (case for case in evaluator.cases if case.recipe.name == name)
        made = evaluator.make_cases(each for each in evaluator.recipes if each.name == name)
        return next(chain(kept, made), None)

    def cast(candidate: Candidate) -> Ballot:
        evaluator = trials.evaluator_of(candidate)
        case = case_of(evaluator)
        assert case is not None
        ballot = evaluator.ballot(candidate.config, evaluator.kernel(candidate), case)
        kept = (name for name in ballot.results if name not in workspaces[candidate.problem])
        return replace(ballot, results={name: ballot.results[name] for name in kept})

    for index in sorted(indices, key=lambda index: trials.candidates[index].problem):
        candidate = trials.candidates[index]
        if index not in trials.failed and name not in candidate.left_out:
            trials.report.preparing()
            if (case := case_of(evaluator := trials.evaluator_of(candidate))) is None:
                continue
            new = Poll[Candidate](lambda each: each.config, where(case), evaluator.is_binding)
            with trials.blaming(index):
                polls.setdefault(candidate.problem, new).add(candidate, cast, evaluator.differ(case))
    trials.report.preparing()


def _workspaces(candidates: Sequence[Candidate]) -> dict[str, set[str]]:
    """By problem, the tensors whose size follows a knob. What they hold is each config's own affair."""
    found: dict[str, set[str]] = {each.problem: set() for each in candidates}
    shapes: dict[tuple[str, str], object] = {}
    for candidate in candidates if any(each.own_task for each in candidates) else ():
        for param in candidate.binary.descriptor["params"]:
            if shapes.setdefault((candidate.problem, param["slot"]), param.get("shape")) != param.get("shape"):
                found[candidate.problem].add(param["slot"])
    return found
