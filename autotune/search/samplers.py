"""Optuna samplers that choose whole configs, so that every trial is valid and new."""

from __future__ import annotations

import abc
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.core.space import Config, config_key
from autotune.search.candidates import Candidates
from autotune.search.observations import Observation
from autotune.search.optuna_trials import Parameters
from autotune.search.warm_start import WarmStart


@dataclass
class Knowledge:
    """All that a sampler may base its choices on."""

    candidates: Candidates
    parameters: Parameters
    warm_start: WarmStart
    budget: int
    results: list[Observation] = field(default_factory=list)
    pending: dict[str, Config] = field(default_factory=dict)

    @property
    def asked(self) -> list[Config]:
        return [result.config for result in self.results] + list(self.pending.values())


class ConfigSampler(optuna.samplers.BaseSampler):
    """Plans a batch of configs, then gives one to each new trial."""

    adaptive = True
    """Whether its choices depend on results, so that it pays to wait for them."""

    def __init__(self, knowledge: Knowledge, seed: int) -> None:
        self.known = knowledge
        self.planned: deque[Config] = deque()
        self._rng = np.random.default_rng(seed)
        self._trial_configs: dict[int, Config] = {}

    @abc.abstractmethod
    def propose(self, study: optuna.Study, count: int) -> Iterator[Config]:
        """At least one untried config, if any is left. Each is marked as tried before the next is read."""

    def plan(self, study: optuna.Study, count: int) -> None:
        for config in self.propose(study, count):
            self.enqueue(config)

    def enqueue(self, config: Config) -> None:
        self.known.candidates.take(config)
        self.planned.append(config)

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if not self.planned:
            self.plan(study, 1)
        config = self._trial_configs[trial.number] = self.planned.popleft()
        self.known.pending[config_key(config)] = config

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.known.parameters.distributions(self._trial_configs[trial.number])

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {name: self.sample_independent(study, trial, name, choices) for name, choices in search_space.items()}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self.known.parameters.choice(param_name, self._trial_configs[trial.number][param_name])


class RandomSampler(ConfigSampler):
    """A random branch, then a random config of it: a small branch is not drowned by a large one."""

    adaptive = False

    def propose(self, study: optuna.Study, count: int) -> Iterator[Config]:
        candidates = self.known.candidates
        candidates.grow()
        for _ in range(min(count, candidates.untried_count)):
            branch = self._rng.choice(np.unique(candidates.branch[candidates.untried]))
            rows = np.flatnonzero(candidates.untried & (candidates.branch == branch))
            yield candidates.configs[self._rng.choice(rows)]


class GridSampler(ConfigSampler):
    """Each branch in its own order, the branches taking turns."""

    adaptive = False

    def __init__(self, knowledge: Knowledge, seed: int) -> None:
        super().__init__(knowledge, seed)
        self._walks: deque[Iterator[Config]] = deque()

    def propose(self, study: optuna.Study, count: int) -> Iterator[Config]:
        candidates = self.known.candidates
        while count and candidates.untried.any():
            if not self._walks:
                self._walks.extend(map(candidates.walk, range(len(candidates.space.branches))))
            walk = self._walks.popleft()
            if (config := next(walk, None)) is not None:
                self._walks.append(walk)
                count -= 1
                yield config


class TpeSampler(ConfigSampler):
    """Optuna's TPE, each suggestion moved to the nearest valid, untried config."""

    def __init__(self, knowledge: Knowledge, seed: int) -> None:
        super().__init__(knowledge, seed)
        self._tpe = optuna.samplers.TPESampler(seed=seed % 2**32, multivariate=False, constant_liar=False)

    def propose(self, study: optuna.Study, count: int) -> Iterator[Config]:
        candidates = self.known.candidates
        candidates.grow()
        for _ in range(min(count, candidates.untried_count)):
            suggestion = self._suggest(study)
            candidates.add_neighbours([suggestion])
            yield candidates.configs[candidates.nearest(suggestion, np.flatnonzero(candidates.untried))]

    def _suggest(self, study: optuna.Study) -> Config:
        parameters, branches = self.known.parameters, self.known.candidates.space.branches
        trial = optuna.trial.create_trial(state=TrialState.RUNNING)

        def suggest(name: str) -> Any:
            choices = parameters.distributions({name: None})[name]
            return parameters.value(name, self._tpe.sample_independent(study, trial, name, choices))

        config = {"strategy": suggest("strategy")} if "strategy" in branches[0].knobs else {}
        branch = next((b for b in branches if config.get("strategy") in b.knobs.get("strategy", ())), branches[0])
        return config | {name: suggest(name) for name, values in branch.knobs.items() if values and name not in config}
