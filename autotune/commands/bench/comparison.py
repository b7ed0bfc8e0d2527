"""`--compare`: which workloads have become slower than two runs differ by chance."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ...core.errors import ArgumentError
from ...core.text import printable
from .document import Document, read_document
from .results import BenchResult


@dataclass(frozen=True)
class _Noise:
    """Between two processes. A run's own interval misses it: clocks and the placing of memory hold for a whole run."""

    share: float
    microseconds: float
    most_drift: float  # beyond this, slower peers excuse no more: such a run cannot show that nothing is slower


# On an H100, a 2 to 3 µs kernel has moved by 0.35 µs from one process to the next.
_NOISE = {"cuda": _Noise(0.05, 0.4, 1.1), "cpu": _Noise(0.15, 2.0, 1.5)}


@dataclass(frozen=True)
class Change:
    """`verdict` is `same`, `faster`, `slower`, `new`, `lost` (it was measured, and now cannot be) or `absent`."""

    op: str
    id: str
    verdict: str
    old_us: float | None = None
    time_us: float | None = None
    limit_us: float | None = None  # the longest time that would still be noise
    peer_drift: float | None = None  # the time of the baseline that moved least, over its old time
    config_changed: bool = False

    @property
    def fails(self) -> bool:
        return self.verdict in ("slower", "lost")


def read_comparable(path: Path, planned: Document) -> Document:
    """Before any work, since a comparison of nothing would pass."""
    old = read_document(path)
    if old.device.name != planned.device.name:
        raise ArgumentError(f"{path} was measured on {old.hardware}, and this is {planned.hardware}")
    if not any(old.counterparts(planned.results)):
        raise ArgumentError(f"{path} has none of the selected workloads, so there is nothing to compare")
    return old


def compare(old: Document, new: Document) -> list[Change]:
    noise = _NOISE[new.device.kind]
    same_peers = all(old.versions.get(name) == new.versions.get(name) for name in ("torch", "cuda"))
    pairs = list(zip(old.counterparts(new.results), new.results, strict=True))
    changes = []
    for before, now in pairs:
        if before and now.time_us:
            changes.append(_change(before, now, noise, same_peers))
        elif before:
            changes.append(Change(now.op, now.id, "absent" if now.reason == "interrupted" else "lost", before.time_us))
        elif now.time_us:
            changes.append(Change(now.op, now.id, "new", time_us=now.time_us))
    met = {id(before) for before, _ in pairs}
    absent = [row for row in old.results if row.status == "measured" and id(row) not in met]
    return changes + [Change(row.op, row.id, "absent", row.time_us) for row in absent]


def slower_rows(old: Document, new: Document) -> set[tuple[str, str]]:
    return {(change.op, change.id) for change in compare(old, new) if change.verdict == "slower"}


def _change(before: BenchResult, now: BenchResult, noise: _Noise, same_peers: bool) -> Change:
    old_us, new_us = before.time_us or 0.0, now.time_us or 0.0
    peers = ((before.torch_us, now.torch_us), (before.compile_us, now.compile_us))
    drifts = [new / old for old, new in peers if old and new and same_peers]
    # The one that moved least, so that one baseline's bad luck hides nothing.
    drift = min(drifts, key=lambda each: abs(each - 1), default=None)
    margin = 1 + noise.share + _uncertainty(before) + _uncertainty(now)
    slower_machine = min(max(drift or 1, 1), noise.most_drift)
    faster_machine = max(min(drift or 1, 1), 1 / noise.most_drift)
    limit_us = old_us * slower_machine * margin + noise.microseconds
    faster = new_us * margin + noise.microseconds < old_us * faster_machine
    verdict = "slower" if new_us > limit_us else "faster" if faster else "same"
    drift = drift and round(drift, 3)
    return Change(now.op, now.id, verdict, old_us, new_us, round(limit_us, 4), drift, before.config != now.config)


def _uncertainty(result: BenchResult) -> float:
    """Half of the confidence interval, as a share of the time."""
    low, high = result.interval_us or (0, 0)
    return abs(high - low) / (high + low) if high else 0.0


def describe_changes(changes: list[Change]) -> list[str]:
    verdicts = [change.verdict for change in changes]
    counts = ", ".join(
        f"{verdicts.count(verdict)} {text}"
        for verdict, text in (
            ("slower", "slower"),
            ("lost", "no longer measured"),
            ("faster", "faster"),
            ("same", "within noise"),
            ("new", "new"),
            ("absent", "not in this run"),
        )
        if verdict in verdicts
    )
    lines = [f"Against the earlier run: {counts}."]
    for change in changes:
        name = f"{change.verdict}: {change.op} {printable(change.id)}"
        if change.verdict == "lost":
            lines.append(f"{name} took {change.old_us:.2f} µs, and was not measured now")
        elif change.verdict in ("slower", "faster"):
            limit = f"; noise explains up to {change.limit_us:.2f} µs" if change.fails else ""
            peers = f"; PyTorch took {change.peer_drift:.2f} times its old time" if change.peer_drift else ""
            config = " with another config" if change.config_changed else ""
            lines.append(f"{name} went from {change.old_us:.2f} to {change.time_us:.2f} µs{config}{limit}{peers}")
    return lines
