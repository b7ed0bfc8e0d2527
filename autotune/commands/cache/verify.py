"""`autotune cache verify`: checks winners on every case and times them again, in workers."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from ...core.device import choose
from ...manifest.imports import switches_for
from ...manifest.options import TuningOptions
from ...runtime.dispatch import forget_plans
from ...store.files import require_writable, write_json
from ...store.trials import VERDICTS, Trial, TrialLog
from ...store.winners import Winners
from ...timing.summary import Summary
from ...workers.builds import Outcome, build_all, first_failure
from ...workers.card import warn_if_busy
from ...workers.events import Lost, Timed, Tried
from ...workers.jobs.measure import time_finalists
from ...workers.pool import WorkerPool
from ...workers.sending import SentTask
from ..common import was_interrupted
from ..options import CacheOptions
from .drop_in import with_kernels
from .inventory import Stored, WinnerKernels, inspect, stored_winners, workload_lock
from .reports import CacheOutcome, Report
from .selection import opened

_SLOWER = 1.1  # between the near ends of the two confidence intervals


def verify(options: CacheOptions, pool: WorkerPool) -> CacheOutcome:
    folder, selection = opened(options)
    reports, to_do = [], []
    for stored in (with_kernels(each, folder) for each in stored_winners(folder, selection)):
        kernels = stored.kernels and stored.kernels.here()
        if kernels and options.device and options.device.startswith("cuda:"):
            kernels = replace(kernels, device=choose(options.device))
        if kernels and stored.winner and stored.winner.kept != "none":
            reports.append(Report.of(stored, "skipped", "it can be checked only on your own tensors"))
        elif kernels and stored.status == "current" and stored.reason:
            reports.append(Report.of(stored, "skipped", stored.reason))
        elif kernels:
            reports.append(Report.of(stored, "skipped", "interrupted"))
            to_do.append((stored, kernels, kernels.unbuilt(), reports[-1]))
        elif stored.shipped and not selection.device:
            continue
        elif stored.kernels:
            reports.append(Report.of(stored, "skipped", "this machine has no such device"))
        else:
            status = stored.status if stored.status in ("stale", "damaged") else "skipped"
            reports.append(Report.of(stored, status, stored.reason))

    def work() -> None:
        outcomes: dict[Hashable, Outcome] = {}
        if requests := [request for _, _, unbuilt, _ in to_do for request in unbuilt]:
            require_writable(folder)
        build_all(pool, requests, folder, outcomes, TuningOptions())
        for device in {kernels.device for _, kernels, _, _ in to_do}:
            warn_if_busy(device, workers=0)
        for stored, kernels, unbuilt, report in to_do:
            if cause := first_failure(unbuilt, outcomes):
                report.status, report.reason = "failed", f"building it: {cause.removeprefix('building it: ')}"
            else:
                _judge(stored, kernels, report, *_run(kernels, outcomes, pool))

    return CacheOutcome(reports, ("wrong", "stale", "damaged", "failed"), was_interrupted(work))


def _run(
    kernels: WinnerKernels, outcomes: dict[Hashable, Outcome], pool: WorkerPool
) -> tuple[Summary | None, dict[int | None, Trial]]:
    """The winner's time if all passed, and the failures by the index of their config; None is the workload."""
    task = kernels.task(TuningOptions().timeout)
    sent, candidates = SentTask.of(task, switches_for(task.op)), kernels.candidates(task, outcomes)
    summary: Summary | None = None
    failures: dict[int | None, Trial] = {}
    job = partial(time_finalists, sent=sent, candidates=candidates, logs=False)
    for event in pool.run(pool.runner(task.device), job):
        match event:
            case Tried(index, trial):
                failures[index] = trial
            case Timed(times):
                summary = times[0]
            case Lost(status, message, suspects):
                suspect = candidates[suspects[0] if suspects else 0]
                failures[next(iter(suspects), None)] = task.trial(suspect.config, suspect.binary, status, None, message)
    return summary, failures


def _judge(
    stored: Stored, kernels: WinnerKernels, report: Report, summary: Summary | None, failures: dict[int | None, Trial]
) -> None:
    assert stored.winner is not None
    trials = filter(None, map(failures.get, range(len(kernels.configs))))
    wrong = [trial for trial in trials if trial.status in VERDICTS]
    if wrong:
        whose = "" if wrong[0].config == stored.winner.config else "its runner-up: "
        report.status, report.reason = "wrong", f"{whose}{wrong[0].message}"
        try:
            report.reason += f"; {_withdraw(stored, kernels, wrong[0])}"
        except OSError as error:
            report.reason += f"; it is still served, since the cache cannot be written: {error.strerror}"
    elif failures or summary is None:
        report.status, report.reason = "failed", "; ".join(trial.message for trial in failures.values())
    else:
        report.status, report.reason, report.measured_us = "ok", None, summary.time_us
        if stored.status == "stale":
            report.status, report.reason = "stale", stored.reason
        elif not stored.winner.given and summary.interval_us[0] > _SLOWER * stored.winner.interval_us[1]:
            report.status = "slower"
            report.reason = f"it takes {summary.time_us / stored.winner.time_us:.2f} times its stored time"


def _withdraw(stored: Stored, kernels: WinnerKernels, trial: Trial) -> str:
    """Stop a wrong config from being served, and say what was done."""
    winner, winners = stored.winner, Winners(kernels.binaries.cache_dir)
    assert winner is not None
    own = winners.path(kernels.workload, kernels.device)
    with workload_lock(winners.cache_dir, own):
        if inspect(stored.path, kernels.binaries).winner != winner:
            return "a tuner has replaced it since"
        log = TrialLog(winners.cache_dir, kernels.device.name, kernels.op.name, own.stem)
        log.append(trial)  # so that the next search passes it over
        rejected = winners.reject(winner)
        if trial.config != winner.config and not (stored.shipped and own.exists()):
            finalists = [each for each in winner.finalists if each["config"] != trial.config]
            write_json(own if stored.shipped else stored.path, replace(winner, finalists=finalists).to_json())
            return "it is struck from the finalists"
    forget_plans()
    return f"it is no longer served, and is kept as {rejected.name}"
