"""One target's search, resumed from its history. It is asked for configs and told their trials, as in Optuna."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import islice

from ..checking.given import GIVEN, knows_valid_inputs
from ..core.space import Config, config_key
from ..search import Observation, Prior, Search
from ..store.binaries import Binary
from ..store.trials import Trial
from ..store.winners import Winner
from .history import FAULTED, OUT_OF_TIME, History
from .results import TuningResult
from .target import Target

_ENOUGH_FAILURES = 16  # to blame the inputs before the search has ended


class Study:
    search: Search

    def __init__(self, target: Target) -> None:
        self.target = target
        self.new_trials: dict[str, Trial] = {}  # of this run
        self.pending: set[str] = set()
        self._outvoted: set[str] = set()
        self.has_rejected = False  # its incumbent
        # A finished search's winner that came without trials, as shipped ones do. It only has to pass its check.
        self.unconfirmed: Winner | None = None
        self.is_sharing = False  # it tries an equal workload's winners, and searches only if they fail
        self.doubt: str | None = None  # why it has given up on values other than the given ones
        self.read_history()

    def read_history(self) -> None:
        self.history = History(self.target)
        self.incumbent, self.trials = self.history.winner, dict(self.history.trials)
        self.was_finished = self.history.is_finished

    def cached(self) -> TuningResult | None:
        """The result, if there is nothing to search or to check again."""
        return self.result("cached", self.incumbent) if self.history.leaves_nothing_to_do else None

    def open(self) -> None:
        """Needs the workload's lock."""
        target, options, retries, winner = self.target, self.target.options, self.history.retries, self.incumbent
        self.history.log_adopted()
        first = [config for config in (target.default, *retries) if config is not None]
        tried = len(self.trials) + len(retries)
        if not self.was_finished:  # each strategy gets its own best guess, so that a poor first draw cannot rule it out
            defaults = list(target.op.default_configs(target.workload, target.device))
            guesses = (each for each in target.op.guesses(target.workload, target.device) if each not in defaults)
            opening = [each for each in defaults if each in target.space]
            opening += islice((each for each in guesses if each in target.space), options.trials // 2)
            first += opening[: max(options.trials - tried, 0)]
        if options.force and winner and target.includes(winner.config):
            first.append(winner.config)
        budget = tried if self.was_finished and self.trials else options.trials  # the first only makes up its retries
        self.unconfirmed = winner if self.was_finished and not tried else None
        if self.unconfirmed:
            first, budget = [self.unconfirmed.config], 1
        self.is_sharing = not self.was_finished and self._may_share()
        if self.is_sharing:
            first = [config for config in target.entry.shared if config_key(config) not in self.trials]
            first += [config for config in retries if config not in first]
            budget = len(self.observations()) + len(first)
        history = self.observations()
        if self.was_finished or self.is_sharing:  # such a budget counts every trial
            history = [replace(each, is_free=False) for each in history]
        self.search = Search(
            target.space,
            budget=budget,
            seed=options.seed,
            sampler=options.sampler,
            history=history,
            first=first,
            early_stop=options.early_stop and not retries,
            reopened=winner is not None
            and target.is_timed_alike(winner)
            and winner.search.get("stop") not in (OUT_OF_TIME, FAULTED),
        )

    def _may_share(self) -> bool:
        return not all(map(self.failure_of, self.target.entry.shared))

    def doubt_about_inputs(self, has_ended: bool) -> str | None:
        """A failure that may be the fault of generated values, if no config passes. The op may need sorted ones."""
        ran = [trial for trial in self.trials.values() if trial.built_with]
        if self.best_us is not None or not (has_ended or len(ran) >= _ENOUGH_FAILURES):
            return None
        return next((trial.message for trial in ran if f"on the {GIVEN}" not in trial.message), None)

    def keep_all_tensors(self, doubt: str | None) -> bool:
        """Starts again with a check on the given values alone, if there is a reason to and that is allowed."""
        target = self.target
        if not (doubt and target.task.tensors) or target.task.kept == "all" or knows_valid_inputs(target.op):
            return False
        if target.op.has_blank_values:
            return False
        self.doubt, target.task = doubt, replace(target.task, kept="all")
        self.new_trials, self.pending = {}, set()
        self.read_history()
        self.open()
        return True

    def ask(self, count: int, priors: list[Prior]) -> list[Config]:
        if self.target.options.warm_start:
            self.search.learn_from([*self.history.hints, *priors])
        configs = self.search.ask(count)
        self.pending.update(map(config_key, configs))
        return configs

    def tell(self, trial: Trial, is_outvoted: bool = False) -> None:
        """A finalist that fails replaces its earlier trial. One that `is_outvoted` may yet win in the finals."""
        key = config_key(trial.config)
        self.trials[key] = trial
        (self._outvoted.add if is_outvoted else self._outvoted.discard)(key)
        if (key in self.pending and not trial.is_twin) or key in self.new_trials:
            self.new_trials[key] = trial
        if key in self.pending:
            self.pending.remove(key)
            self.search.tell(trial.config, None if is_outvoted else trial.time_us, trial.features, trial.is_free)
        if self.unconfirmed and trial.config == self.unconfirmed.config and trial.status not in ("ok", "machine"):
            self.was_finished = False
            self.open()
        elif self.is_sharing and not self.pending and not self._may_share():
            self.open()

    def count(self, trial: Trial) -> None:
        """A trial of a search that runs elsewhere."""
        self.trials[config_key(trial.config)] = trial
        if not trial.is_twin:
            self.new_trials[config_key(trial.config)] = trial

    def twin_trial(self, config: Config, binary: Binary) -> tuple[Trial, bool] | None:
        """The config's trial, if one that runs alike has had its own; and whether that `is_outvoted`."""
        target, own = self.target, self.target.task.trial(config, binary, "ok")
        is_rerun = config in self.history.retries or self.unconfirmed
        for trial in () if is_rerun else (*self.trials.values(), *self.history.passed):
            is_same = (trial.code, trial.built_with, trial.check) == (own.code, own.built_with, own.check)
            if is_same and trial.status != "machine" and target.launch_of(trial.config) == target.launch_of(config):
                return replace(trial, config=config, is_twin=True), config_key(trial.config) in self._outvoted
        return None

    def observations(self) -> list[Observation]:
        trials = (trial for trial in self.trials.values() if self.target.includes(trial.config))
        return [Observation(trial.config, trial.time_us, trial.features, trial.is_free) for trial in trials]

    @property
    def best_us(self) -> float | None:
        return min((trial.time_us for trial in self.trials.values() if trial.time_us is not None), default=None)

    @property
    def has_baseline(self) -> bool:
        """Whether a config has passed, and the default is not still awaited."""
        default = self.target.default
        return self.best_us is not None and (default is None or config_key(default) not in self.pending)

    def failure_of(self, config: Config) -> Trial | None:
        trial = self.trials.get(config_key(config))
        return trial if trial and trial.status != "ok" else None

    def result(self, status: str, winner: Winner | None = None, reason: str | None = None) -> TuningResult:
        target = self.target
        result = TuningResult(target.op.name, target.entry.id, status, reason=reason, device=target.device.name)
        result.trials_run = len(self.new_trials)
        result.failures = dict(Counter(trial.status for trial in self.new_trials.values() if trial.status != "ok"))
        if winner is not None:
            result.config, result.time_us, result.interval_us = winner.config, winner.time_us, winner.interval_us
            result.torch_us, result.default_us = winner.torch_us, winner.default_us
            result.sizes = winner.sizes or None
            result.check = winner.check
        return result
