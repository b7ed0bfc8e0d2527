"""A tuning run over a list of entries."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ..core.device import Device
from ..core.errors import ManifestError
from ..core.workload import digest
from ..manifest.loading import Entry
from ..manifest.options import TuningOptions
from ..manifest.sources import LARGE_RUN
from ..runtime.dispatch import forget_plans
from ..search import export_study
from ..store.files import require_writable
from ..store.winners import Winners, first_of
from .history import OUT_OF_TIME, SHARED
from .progress import Progress
from .results import TuningResult
from .scheduler import Executor, Scheduler
from .storage import SharedStorage
from .study import Study
from .target import Target

Key = tuple[str, str]  # a device's name and a workload's key

_LEAST_ROUND_SECONDS = 5.0  # about one build


def reason_to_skip(entry: Entry, device: Device) -> str | None:
    if device.kind not in entry.devices:
        return f"its row is for {' and '.join(entry.devices)} only"
    if not any(not each.generic and each.serves(entry.workload, device) for each in entry.op.templates):
        return f"no {device.kind} template of {entry.op.name} covers it"
    if any(spec.numel == 0 for spec in entry.workload.present.values()) and entry.op.zeros_if_empty:
        return "an input is empty, so there is nothing to compute"
    return None


class Run:
    """Each entry is tuned on each model of device. `results` is complete at any moment, for an interrupted run."""

    def __init__(
        self, entries: Sequence[Entry], devices: Sequence[Device], cache_dir: Path, options: TuningOptions
    ) -> None:
        self.cache_dir, self.options = cache_dir, options
        self.models = list({device.name: device for device in devices}.values())
        self.results: list[TuningResult] = []
        self._entries: dict[Key, tuple[Entry, Device]] = {}  # equal workloads are tuned once
        self._places: dict[Key, list[int]] = {}
        self._latest: dict[Key, TuningResult] = {}
        self._studies: dict[Key, Study] = {}
        self._equals: dict[str, list[Key]] = {}  # those that one search serves
        self._is_large = len(entries) > LARGE_RUN
        self._stored: dict[tuple[str, str], set[str]] = {}
        self._calls: Counter[str] = Counter()
        self._given: dict[str, Entry] = {}  # the first of each workload that has the user's tensors
        self._sizes = [entry.workload.dynamic_sizes for entry in entries for _ in self.models]
        for entry in entries:
            if devices[0].kind in entry.devices:
                if entry.tensors:
                    self._given.setdefault(entry.workload.ranged().key, entry)
                self._calls[entry.workload.ranged().key] += entry.calls
        for entry in entries:
            for device in self.models:
                self.results.append(_at(self._sizes[len(self.results)], _guarded(self._plan, entry, device)))

    def _plan(self, entry: Entry, device: Device) -> TuningResult:
        if reason := reason_to_skip(entry, device):
            return TuningResult(entry.op.name, entry.id, "skipped", reason=reason, device=device.name)
        if (given := self._given.get(entry.workload.ranged().key)) and given.tensors:
            if entry.tensors and entry.tensors.digest != given.tensors.digest:
                reason = f"a workload has one winner, and this one is tuned on the other tensors of {given.id}"
                return TuningResult(entry.op.name, entry.id, "skipped", reason=reason, device=device.name)
            entry = replace(given, id=entry.id)
        if entry.workload.dynamic:
            entry = replace(entry, workload=Winners(self.cache_dir).stored_as(entry.workload, device))
        key, search = (device.name, entry.workload.key), _search_of(entry, device)
        if key in self._entries:
            result = replace(self._latest[key], id=entry.id)
        elif self._is_large and entry.workload.key not in self._stored_keys(device.name, entry.workload.op):
            result = TuningResult(entry.op.name, entry.id, "planned", device=device.name)
        else:
            result = self._open(entry, device)
        if key not in self._entries:
            self._entries[key], self._latest[key] = (entry, device), result
            self._equals.setdefault(search, []).append(key)
        self._places.setdefault(key, []).append(len(self.results))
        return result

    def _stored_keys(self, model: str, op: str) -> set[str]:
        if (model, op) not in self._stored:
            winners = Winners(self.cache_dir)
            places = (folder / model / op for folder in (winners.folder, *winners.shipped_folders(op)))
            self._stored[model, op] = {first_of(path).stem for place in places for path in place.glob("*.json")}
        return self._stored[model, op]

    def _open(self, entry: Entry, device: Device) -> TuningResult:
        entry = replace(entry, calls=self._calls[entry.workload.ranged().key])
        study = Study(Target(entry, device, self.cache_dir, self.options.model_copy(update=entry.tuning)))
        result = study.cached() or replace(study.result("planned"), config=study.target.default)
        self._studies[study.target.key] = study
        return result

    @cached_property
    def studies(self) -> dict[Key, Study]:
        """In the manifest's order."""
        for key, (entry, device) in self._entries.items():
            if key not in self._studies:
                self._record(key, _guarded(self._open, entry, device))
        return {key: self._studies[key] for key in self._entries if key in self._studies}

    def execute(
        self,
        executor: Executor,
        started: float,
        show_progress: bool,
        storage: SharedStorage | None = None,
        share: float | None = None,
    ) -> None:
        """With a `share` of the time limit, the run is part of a larger one, which hands out any time that is left."""
        for keys in self._equals.values():
            if len(equals := [self.studies[key] for key in keys if key in self.studies]) > 1:
                self._share_search(equals)
        studies = to_do = [each for each in self.studies.values() if self._result_of(each).status == "planned"]
        if to_do:
            require_writable(self.cache_dir)
        deadline = started + (self.options.time_limit or math.inf)
        unshared = {key: study.target for key, study in self.studies.items()}

        def on_result(study: Study, result: TuningResult) -> None:
            self._record(study.target.key, _after(self._result_of(study), result))
            progress.finish(result)
            if storage:
                storage.exchange(unshared.pop(study.target.key, study.target), takes=False)

        try:
            while studies:
                trials = max(study.target.options.trials for study in studies)
                with Progress(len(studies), trials, deadline, show_progress, len(self.models) > 1) as progress:
                    Scheduler(executor, deadline, progress, on_result, storage, 1.0 if share is None else share).run(
                        studies
                    )
                has_time = share is None and deadline - time.monotonic() > _LEAST_ROUND_SECONDS
                studies = self._cut_short(studies) if has_time else []
        finally:
            if to_do:
                forget_plans()
            for study in to_do:
                if self._result_of(study).status == "planned":
                    reason = "interrupted; its trials are kept for the next run"
                    self._record(study.target.key, study.result("skipped", reason=reason))
        if storage:
            for target in unshared.values():
                storage.exchange(target, takes=False)

    def _share_search(self, equals: Sequence[Study]) -> None:
        """The first is searched. All have the calls of all, so that a time limit keeps them together."""
        leader, *followers = equals
        calls = sum(self._calls[study.target.workload.ranged().key] for study in equals)
        for study in equals:
            study.target.entry = replace(study.target.entry, calls=calls)
        for study in followers:
            study.target.leader = leader.target
            if study.incumbent and study.incumbent.search.get("stop") == SHARED:
                study.target.follow_leader()
                study.read_history()
                if self._result_of(leader).status == "planned" or not study.cached():
                    self._record(study.target.key, study.result("planned"))

    def _cut_short(self, studies: Sequence[Study]) -> list[Study]:
        """Those that used up their share of the time go on with what the others have left."""
        if not any(study.new_trials for study in studies):
            return []
        reopened = []
        for target in (study.target for study in studies if self._result_of(study).status == "tuned"):
            target.options = target.options.model_copy(update={"force": False})
            if (winner := target.current_winner()) and winner.search.get("stop") == OUT_OF_TIME:
                reopened.append(Study(target))
        leaders = {study.target for study in reopened}
        reopened += [
            Study(study.target) for study in studies if study.target.leader in leaders and study.target not in leaders
        ]
        self.studies.update({study.target.key: study for study in reopened})
        return reopened

    def _result_of(self, study: Study) -> TuningResult:
        return self._latest[study.target.key]

    def _record(self, key: Key, result: TuningResult) -> None:
        first, *others = self._places[key]
        self._latest[key], self.results[first] = result, _at(self._sizes[first], result)
        for place in others:
            status = "cached" if result.status == "tuned" else result.status
            repeated = replace(result, id=self.results[place].id, status=status, trials_run=0, failures={})
            self.results[place] = _at(self._sizes[place], repeated)

    def export_studies(self, path: Path) -> None:
        """Write each workload's study to an SQLite file, for optuna-dashboard."""
        for study in self.studies.values():
            name = f"{study.target.op.name}/{study.target.entry.id}/{study.target.device.name}"
            export_study(study.target.space, study.observations(), f"sqlite:///{path.absolute()}", name)


def _at(sizes: Mapping[str, int], result: TuningResult) -> TuningResult:
    """For a row with these dynamic sizes. Its winner's times are not its own if they were taken at others."""
    if result.sizes in (None, sizes):
        return result
    timed = ", ".join(f"{name}={size}" for name, size in (result.sizes or {}).items())
    reason = f"its range of sizes has one winner, which was timed at {timed}; `autotune bench` times this row"
    return replace(result, time_us=None, interval_us=None, torch_us=None, default_us=None, reason=reason)


def _search_of(entry: Entry, device: Device) -> str:
    if entry.op.same_as is None or entry.tensors or entry.workload.dynamic:
        return f"{device.name} {entry.workload.key}"
    return digest([device.name, entry.op.plainest(entry.workload).key, entry.overrides, entry.inputs, entry.tuning])


def _guarded(plan: Callable[[Entry, Device], TuningResult], entry: Entry, device: Device) -> TuningResult:
    try:
        return plan(entry, device)
    except ManifestError:  # in a search-space file, which is bad input
        raise
    except Exception as error:  # from the op's own callbacks
        reason = f"{type(error).__name__}: {error}"
        return TuningResult(entry.op.name, entry.id, "failed", reason=reason, device=device.name)


def _after(earlier: TuningResult, later: TuningResult) -> TuningResult:
    """A workload's result over two rounds of one run."""
    if earlier.status == "planned":
        return later
    failures = dict(Counter(earlier.failures) + Counter(later.failures))
    kept = earlier if later.status in ("skipped", "cached") else later
    return replace(kept, trials_run=earlier.trials_run + later.trials_run, failures=failures)
