"""`autotune cache build`: the binaries of stored winners, for a card that need not be present."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ...core.device import OLDEST_CAPABILITY, choose
from ...core.errors import ArgumentError
from ...store.winners import first_of
from ...workers.pool import Nurseries
from .builders import Builders
from .inventory import Runnable, Stored, stored_winners
from .reports import Report
from .selection import Selection


class Build:
    """`reports` is complete at any moment, so an interrupted run can still report."""

    def __init__(self, cache_dir: Path, selection: Selection, archs: Sequence[str]) -> None:
        self.cache_dir = cache_dir
        self.reports: list[Report] = []
        self._to_do: list[tuple[Runnable, Report]] = []
        winners = stored_winners(cache_dir, selection)
        served: set[tuple[str, ...]] = set()
        for stored in _for_archs(winners, archs) if archs else winners:
            place, runnable = first_of(stored.path).parts[-3:], stored.runnable
            # Unless asked for, shipped winners count only for the devices of this machine.
            if stored.shipped and (
                place in served or not (archs or selection.device or (runnable and runnable.here()))
            ):
                continue
            if runnable is None or stored.status != "current":
                self.reports.append(Report.of(stored, "skipped", stored.reason))
            elif (target := _target(runnable)) is None:
                self.reports.append(Report.of(stored, "skipped", "it is for another processor; build it there"))
            else:
                served.add(place)
                self.reports.append(Report.of(stored, "skipped", "interrupted"))
                self._to_do.append((target, self.reports[-1]))

    def execute(self, nurseries: Nurseries, jobs: int | None) -> None:
        builders = Builders(self.cache_dir, nurseries, jobs)
        needed = [builders.missing(runnable) for runnable, _ in self._to_do]
        try:
            builders.build([runnable for runnable, _ in self._to_do])
        finally:
            for (_, report), keys in zip(self._to_do, needed, strict=True):
                if cause := next(filter(None, map(builders.outcomes.get, keys)), None):
                    report.status, report.reason = "failed", cause
                elif keys.keys() <= builders.outcomes.keys():
                    report.status, report.reason = "built" if keys else "cached", None


def _target(runnable: Runnable) -> Runnable | None:
    """CPU kernels are built with -march=native, so one must never be stored under another instruction set's key."""
    if runnable.device.kind == "cuda":
        return runnable
    return runnable.here() or (runnable if runnable.device.arch == choose("cpu").arch else None)


def _for_archs(winners: Sequence[Stored], archs: Sequence[str]) -> list[Stored]:
    """A winner holds for the card that it was timed on, so an architecture selects winners and retargets none."""
    cards = {each: str(each.winner.device["arch"]) for each in winners if each.winner}
    cards = {each: arch for each, arch in cards.items() if arch.startswith("sm_")}
    wanted = {_capability(arch): arch for arch in archs}
    for capability, arch in wanted.items():
        if capability not in map(_capability, cards.values()):
            known = ", ".join(sorted(set(cards.values())))
            others = f"the selected winners are for {known}" if known else "no selected winner is for a card"
            raise ArgumentError(f"no winner is for {arch}: {others}; tune on such a card, and import its winners")
    return [each for each, arch in cards.items() if _capability(arch) in wanted]


def _capability(arch: str) -> tuple[int, int]:
    """`sm_90`, `sm_90a`, `90` and `9.0` all name one kind of card."""
    match = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)[af]?", arch.lower())
    if match is None:
        raise ArgumentError(f"unknown architecture {arch!r}; name a card's, such as sm_80 or sm_90a")
    if (capability := (int(match[1]), int(match[2]))) < OLDEST_CAPABILITY:
        raise ArgumentError(f"{arch} is too old: the CUDA back end needs sm_80 or later")
    return capability
