"""One workload's way from its log of trials to a stored winner. The scheduler does the work that it asks for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime, timezone
from itertools import islice
from pathlib import Path
from typing import Any

from ..backends.request import Request
from ..checking.cases import checked_sizes
from ..core.device import Device
from ..core.errors import AutotuneError, DefinitionError
from ..core.space import Config, config_key
from ..core.versions import all_versions
from ..core.workload import digest
from ..definition.tolerance import tightened, tolerances
from ..manifest.loading import Entry
from ..manifest.options import TuningOptions
from ..manifest.rows import as_row
from ..search import Observation, Prior, Search
from ..store.binaries import Binaries, Binary
from ..store.proofs import Proofs
from ..store.standing import fits, is_foreign, ranked, staleness
from ..store.trials import NO_PROGRAM, PASSING_FAULTS, VERDICTS, Trial, by_config
from ..store.winners import SHORT, Winner, Winners
from ..timing.summary import Summary
from ..workers.jobs import ALONE, TORCH
from ..workers.task import Task
from .history import History
from .results import TuningResult

_FINALISTS = 5
OUT_OF_TIME, FAULTED = "time", "faults"
"""Why a search stopped, where the next run should go on with it."""


def _regrets(count: int, summaries: Mapping[Any, Summary]) -> list[float]:
    """How much slower than the best each finalist is: in a run of its own calls, or alone if that is worse.

    In a model a small kernel follows a different one, and so starts with none of its code or parameters in cache.
    """
    in_a_run = [summaries[index].time_us for index in range(count)]
    alone = [summaries.get((ALONE, index), summaries[index]).time_us for index in range(count)]
    return [max(run - min(in_a_run), lone - min(alone)) for run, lone in zip(in_a_run, alone, strict=True)]


def _short(trial: Trial) -> str:
    return (trial.program or "")[:SHORT]


class Contest:
    search: Search

    def __init__(self, entry: Entry, device: Device, cache_dir: Path, options: TuningOptions) -> None:
        self.entry, self.device, self.options = entry, device, options
        self.op, self.workload = entry.op, entry.workload
        self.key = device.name, entry.workload.key
        self.task = Task.of(self.op, self.workload, device, cache_dir, entry.inputs, options)
        self.winners, self.binaries = Winners(cache_dir), Binaries(cache_dir)
        self.space = self.op.space(self.workload, device, entry.overrides)
        self.default = self.op.default_config(self.workload, device)
        branches = [(branch.knobs, branch.listed) for branch in self.space.branches]
        self.scope = digest([branches, entry.inputs])  # what a finished search has covered
        self.trials: dict[str, Trial] = {}
        self.new_trials: dict[str, Trial] = {}
        self.pending: set[str] = set()
        self.built: dict[str, Binary] = {}
        self.incumbent: Winner | None = None
        self.was_rejected = False
        self.hints: list[Prior] = []
        # A finished search's winner that came without trials, as shipped ones do.
        self.on_approval: Winner | None = None

    def cached(self) -> TuningResult | None:
        """Reads the store. Gives the result if there is nothing to search or to check again."""
        stored = ranked(self.winners, self.op, self.workload, self.device)
        winner = self.incumbent = self.current_winner()
        self.history = self.read_history()
        current, others = self.history.current, self.history.others
        # An earlier program's times are hints, and so are this one's when it is to be tuned afresh.
        hinted = [*others, *current] if self.options.force else others
        hints = [Observation(trial.config, trial.time_us) for trial in by_config(hinted).values()]
        hints = hints or [Observation(each.config, each.time_us) for each in stored if each != winner]
        self.hints = [Prior(hints, 0.0)] if hints else []
        current = [trial for trial in current if self._belongs(trial.config) and not self.options.force]
        # When nothing at all has worked, the fault may lie in a header, say. So it may when the winner's have changed.
        is_unsettled = self._is_rebuilt(winner) if winner else all(trial.status != "ok" for trial in current)
        failed = [trial for trial in current if trial.status != "ok"]
        self.retries = [trial.config for trial in failed if is_unsettled or self._deserves_retry(trial)]
        self.trials = {config_key(trial.config): trial for trial in current if trial.config not in self.retries}

        self.covered = winner is not None and not self.options.force and self._has_covered(winner, len(current))
        if winner is None or not self.covered or self.retries or self._in_doubt(winner):
            return None
        return self._result("cached", winner) if self._is_proved(winner) else None

    def read_history(self) -> History:
        return History.of(self.task.log.read(), self.entry.inputs, self.program_of, self.incumbent is not None)

    def current_winner(self) -> Winner | None:
        stored = ranked(self.winners, self.op, self.workload, self.device)
        return next(
            (each for each in stored if not staleness(each, self._request(each.config), self.binaries.programs)), None
        )

    def _has_covered(self, winner: Winner, current: int) -> bool:
        """Whether its search did all that this one would."""
        searched, stop = winner.search, winner.search.get("stop")
        if stop in (OUT_OF_TIME, FAULTED) or (stop in ("floor", "converged") and not self.options.early_stop):
            return False
        has_budget = searched.get("budget", 0) >= self.options.trials
        if winner.program is None:  # its scope cannot be compared, but its trials tell what is left of a space
            return has_budget if stop != "exhausted" else not current
        outdated = {_short(each) for each in self.history.others if self._belongs(each.config)} - {
            _short(each) for each in self.history.current
        }
        has_changed = not outdated.isdisjoint(str(searched.get("programs", "")).split())
        return searched.get("scope") == self.scope and not has_changed and (stop == "exhausted" or has_budget)

    def program_of(self, config: Config) -> str | None:
        try:
            return self.binaries.programs.of(self._request(config)).program if self._belongs(config) else None
        except AutotuneError:
            return NO_PROGRAM

    def _belongs(self, config: Config) -> bool:
        return config in self.space or config == self.default

    def _deserves_retry(self, trial: Trial) -> bool:
        return trial.status in PASSING_FAULTS or (trial.status == "wrong" and trial.check != self.task.check)

    def _in_doubt(self, winner: Winner) -> bool:
        stricter = tightened(tolerances(self.op, self.workload), winner.tolerances)
        return stricter or winner.program is None or winner.reference_hash != self.task.reference

    def _is_rebuilt(self, winner: Winner) -> bool:
        """Whether a header or the compiler is no longer the one with which it won."""
        if not self.winners.is_own(winner) or winner.program is None:
            return False
        if binary := self.binary(winner.config):
            return binary.built_with != (winner.finalist(winner.config) or {}).get("built_with")
        return bool(self.binaries.builds(self.binaries.key(self._request(winner.config))))

    def _is_proved(self, winner: Winner) -> bool:
        if (binary := self.binary(winner.config)) is None:
            return False
        verdicts = Proofs(self.task.cache_dir, self._request(winner.config), binary, self.task.reference).read()
        is_same = binary.built_with == (winner.finalist(winner.config) or {}).get("built_with")
        return is_same or any(each.proves(self.workload, tolerances(self.op, self.workload)) for each in verdicts)

    def adopt_trials(self) -> None:
        """Needs the workload's lock."""
        while self.history.adopted:
            self.task.log.append(self.history.adopted.pop(0))

    def open(self) -> None:
        self.adopt_trials()
        first = [config for config in (self.default, *self.retries) if config is not None]
        if not self.covered:  # each strategy gets its own best guess, so that a poor first draw cannot rule it out
            guesses = [config for config in self.op.default_configs(self.workload, self.device) if config in self.space]
            first += guesses[: max(self.options.trials - len(self.trials) - len(self.retries), 0)]
        if self.options.force and self.incumbent and self._belongs(self.incumbent.config):
            first.append(self.incumbent.config)
        # A finished search only makes up its retries.
        budget = len(self.trials) + len(self.retries) if self.covered and self.trials else self.options.trials
        winner = self.incumbent
        is_unproven = winner and self.covered and not (self.trials or self.retries)
        self.on_approval = winner if is_unproven else None
        if self.on_approval:
            first, budget = [self.on_approval.config], 1
        self.search = Search(
            self.space,
            budget=budget,
            seed=self.options.seed,
            sampler=self.options.sampler,
            history=self.observations(),
            first=first,
            early_stop=self.options.early_stop and not self.retries,
            reopened=self.incumbent is not None and self.incumbent.search.get("stop") not in (OUT_OF_TIME, FAULTED),
        )

    def observations(self) -> list[Observation]:
        return [
            Observation(trial.config, trial.time_us) for trial in self.trials.values() if self._belongs(trial.config)
        ]

    def ask(self, count: int, priors: list[Prior]) -> list[Config]:
        if self.options.warm_start:
            self.search.learn_from([*self.hints, *priors])
        configs = self.search.ask(count)
        self.pending.update(map(config_key, configs))
        return configs

    def tell(self, trial: Trial) -> None:
        """A finalist that fails replaces its earlier trial."""
        key = config_key(trial.config)
        self.trials[key] = trial
        if key in self.pending or key in self.new_trials:
            self.new_trials[key] = trial
        if key in self.pending:
            self.pending.remove(key)
            self.search.tell(trial.config, trial.time_us)
        if self.on_approval and trial.config == self.on_approval.config and trial.status not in ("ok", "machine"):
            self.covered = False
            self.open()

    def count(self, trial: Trial) -> None:
        """A trial of a search that runs elsewhere."""
        self.trials[config_key(trial.config)] = self.new_trials[config_key(trial.config)] = trial

    def binary(self, config: Config) -> Binary | None:
        """Only for a config that has run: any other is traced in a worker first."""
        if config_key(config) not in self.built and (found := self.binaries.find(self._request(config))):
            self.built[config_key(config)] = found
        return self.built.get(config_key(config))

    def on_built(self, config: Config, binary: Binary) -> None:
        """Workers import the op afresh, and a winner that they found for another program would never serve here."""
        request = self._request(config)
        if (
            not (self.new_trials or request.template.is_built_in)
            and self.binaries.programs.of(request).program != binary.program
        ):
            raise DefinitionError(
                f"{request.template.name} traces to another program when {self.task.origin.file} is imported again: "
                "it has been edited since, or reads a value that this process has changed"
            )
        self.built[config_key(config)] = binary

    def _request(self, config: Config) -> Request:
        return self.task.request(self.op, config)

    def _has_grid_barrier(self, config: Config) -> bool:
        """Only its binary tells, so one that is no longer built counts as having none."""
        binary = self.binary(config)
        return bool(binary and binary.descriptor.get("grid_barrier"))

    def _describe_finalist(self, config: Config, summary: Summary) -> dict[str, Any]:
        binary, sizes = self.built[config_key(config)], checked_sizes(self.op, config, self.workload, self.device)
        facts = {"program": binary.program, "built_with": binary.built_with, **({"sizes": sizes} if sizes else {})}
        return {"config": config, **asdict(summary), **facts, "grid_barrier": self._has_grid_barrier(config)}

    @property
    def best_us(self) -> float | None:
        return min((trial.time_us for trial in self.trials.values() if trial.time_us is not None), default=None)

    def _failed(self, config: Config) -> Trial | None:
        trial = self.trials.get(config_key(config))
        return trial if trial and trial.status != "ok" else None

    def finalists(self) -> list[Config]:
        """The fastest few, the fastest with no grid barrier, the default and the stored winner; none that failed."""
        passed = sorted((each for each in self.trials.values() if each.time_us), key=lambda each: each.time_us or 0)
        configs = [trial.config for trial in passed[:_FINALISTS]]
        configs += islice((trial.config for trial in passed if not self._has_grid_barrier(trial.config)), 1)
        configs += [trial.config for trial in passed if trial.config == self.default]
        if self.incumbent and not self._failed(self.incumbent.config):
            configs.append(self.incumbent.config)
        if (winner := self.on_approval) and not self._stays(winner) and (other := winner.runner_up):
            configs += [other] * (not self._failed(other) and fits(winner, other, self.op, self.workload, self.device))
        return list({config_key(config): config for config in configs}.values())

    def crown(self, configs: list[Config], summaries: Mapping[Any, Summary], out_of_time: bool) -> TuningResult:
        if self.on_approval and self._stays(self.on_approval):
            return self._result("cached", self.on_approval)
        timed = [(config, summaries[index]) for index, config in enumerate(configs)]
        regrets = _regrets(len(configs), summaries)
        timed.sort(key=lambda pair: regrets[configs.index(pair[0])])
        config, summary = next((pair for pair in timed if self._may_win(pair[0])), timed[0])
        for other, defended in timed:
            if self.incumbent and other == self.incumbent.config and defended.interval_us[0] <= summary.interval_us[1]:
                config, summary = other, defended  # a challenger must be clearly faster
        if self.incumbent and self._absent_by_chance(self.incumbent) and self.incumbent.time_us < summary.time_us:
            return self._result("tuned", self.incumbent)
        template = self._request(config).template
        has_faulted = any(trial.status == "machine" for trial in self.trials.values())
        programs = " ".join(sorted(set(map(_short, self.trials.values()))))
        search = {
            "budget": self.options.trials,
            "trials": len(self.trials),
            "stop": OUT_OF_TIME if out_of_time else FAULTED if has_faulted else self.search.stop_reason,
            "sampler": self.options.sampler,
            "seed": self.options.seed,
        }
        winner = Winner(
            workload=self.workload.to_json(),
            row=as_row(self.workload) | ({"inputs": self.entry.inputs} if self.entry.inputs else {}),
            device={"name": self.device.name, **self.device.to_json()},
            template=template.name,
            config=config,
            time_us=summary.time_us,
            interval_us=list(summary.interval_us),
            spread=summary.spread,
            torch_us=summaries[TORCH].time_us if TORCH in summaries else None,
            default_us=next((each.time_us for other, each in timed if other == self.default), None),
            finalists=[self._describe_finalist(*pair) for pair in timed],
            tolerances={name: list(each) for name, each in tolerances(self.op, self.workload).items()},
            reference_hash=self.task.reference,
            search=(self.incumbent.search if self.covered and self.incumbent else search)
            | {"scope": self.scope, "programs": programs},
            versions=all_versions(),
            tuned_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            origin=self.op.origin,
        )
        self.store(winner)
        return self._result("tuned", winner)

    def store(self, winner: Winner) -> None:
        stored = [self.incumbent, *(each for each in self.winners.find(self.workload, self.device) if not each.origin)]
        replaced = (each for each in stored if each and self.winners.is_own(each) and not is_foreign(each, self.op))
        self.winners.save(self.workload, self.device, winner, next(replaced, None))

    def _stays(self, winner: Winner) -> bool:
        """A winner that only had to be built stays as it is, so that a later release can replace a shipped one."""
        return not (self._in_doubt(winner) or self._is_rebuilt(winner))

    def _may_win(self, config: Config) -> bool:
        """A default that the manifest rules out is timed for comparison, and wins only if nothing else works."""
        return config in self.space or (config == self.default and not self.entry.overrides)

    def _absent_by_chance(self, winner: Winner) -> bool:
        """A time-out, a lack of memory or a broken compiler does not unseat a winner."""
        failure = self._failed(winner.config)
        return failure is not None and failure.status in PASSING_FAULTS and not self._in_doubt(winner)

    def no_winner(self) -> TuningResult:
        """Every config has failed."""
        failure = self.incumbent and self._failed(self.incumbent.config)
        if failure and failure.status in VERDICTS and failure.built_with:
            self.reject_incumbent()
        failed = [trial for trial in self.trials.values() if trial.status != "ok"]
        if not failed:
            return self.ended("failed", "no config of its space is valid for this workload")
        status, count = Counter(trial.status for trial in failed).most_common(1)[0]
        message, _ = Counter(trial.message for trial in failed if trial.status == status).most_common(1)[0]
        return self.ended("failed", f"all {len(failed)} configs failed, {count} with {status}: {message}")

    def reject_incumbent(self) -> None:
        if self.incumbent and not is_foreign(self.incumbent, self.op):
            self.winners.reject(self.incumbent)
            self.was_rejected = True

    def ended(self, status: str, reason: str | None) -> TuningResult:
        result = self._result(status, None)
        result.reason = reason
        return result

    def _result(self, status: str, winner: Winner | None) -> TuningResult:
        failures = Counter(trial.status for trial in self.new_trials.values() if trial.status != "ok")
        result = TuningResult(self.op.name, self.entry.id, status, len(self.new_trials), device=self.device.name)
        result.failures = dict(failures)
        if winner is not None:
            result.config, result.time_us, result.interval_us = winner.config, winner.time_us, winner.interval_us
            result.torch_us, result.default_us = winner.torch_us, winner.default_us
        return result
