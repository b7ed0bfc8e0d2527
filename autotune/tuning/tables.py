"""Results as a table or as JSON."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from ..device import Device
from ..versions import all_versions
from .results import BenchResult, Result


def geometric_means(results: Sequence[Result]) -> dict[str, float]:
    """Of each op's speed-ups."""
    speedups: dict[str, list[float]] = {}
    for result in results:
        if isinstance(result, BenchResult) and result.speedup:
            speedups.setdefault(result.op, []).append(result.speedup)
    return {op: round(statistics.geometric_mean(values), 3) for op, values in speedups.items()}


def print_json(results: Sequence[Result], device: Device) -> None:
    document = {"device": device.to_json(), "versions": all_versions(), "workloads": list(map(asdict, results))}
    means = geometric_means(results)
    print(json.dumps({**document, "geometric_means": means} if means else document, indent=2))


def _number(value: float | None, suffix: str = "") -> str:
    return "" if value is None else f"{value:,.{2 if value < 100 else 0}f}{suffix}"


def _cells(result: Result) -> dict[str, str]:
    config = " ".join(f"{name}={value}" for name, value in (result.config or {}).items()).removeprefix("strategy=")
    names = {"op": result.op, "workload": result.id}
    times = {"µs": _number(result.time_us), "torch µs": _number(result.torch_us)}
    if isinstance(result, BenchResult):
        status = result.source if result.status == "measured" else result.status
        times |= {"compile µs": _number(result.compile_us), "speed-up": _number(result.speedup, "x")}
        return {**names, "source": status or "", **times, "host µs": _number(result.host_us), "config": config}
    failed = sum(result.failures.values())
    trials = f"{result.trials_run}" + (f" ({failed} failed)" if failed else "")
    times["speed-up"] = _number(result.torch_us / result.time_us if result.torch_us and result.time_us else None, "x")
    return {**names, "status": result.status, "trials": trials, **times, "config": config}


def print_table(results: Sequence[Result], device: Device) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240
    rows = [_cells(result) for result in results]
    columns = [
        name for name in rows[0] if any(row[name] for row in rows) and (name != "config" or console.width >= 140)
    ]
    units = "multiprocessors" if device.kind == "cuda" else "threads"
    table = Table(
        title=f"{device.model}, {device.units} {units}", title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for name in columns:
        numeric = name.endswith("µs") or name in ("trials", "speed-up")
        table.add_column(name, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(row[name] for name in columns))
    console.print(table)
    for op, mean in geometric_means(results).items():
        console.print(f"{op}: a geometric mean of {mean:.2f}x the faster baseline")
    for result in results:
        if result.reason:
            console.print(f"{result.op} {result.id} {result.status}: {result.reason}", soft_wrap=True)
        elif result.status in ("tuned", "cached") and result.torch_us and result.torch_us < (result.time_us or 0):
            console.print(
                f"{result.op} {result.id}: PyTorch is faster, and serves it unless allow_torch is off", soft_wrap=True
            )
