"""The results of tuning, as a table or as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from ..commands.bench.text import describe_config, printable
from ..core.device import Device
from ..core.versions import all_versions
from .results import Result, TuningResult

_MOST_DRAWN_ROWS = 200  # Rich folds cells to the terminal's width, but takes about a millisecond for each row
_NUMERIC = ("trials", "µs", "torch µs", "speed-up")


def print_json(results: Sequence[TuningResult], models: Sequence[Device]) -> None:
    document = {
        "device": models[0].to_json(),
        "devices": {device.name: device.to_json() for device in models},
        "versions": all_versions(),
        "workloads": list(map(vars, results)),
    }
    print(json.dumps(document, indent=2))


def print_tables(results: Sequence[TuningResult], models: Sequence[Device]) -> None:
    for device in models:
        _print_table([result for result in results if result.device == device.name], device)


def _print_table(results: Sequence[Result], device: Device) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240
    rows = [_cells(result) for result in results]
    columns = [
        name for name in rows[0] if any(row[name] for row in rows) and (name != "config" or console.width >= 140)
    ]
    title = f"{device.model}, {device.units} {'multiprocessors' if device.kind == 'cuda' else 'threads'}"
    if len(rows) <= _MOST_DRAWN_ROWS:
        console.print(_drawn(title, columns, rows))
    else:
        print(title, "", *_padded(columns, rows), "", sep="\n")
    for result in results:
        name = f"{result.op} {printable(result.id)}"
        if result.reason:
            print(f"{name} {result.status}: {result.reason}")
        elif result.status in ("tuned", "cached") and result.torch_us and result.torch_us < (result.time_us or 0):
            print(f"{name}: PyTorch is faster, and serves it unless allow_torch is off")


def _number(value: float | None, suffix: str = "") -> str:
    return "" if value is None else f"{value:,.{2 if value < 100 else 0}f}{suffix}"


def _cells(result: Result) -> dict[str, str]:
    failed = sum(result.failures.values())
    return {
        "op": result.op,
        "workload": printable(result.id),
        "status": result.status,
        "trials": f"{result.trials_run}" + (f" ({failed} failed)" if failed else ""),
        "µs": _number(result.time_us),
        "torch µs": _number(result.torch_us),
        "speed-up": _number(result.torch_us / result.time_us if result.torch_us and result.time_us else None, "x"),
        "config": describe_config(result.config),
    }


def _drawn(title: str, columns: list[str], rows: list[dict[str, str]]) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="right" if name in _NUMERIC else "left", overflow="fold")
    for row in rows:
        table.add_row(*(row[name] for name in columns))
    return table


def _padded(columns: list[str], rows: list[dict[str, str]]) -> list[str]:
    padded = []
    for name in columns:
        cells = [name, *(row[name] for row in rows)]
        widths = list(map(cell_len, cells))
        widest = max(widths)
        gaps = (" " * (widest - width) for width in widths)
        padded.append([gap + cell if name in _NUMERIC else cell + gap for cell, gap in zip(cells, gaps, strict=True)])
    return ["   ".join(line).rstrip() for line in zip(*padded, strict=True)]
