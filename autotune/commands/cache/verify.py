"""`autotune cache verify`: checks winners on every case and times them again, in workers."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...core.device import choose
from ...core.errors import warn_once
from ...runtime.dispatch import forget_plans
from ...store.files import write_json
from ...store.trials import UNTRACED, VERDICTS, Trial
from ...store.winners import Winners
from ...timing.summary import Summary
from ...workers.card import warn_if_busy
from ...workers.pool import Nurseries, Worker
from .builders import Builders
from .inventory import Runnable, Stored, inspect, stored_winners, workload_lock
from .reports import Report
from .selection import Selection

_SLOWER = 1.1  # between the near ends of the two confidence intervals


class Verification:
    """`reports` is complete at any moment, so an interrupted run can still report."""

    def __init__(self, cache_dir: Path, selection: Selection, device_name: str | None) -> None:
        self.cache_dir = cache_dir
        self.reports: list[Report] = []
        self._to_do: list[tuple[Stored, Runnable, Report]] = []
        self._workers: dict[tuple[str, int], Worker] = {}
        for stored in stored_winners(cache_dir, selection):
            runnable = stored.runnable and stored.runnable.here()
            if runnable and device_name and device_name.startswith("cuda:"):
                runnable = runnable.on(choose(device_name))
            if runnable:
                self.reports.append(Report.of(stored, "skipped", "interrupted"))
                self._to_do.append((stored, runnable, self.reports[-1]))
            elif stored.shipped and not selection.device:
                continue
            elif stored.runnable:
                self.reports.append(Report.of(stored, "skipped", "this machine has no such device"))
            else:
                status = stored.status if stored.status in ("stale", "damaged") else "skipped"
                self.reports.append(Report.of(stored, status, stored.reason))

    def execute(self, nurseries: Nurseries) -> None:
        builders = Builders(self.cache_dir, nurseries)
        builders.build([runnable for _, runnable, _ in self._to_do])
        for device in {runnable.device for _, runnable, _ in self._to_do}:
            warn_if_busy(device, workers=0)
        for stored, runnable, report in self._to_do:
            if cause := next(filter(None, map(builders.outcomes.get, builders.missing(runnable))), None):
                report.status, report.reason = "failed", f"building it: {cause}"
            else:
                self._judge(stored, runnable, report, *self._run(runnable, nurseries))

    def _run(self, runnable: Runnable, nurseries: Nurseries) -> tuple[Summary | None, dict[int | None, Trial]]:
        """The winner's time if all passed, and the failures by the index of their config; None is the workload."""
        place, task = (runnable.device.kind, runnable.device.index), runnable.task()
        if place not in self._workers or not self._workers[place].usable():
            self._workers[place] = nurseries.for_running(runnable.device.kind).fork()
        worker, summary = self._workers[place], None
        failures: dict[int | None, Trial] = {}
        worker.start("verify", task=task, configs=runnable.configs)
        for kind, content in worker.follow():
            if kind == "warning":
                warn_once(content)
            elif kind == "trial":
                failures[content[0]] = content[1]
            elif kind == "finals":
                summary = content[0]
            elif kind == "lost":
                index = next(iter(worker.blamed), None)
                config = runnable.configs[index or 0]
                failures[index] = task.trial(
                    config, runnable.binary(config) or UNTRACED, content[0], message=content[1]
                )
        return summary, failures

    def _judge(
        self,
        stored: Stored,
        runnable: Runnable,
        report: Report,
        summary: Summary | None,
        failures: dict[int | None, Trial],
    ) -> None:
        assert stored.winner is not None
        wrong = [trial for index in (0, 1) if (trial := failures.get(index)) and trial.status in VERDICTS]
        if wrong:
            whose = "" if wrong[0].config == stored.winner.config else "its runner-up: "
            report.status, report.reason = "wrong", f"{whose}{wrong[0].message}"
            try:
                report.reason += f"; {self._withdraw(stored, runnable, wrong[0])}"
            except OSError as error:
                report.reason += f"; it is still served, since the cache cannot be written: {error.strerror}"
        elif failures or summary is None:
            report.status, report.reason = "failed", "; ".join(trial.message for trial in failures.values())
        else:
            report.status, report.reason, report.measured_us = "ok", None, summary.time_us
            if stored.status == "stale":
                report.status, report.reason = "stale", stored.reason
            elif summary.interval_us[0] > _SLOWER * stored.winner.interval_us[1]:
                report.status = "slower"
                report.reason = f"it takes {summary.time_us / stored.winner.time_us:.2f} times its stored time"

    def _withdraw(self, stored: Stored, runnable: Runnable, trial: Trial) -> str:
        """Stop a wrong config from being served, and say what was done."""
        winner, winners = stored.winner, Winners(self.cache_dir)
        assert winner is not None
        own = winners.path(runnable.workload, runnable.device)
        with workload_lock(self.cache_dir, own):
            if inspect(stored.path, runnable.binaries).winner != winner:
                return "a tuner has replaced it since"
            runnable.task().log.append(trial)  # so that the next search passes it over
            rejected = winners.reject(winner)
            if trial.config != winner.config and not (stored.shipped and own.exists()):
                finalists = [each for each in winner.finalists if each["config"] != trial.config]
                write_json(own if stored.shipped else stored.path, replace(winner, finalists=finalists).to_json())
                return "it is struck from the finalists"
        forget_plans()
        return f"it is no longer served, and is kept as {rejected.name}"
