"""What the store already knows about a target: its winner, and which logged trials still hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..checking.agreement import is_lost_vote
from ..core.space import Config, config_key
from ..definition.op import STRATEGY
from ..search import Observation, Prior
from ..store.trials import PASSING_FAULTS, UNTRACED, Trial, by_config, code_of, standing_failures
from ..store.winners import SHORT, Winner
from .target import Target

OUT_OF_TIME, FAULTED = "time", "faults"
"""Why a search stopped, where the next run should go on with it."""
SHARED = "shared"
"""There was none: the winner is an equal workload's."""
_SAMPLE = 6


class History:
    """A trial is `current` if its config still traces to the program that was tried."""

    def __init__(self, target: Target) -> None:
        self._target, force = target, target.options.force
        stored, logged = target.stored_winners(), target.task.log.read()
        winner = self.winner = next(filter(target.is_current, stored), None)
        self._adopted = _adopt(logged, target) if all(trial.program is None for trial in logged) else []
        self.current = list(self._adopted) or _current(logged, target, has_winner=winner is not None)
        barred, doubted = _failures_on_other_tensors(logged, target)
        self.current += barred
        # Another config may come to trace to one of these programs, and need not run then.
        self.passed = [] if force else [trial for trial in logged if trial.status == "ok"]
        self._others = [] if self._adopted else [trial for trial in logged if trial not in self.current]

        # An earlier program's times are hints, and so are this one's when it is to be tuned afresh.
        hinted = by_config([*self._others, *self.current] if force else self._others).values()
        hints = [Observation(trial.config, trial.time_us, trial.features) for trial in hinted]
        hints = hints or [Observation(each.config, each.time_us) for each in stored if each != winner]
        self.hints = [Prior(hints, 0.0, has_ended=bool(stored))] if hints else []

        counted = [trial for trial in self.current if target.includes(trial.config) and not force]
        # When nothing at all has worked, the fault may lie in a header, say. So it may when the winner's have changed.
        is_unsettled = target.is_rebuilt(winner) if winner else all(trial.status != "ok" for trial in counted)
        failed = [trial for trial in counted if trial.status != "ok"]
        self.retries = [trial.config for trial in failed if is_unsettled or self._deserves_retry(trial)]
        self.retries += [trial.config for trial in counted if trial.status == "ok" and trial.config in doubted]
        self.retries = [config for config in self.retries if all(config != trial.config for trial in barred)]
        self.trials = by_config([*(trial for trial in counted if trial.config not in self.retries), *barred])
        is_refuted = winner is not None and any(trial.config == winner.config for trial in barred)
        self.is_finished = winner is not None and not (force or is_refuted) and self._has_covered(winner, len(counted))
        if not self.is_finished:  # new configs may give those that were outvoted a majority
            losers = [each for each in self.trials.values() if is_lost_vote(each.message) and each not in barred]
            self.retries += [self.trials.pop(config_key(each.config)).config for each in losers]
        # Generated values would tell less than the user's own did, and may not even be valid.
        is_generated = not (force or is_refuted or target.task.timed_on)
        self._is_outranked = winner is not None and winner.given is not None and is_generated

    @property
    def leaves_nothing_to_do(self) -> bool:
        if self._is_outranked:
            return True
        if self.winner is None or not self.is_finished or self.retries:
            return False
        return not self._target.needs_new_check(self.winner) and self._target.is_proved(self.winner)

    def log_adopted(self) -> None:
        """Needs the workload's lock."""
        while self._adopted:
            self._target.task.log.append(self._adopted.pop(0))

    def _deserves_retry(self, trial: Trial) -> bool:
        return trial.status in PASSING_FAULTS or (trial.status == "wrong" and trial.check != self._target.task.check)

    def _has_covered(self, winner: Winner, counted: int) -> bool:
        """Whether its search did all that this one would."""
        target, searched, stop = self._target, winner.search, winner.search.get("stop")
        if stop in (OUT_OF_TIME, FAULTED) or (stop in ("floor", "converged") and not target.options.early_stop):
            return False
        if not target.is_timed_alike(winner):
            return False
        untried = (each for each in target.entry.shared if config_key(each) not in self.trials)
        if stop == SHARED and any(winner.finalist(each) is None for each in untried):
            return False
        has_budget = searched.get("budget", 0) >= target.options.trials
        if winner.program is None:  # its scope cannot be compared, but its trials tell what is left of a space
            return has_budget if stop != "exhausted" else not counted
        outdated = {short_program(each) for each in self._others if target.includes(each.config)}
        outdated -= set(map(short_program, self.current))
        has_changed = not outdated.isdisjoint(str(searched.get("programs", "")).split())
        return searched.get("scope") == target.scope and not has_changed and (stop == "exhausted" or has_budget)


def short_program(trial: Trial) -> str:
    return (trial.program or "")[:SHORT]


def _current(logged: Sequence[Trial], target: Target, has_winner: bool) -> list[Trial]:
    last = by_config(logged)

    def is_current(trial: Trial) -> bool:
        if last[config_key(trial.config)].program == UNTRACED:  # only the winner can show that nothing has changed
            return has_winner and trial.program == UNTRACED
        program = trial.program and target.program_of(trial.config)
        return program is not None and trial.code == code_of(program, target.task.timed_on)

    if not has_winner and len(last) > _SAMPLE:
        # If a sample has changed, tracing the rest would only delay the search, which finds any that have not.
        fastest = sorted(last, key=lambda key: last[key].time_us or math.inf)
        sample = {config_key(logged[-1].config), *fastest[:: math.ceil(len(last) / (_SAMPLE - 1))]}
        if not any(is_current(trial) for trial in logged if config_key(trial.config) in sample):
            return []
    return list(filter(is_current, logged))


def _failures_on_other_tensors(logged: Sequence[Trial], target: Target) -> tuple[list[Trial], list[Config]]:
    """A config that was wrong on a user's tensors cannot win on others.

    But where no config passed, those may have been invalid. Such configs come second, and may try the user's next ones.
    """
    task, barred, doubted = target.task, [], []
    valid = {trial.given for trial in logged if trial.status == "ok"}
    for trial in standing_failures(logged):
        if trial.given not in (None, task.timed_on) and trial.built_with and trial.check == task.check:
            is_current = target.program_of(trial.config) == trial.program
            if is_current and (binary := target.binary(trial.config)) and binary.built_with == trial.built_with:
                barred.append(trial) if trial.given in valid or not task.tensors else doubted.append(trial.config)
    return barred, doubted


def _adopt(logged: Sequence[Trial], target: Target) -> list[Trial]:
    """Trials that name no program are taken for today's, once. Only their times are: the finals check again."""
    latest, inputs = {trial.config.get(STRATEGY): trial.code for trial in logged}, target.task.timed_on
    version_and_inputs = code_of("", inputs).partition("/")[2]
    return [
        replace(trial, code=code_of(program, inputs))
        for trial in logged
        if trial.status == "ok"
        and trial.code == latest[trial.config.get(STRATEGY)]
        and trial.code.partition("/")[2] == version_and_inputs
        and (program := target.program_of(trial.config))
    ]
