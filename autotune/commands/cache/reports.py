"""What the cache commands report, and how it is printed."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ...core.space import Config
from ...store.winners import first_of
from .inventory import Stored, name_of


@dataclass
class Report:
    """A winner, and what a command found or did. Times are in microseconds."""

    op: str
    id: str
    status: str
    device: str
    key: str
    shipped: bool
    reason: str | None = None
    config: Config | None = None
    time_us: float | None = None
    torch_us: float | None = None
    tuned_at: str | None = None
    built: bool | None = None  # from `list`: whether its binaries are in the cache
    measured_us: float | None = None  # from `verify`

    @classmethod
    def of(cls, stored: Stored, status: str, reason: str | None = None) -> Report:
        path, winner = first_of(stored.path), stored.winner
        report = cls(path.parent.name, path.stem, status, path.parent.parent.name, path.stem, stored.shipped, reason)
        if winner is not None:
            report.id, report.config, report.tuned_at = name_of(winner), winner.config, winner.tuned_at
            report.time_us, report.torch_us = winner.time_us, winner.torch_us
        return report


def listed(stored: Stored) -> Report:
    report = Report.of(stored, stored.status, stored.reason)
    if stored.runnable:
        # A processor of the same name may have other instructions, and then has binaries of its own.
        runnable = (stored.runnable.device.kind == "cpu" and stored.runnable.here()) or stored.runnable
        report.built = all(map(runnable.binary, runnable.configs))
    return report


def print_json(reports: Sequence[Report], **more: Any) -> None:
    print(json.dumps({"workloads": list(map(asdict, reports)), **more}, indent=2))


def print_table(reports: Sequence[Report]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240
    for device in dict.fromkeys(report.device for report in reports):
        rows = [_cells(report) for report in reports if report.device == device]
        columns = [
            name for name in rows[0] if any(row[name] for row in rows) and (name != "config" or console.width >= 140)
        ]
        table = Table(title=device, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        for name in columns:
            table.add_column(name, justify="right" if name.endswith("µs") else "left", overflow="fold")
        for row in rows:
            table.add_row(*(row[name] for name in columns))
        console.print(table)
    groups: dict[tuple[str, str, str], list[str]] = {}
    for report in reports:
        if report.reason:
            groups.setdefault((report.op, report.status, report.reason), []).append(report.id)
    for (op, status, reason), ids in groups.items():
        console.print(f"{op} {ids[0] if len(ids) == 1 else f'({len(ids)} winners)'} {status}: {reason}", soft_wrap=True)
    counts = Counter(report.status for report in reports)
    console.print(", ".join(f"{count} {status}" for status, count in counts.items()) or "no winners")


def _cells(report: Report) -> dict[str, str]:
    times = {"µs": report.time_us, "now µs": report.measured_us, "torch µs": report.torch_us}
    config = " ".join(f"{name}={value}" for name, value in (report.config or {}).items()).removeprefix("strategy=")
    return {
        "op": report.op,
        "workload": report.id,
        "status": report.status,
        "from": "shipped" * report.shipped,
        "built": {None: "", True: "yes", False: "no"}[report.built],
        **{name: "" if time is None else f"{time:,.2f}" for name, time in times.items()},
        "config": config,
    }
