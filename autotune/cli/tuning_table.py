"""The results of tuning, as a table or as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ..checking.agreement import MATCHES
from ..core.device import Device
from ..core.text import describe_config, printable
from ..core.versions import all_versions
from ..tuning.results import Result, TuningResult
from .tables import print_rows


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
    rows = [_cells(result) for result in results]
    title = f"{device.model}, {device.units} {'multiprocessors' if device.kind == 'cuda' else 'threads'}"
    print_rows(title, rows)
    for result in results:
        name = f"{result.op} {printable(result.id)}"
        if result.reason:
            print(f"{name} {result.status}: {result.reason}")
        elif isinstance(result, TuningResult) and result.check not in (None, MATCHES):
            print(f"{name}: its winner {result.check}")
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
