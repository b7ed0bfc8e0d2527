"""Divides a time limit among workloads by what each costs its program: its calls times the time of one."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from .study import Study

# Bytes and flops per microsecond. They only rank workloads until these are measured, so rough figures do.
_RATES = {"cuda": (2e6, 2e8), "cpu": (2e4, 1e5)}
_LAUNCH_US = 2.0


class TimeShares:
    def __init__(self, studies: Sequence[Study]) -> None:
        self._estimates = {study: _estimate_us(study) for study in studies}

    def weights(self) -> dict[Study, float]:
        """An op's measured workloads correct the estimates of its others."""
        measured = {study: time for study in self._estimates if (time := _measured_us(study))}
        ratios: dict[str, list[float]] = {}
        for study, time in measured.items():
            ratios.setdefault(study.target.op.name, []).append(time / self._estimates[study])
        corrections = {op: statistics.median(values) for op, values in ratios.items()}
        return {
            study: study.target.entry.calls * measured.get(study, estimate * corrections.get(study.target.op.name, 1))
            for study, estimate in self._estimates.items()
        }

    def heaviest_first(self) -> list[Study]:
        weights = self.weights()
        return sorted(weights, key=lambda study: -weights[study])

    def among(self, unfinished: Sequence[Study], width: int) -> dict[Study, float]:
        """The part of the time left that each may use, when `width` of them are under way at once."""
        weights = self.weights()
        total = sum(weights[study] for study in unfinished)
        return {study: min(width * weights[study] / total, 1) if total else 1 for study in unfinished}


def _measured_us(study: Study) -> float | None:
    return study.best_us or (study.incumbent.time_us if study.incumbent else None)


def _estimate_us(study: Study) -> float:
    try:
        amounts = study.target.op.traffic(study.target.workload)[:2]
        rates = _RATES[study.target.device.kind]
        return _LAUNCH_US + max(amount / rate for amount, rate in zip(amounts, rates, strict=True))
    except Exception:  # from the op's own `cost`; the worker meets it too, and fails this one workload
        return _LAUNCH_US
