"""What a cache command found or did, as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..commands.cache.reports import Report
from ..core.text import describe_config, printable
from .tables import console, print_rows


def print_table(reports: Sequence[Report]) -> None:
    out = console()
    for device in dict.fromkeys(report.device for report in reports):
        print_rows(device, [_cells(report) for report in reports if report.device == device])
    groups: dict[tuple[str, str, str], list[str]] = {}
    for report in reports:
        if report.reason:
            groups.setdefault((report.op, report.status, report.reason), []).append(printable(report.id))
    for (op, status, reason), ids in groups.items():
        out.print(f"{op} {ids[0] if len(ids) == 1 else f'({len(ids)} winners)'} {status}: {reason}", soft_wrap=True)
    counts = Counter(report.status for report in reports)
    out.print(", ".join(f"{count} {status}" for status, count in counts.items()) or "no winners")


def _cells(report: Report) -> dict[str, str]:
    times = {"µs": report.time_us, "now µs": report.measured_us, "torch µs": report.torch_us}
    return {
        "op": report.op,
        "workload": printable(report.id),
        "status": report.status,
        "from": "shipped" * report.shipped,
        "built": {None: "", True: "yes", False: "no"}[report.built],
        **{name: "" if time is None else f"{time:,.2f}" for name, time in times.items()},
        "config": describe_config(report.config),
    }
