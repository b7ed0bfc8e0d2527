"""A tuning run over a list of entries."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ..backends import BACKENDS
from ..device import Device
from ..errors import CompilerMissingError, ManifestError
from ..manifest.loading import Entry
from ..manifest.sources import LARGE_RUN
from ..runtime.dispatch import forget_plans
from ..search import export_study
from ..store.files import require_writable
from ..store.winners import Winners
from ..workers.pool import Nurseries
from ..workload import Workload
from .contest import OUT_OF_TIME, Contest
from .options import Options
from .priors import Experience
from .progress import Progress
from .results import Result
from .scheduler import Scheduler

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
    """`results` is complete at any moment, so an interrupted run can still report."""

    def __init__(self, entries: Sequence[Entry], device: Device, cache_dir: Path, options: Options) -> None:
        self.device, self.cache_dir, self.options = device, cache_dir, options
        self.results: list[Result] = []
        self._entries: dict[str, Entry] = {}  # equal workloads are tuned once
        self._places: dict[str, list[int]] = {}
        self._contests: dict[str, Contest] = {}
        self._is_large = len(entries) > LARGE_RUN
        self._stored: dict[str, set[str]] = {}
        self._calls: Counter[str] = Counter()
        for entry in entries:
            if device.kind in entry.devices:
                self._calls[entry.workload.key] += entry.calls
        for entry in entries:
            self.results.append(_guarded(self._plan, entry))

    def _plan(self, entry: Entry) -> Result:
        if reason := reason_to_skip(entry, self.device):
            return Result(entry.op.name, entry.id, "skipped", reason=reason)
        key = entry.workload.key
        if key in self._entries:
            result = replace(self.results[self._places[key][0]], id=entry.id)
        elif self._is_large and key not in self._stored_keys(entry.workload):
            result = Result(entry.op.name, entry.id, "planned")
        else:
            result = self._open(entry)
        self._entries.setdefault(key, entry)
        self._places.setdefault(key, []).append(len(self.results))
        return result

    def _stored_keys(self, workload: Workload) -> set[str]:
        if workload.op not in self._stored:
            places = (folder / self.device.name / workload.op for folder in Winners(self.cache_dir).folders)
            self._stored[workload.op] = {path.stem for place in places for path in place.glob("*.json")}
        return self._stored[workload.op]

    def _open(self, entry: Entry) -> Result:
        key, options = entry.workload.key, replace(self.options, **entry.tuning)
        contest = Contest(replace(entry, calls=self._calls[key]), self.device, self.cache_dir, options)
        result = contest.cached() or Result(entry.op.name, entry.id, "planned", config=contest.default)
        self._contests[key] = contest
        return result

    @cached_property
    def contests(self) -> dict[str, Contest]:
        """By workload key, in the manifest's order."""
        for key, entry in self._entries.items():
            if key not in self._contests:
                self._record(key, _guarded(self._open, entry))
        return {key: self._contests[key] for key in self._entries if key in self._contests}

    def execute(self, nurseries: Nurseries, started: float, show_progress: bool) -> None:
        to_do = [contest for contest in self.contests.values() if self._result_of(contest).status == "planned"]
        if not to_do:
            return
        require_writable(self.cache_dir)
        try:
            BACKENDS[self.device.kind].require_compiler()
        except CompilerMissingError as error:
            for contest in to_do:
                self._record(contest.workload.key, contest.ended("failed", str(error)))
            return
        nurseries.for_building(), nurseries.for_running(self.device.kind)
        deadline = started + (self.options.time_limit or math.inf)
        contests = to_do
        try:
            while contests:
                self._search(contests, nurseries, deadline, show_progress)
                contests = self._cut_short(contests) if deadline - time.monotonic() > _LEAST_ROUND_SECONDS else []
        finally:
            forget_plans()
            for contest in to_do:
                if self._result_of(contest).status == "planned":
                    reason = "interrupted; its trials are kept for the next run"
                    self._record(contest.workload.key, contest.ended("skipped", reason))

    def _search(self, contests: Sequence[Contest], nurseries: Nurseries, deadline: float, show_progress: bool) -> None:
        experience = Experience(self.cache_dir, self.device)
        trials = max(contest.options.trials for contest in contests)
        with Progress(len(contests), trials, deadline, show_progress) as progress:

            def on_result(contest: Contest, result: Result) -> None:
                self._record(contest.workload.key, _after(self._result_of(contest), result))
                progress.finish(result)

            Scheduler(self.device, self.options, nurseries, experience, progress, deadline).run(contests, on_result)

    def _cut_short(self, contests: Sequence[Contest]) -> list[Contest]:
        """Those that used up their share of the time go on with what the others have left."""
        if not any(contest.new_trials for contest in contests):
            return []
        reopened = []
        for contest in contests:
            if self._result_of(contest).status == "tuned":
                again = Contest(contest.entry, self.device, self.cache_dir, replace(contest.options, force=False))
                if again.cached() is None and again.incumbent and again.incumbent.search.get("stop") == OUT_OF_TIME:
                    self.contests[contest.workload.key] = again
                    reopened.append(again)
        return reopened

    def _result_of(self, contest: Contest) -> Result:
        return self.results[self._places[contest.workload.key][0]]

    def _record(self, key: str, result: Result) -> None:
        first, *others = self._places[key]
        self.results[first] = result
        for place in others:
            status = "cached" if result.status == "tuned" else result.status
            self.results[place] = replace(result, id=self.results[place].id, status=status, trials_run=0, failures={})

    def export_studies(self, path: Path) -> None:
        """Write each workload's study to an SQLite file, for optuna-dashboard."""
        for contest in self.contests.values():
            name = f"{contest.op.name}/{contest.entry.id}/{self.device.name}"
            export_study(contest.space, contest.observations(), f"sqlite:///{path.absolute()}", name)


def _guarded(plan: Callable[[Entry], Result], entry: Entry) -> Result:
    try:
        return plan(entry)
    except ManifestError:  # in a search-space file, which is bad input
        raise
    except Exception as error:  # from the op's own callbacks
        return Result(entry.op.name, entry.id, "failed", reason=f"{type(error).__name__}: {error}")


def _after(earlier: Result, later: Result) -> Result:
    """A workload's result over two rounds of one run."""
    if earlier.status == "planned":
        return later
    failures = dict(Counter(earlier.failures) + Counter(later.failures))
    kept = earlier if later.status in ("skipped", "cached") else later
    return replace(kept, trials_run=earlier.trials_run + later.trials_run, failures=failures)
