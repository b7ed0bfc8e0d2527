"""Divides a time limit among workloads by what each costs its program: its calls times the time of one."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from .contest import Contest

# Bytes and flops per microsecond. They only rank workloads until these are measured, so rough figures do.
_RATES = {"cuda": (2e6, 2e8), "cpu": (2e4, 1e5)}
_LAUNCH_US = 2.0


class TimeShares:
    def __init__(self, contests: Sequence[Contest]) -> None:
        self._estimates = {contest: _estimate_us(contest) for contest in contests}

    def weights(self) -> dict[Contest, float]:
        """An op's measured workloads correct the estimates of its others."""
        measured = {contest: time for contest in self._estimates if (time := _measured_us(contest))}
        ratios: dict[str, list[float]] = {}
        for contest, time in measured.items():
            ratios.setdefault(contest.op.name, []).append(time / self._estimates[contest])
        corrections = {op: statistics.median(values) for op, values in ratios.items()}
        return {
            contest: contest.entry.calls * measured.get(contest, estimate * corrections.get(contest.op.name, 1))
            for contest, estimate in self._estimates.items()
        }

    def heaviest_first(self) -> list[Contest]:
        weights = self.weights()
        return sorted(weights, key=lambda contest: -weights[contest])

    def among(self, unfinished: Sequence[Contest], width: int) -> dict[Contest, float]:
        """The part of the time left that each may use, when `width` of them are under way at once."""
        weights = self.weights()
        total = sum(weights[contest] for contest in unfinished)
        return {contest: min(width * weights[contest] / total, 1) if total else 1 for contest in unfinished}


def _measured_us(contest: Contest) -> float | None:
    return contest.best_us or (contest.incumbent.time_us if contest.incumbent else None)


def _estimate_us(contest: Contest) -> float:
    try:
        amounts = contest.op.traffic(contest.workload)[:2]
        rates = _RATES[contest.device.kind]
        return _LAUNCH_US + max(amount / rate for amount, rate in zip(amounts, rates, strict=True))
    except Exception:  # from the op's own `cost`; the worker meets it too, and fails this one workload
        return _LAUNCH_US
