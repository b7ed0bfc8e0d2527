"""One workload's search: hands out configs, takes their times, and says when to stop."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import optuna
from optuna.trial import TrialState

from autotune.core.space import Config, Space, config_key
from autotune.search import stopping
from autotune.search.candidates import Candidates
from autotune.search.model_sampler import ModelSampler
from autotune.search.observations import Observation, Prior
from autotune.search.optuna_trials import Parameters, quiet
from autotune.search.samplers import ConfigSampler, GridSampler, Knowledge, RandomSampler, TpeSampler
from autotune.search.warm_start import VERDICT_RESULTS, WarmStart

_SAMPLER_TYPES: dict[str, type[ConfigSampler]] = {
    "model": ModelSampler,
    "tpe": TpeSampler,
    "random": RandomSampler,
    "grid": GridSampler,
}

ROUND = 8
"""Configs chosen from one fit of the model. At most two rounds are pending."""
_ALWAYS_ENUMERATED = 3 * ROUND  # a warm start would save too little


class Search:
    """An ask-and-tell search over the valid configs of `space`. Results may be told in any order.

    `history` (earlier runs of this search) and `first` (proposed before all else, even if outside the space) count
    toward the budget. `reopened` restarts the patience of a search that had stopped.

    >>> from autotune.core.space import Branch
    >>> search = Search(Space([Branch({"block": [32, 64, 128]})]), budget=8)
    >>> while search.stop_reason is None:
    ...     for config in search.ask(8):
    ...         search.tell(config, 10.0 + abs(config["block"] - 64))
    >>> search.stop_reason, search.study.best_params
    ('exhausted', {'block': 64})
    """

    def __init__(
        self,
        space: Space,
        *,
        budget: int,
        seed: int = 0,
        sampler: str = "model",
        history: Sequence[Observation] = (),
        first: Sequence[Config] = (),
        early_stop: bool = True,
        reopened: bool = False,
    ) -> None:
        if sampler not in _SAMPLER_TYPES:
            raise ValueError(f"unknown sampler {sampler!r}: choose from {', '.join(_SAMPLER_TYPES)}")
        self.floor_us: float | None = None
        """A time that no config can beat. The search stops once it is within 2% of it."""
        self._budget = budget
        self._early_stop = early_stop
        self._trials: dict[str, optuna.Trial] = {}

        seed %= 2**64
        tried = {config_key(result.config): result.config for result in history}
        opening = {key: config for config in first if (key := config_key(config)) not in tried}
        self._first = set(opening)
        given = [*tried.values(), *opening.values()]
        candidates = Candidates(space, seed, budget)
        candidates.add_neighbours(first)
        for config in given:
            candidates.take(config)
        self._known = Knowledge(candidates, Parameters(space, given), WarmStart(candidates), budget, list(history))

        self._patience_start = len(self._charged()) if reopened else 0
        self._given = len(self._charged()) + len(opening)
        self._fits = self._enumerating = candidates.complete and candidates.untried_count <= budget - self._given
        self._may_learn = sampler == "model" and early_stop and candidates.untried_count > _ALWAYS_ENUMERATED
        # Patience alone would try most of a short list.
        is_list = len(space.branches) == 1 and space.branches[0].listed is not None
        self._may_settle = is_list and sampler == "model" and early_stop and not (reopened or self._fits)
        self._settled: dict[int, bool] = {}  # by the number of results
        self._seed = seed
        self._sampler = (GridSampler if self._enumerating else _SAMPLER_TYPES[sampler])(self._known, seed)
        self._sampler.planned.extend(opening.values())
        with quiet():
            self.study = optuna.create_study(direction="minimize", sampler=self._sampler)
        self.study.add_trials(map(self._known.parameters.finished_trial, history))

    def learn_from(self, priors: Sequence[Prior]) -> None:
        """Replace the priors. Only the model sampler uses them; they can spare it the rest of an enumeration."""
        unstarted = not self._trials and not self._known.results
        if self._enumerating and self._may_learn and unstarted and any(prior.distance > 0 for prior in priors):
            planned, self._enumerating = self._sampler.planned, False
            self._sampler = self.study.sampler = ModelSampler(self._known, self._seed)
            self._sampler.planned.extend(planned)
        if isinstance(self._sampler, ModelSampler):
            self._known.warm_start.replace(priors)

    def ask(self, count: int) -> list[Config]:
        """Up to `count` valid configs not asked for before. Fewer, or none, while results are worth a wait."""
        if self.stop_reason is not None:
            return []
        room = self._room()
        count = min(count, room)
        planned = self._sampler.planned
        if len(planned) < count:
            self._sampler.plan(self.study, count - len(planned))
        return [self._start_trial() for _ in range(min(count, len(planned)))]

    def tell(
        self, config: Config, time_us: float | None, features: Mapping[str, float] | None = None, is_free: bool = False
    ) -> None:
        """Record the result of a config from `ask`: None if it failed. See `Observation` for the rest.

        A free result counts toward neither the budget nor the patience, up to as many of them as the budget.
        The configs in `first` are never free, so a budget that just holds them asks for no others.
        """
        key = config_key(config)
        if key not in self._trials:
            raise ValueError(f"{key} is not pending")
        is_free = is_free and key not in self._first
        self._known.results.append(Observation(self._known.pending.pop(key), time_us, dict(features or {}), is_free))
        with quiet():
            self.study.tell(self._trials.pop(key), time_us, TrialState.FAIL if time_us is None else TrialState.COMPLETE)

    @property
    def stop_reason(self) -> str | None:
        """None while it would ask for more; else "budget", "exhausted", "floor" or "converged".

        Results may still be pending, and one that improves on the best withdraws "converged". A free one
        withdraws "budget".
        """
        results = self._charged()
        if self._early_stop and stopping.at_floor(self._known.results, self.floor_us):
            return "floor"
        if not self._sampler.planned and not self._known.candidates.any_untried():
            return "exhausted"
        if len(results) + len(self._trials) >= self._budget:
            return "budget"
        return "converged" if len(results) >= self._horizon() or self.is_settled else None

    @property
    def is_settled(self) -> bool:
        """Whether it has converged so clearly that the pending results are not worth a wait."""
        results = self._known.results
        if not self._may_settle or self._first - {config_key(result.config) for result in results}:
            return False
        if len(results) not in self._settled:
            self._settled[len(results)] = stopping.is_settled(results, self._known.candidates, self._budget)
        return self._settled[len(results)]

    def _charged(self) -> list[Observation]:
        """The results that count. Free ones do in the end, or a space of equal programs would be traced whole."""
        free = itertools.count(1)
        return [result for result in self._known.results if not result.is_free or next(free) > self._budget]

    def _horizon(self) -> int:
        """The number of trials at which the search ends, unless a result changes the picture."""
        if self._enumerating or not self._early_stop or not self._sampler.adaptive:
            return self._budget
        warm_start, results = self._known.warm_start, self._known.results
        effort = warm_start.effort(results)
        # A search that has had to start afresh needs all that is left.
        if (self._fits and effort == 1) or warm_start.may_mislead(results):
            return self._budget
        charged, rivals = self._charged(), len(warm_start.rivals(results))
        converged_at = stopping.trials_to_converge(
            charged, budget=self._budget, start=self._patience_start, effort=effort
        )
        with_rivals = len(charged) + len(self._trials) + rivals if rivals else 0
        return min(self._budget, max(converged_at, self._given, with_rivals))

    def _room(self) -> int:
        """How many more configs are worth asking for now."""
        done, pending = len(self._charged()), len(self._trials)
        if not self._sampler.adaptive:
            return self._budget - done - pending
        # The first results show how far the priors hold. A short search has too few rounds to choose two blind.
        told, warm_start = len(self._known.results), self._known.warm_start
        is_blind = warm_start.priors and told < VERDICT_RESULTS
        most = warm_start.opening - told - pending if is_blind and (pending or not told) else ROUND
        return max(0, min(most, 2 * ROUND - pending, self._horizon() - done - pending))

    def _start_trial(self) -> Config:
        config = self._sampler.planned[0]
        self._trials[config_key(config)] = self.study.ask(self._known.parameters.distributions(config))
        return dict(config)
