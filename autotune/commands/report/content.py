"""The report's content as JSON, which the page's script draws."""

from __future__ import annotations

import base64
import math
import zlib
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.errors import warn_once
from ...core.text import describe_config, printable
from ...definition import registry
from ...manifest.rows import workloads_of
from ...store.winners import Winner
from ..bench.results import BenchResult
from . import history
from .records import Record, Section


def describe_section(section: Section, cache_dir: Path) -> dict[str, Any]:
    bench = section.bench
    winners = [each.stored.winner for each in section.records if each.stored and each.stored.winner]
    latest = max(winners, key=lambda winner: winner.tuned_at, default=None)
    versions = bench.versions if bench else latest.versions if latest else {}
    workloads, seen = [], Counter[tuple[str, str]]()
    for record in section.records:
        try:
            workload = _describe(record, cache_dir)
        except (LookupError, TypeError, ValueError, AttributeError):
            warn_once(f"ignoring {record.stored and record.stored.path}: a part of it is missing or wrong")
            continue
        seen[record.op, record.id] += 1
        if (count := seen[record.op, record.id]) > 1:  # a chart would draw them as one
            workload["id"] += f" ({count})"
        workloads.append(workload)
    return {
        "hardware": section.hardware,
        "software": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        "cpu": not section.name.endswith("sm"),
        "benchmarked": bench is not None,
        "ceilings": bench and bench.ceilings and asdict(bench.ceilings),
        "workloads": workloads,
    }


def _describe(record: Record, cache_dir: Path) -> dict[str, Any]:
    stored, row = record.stored, record.measured
    winner = stored.winner if stored else None
    trials = history.read_trials(record.log, winner) if record.log else []
    timed = row or winner  # never a mixture, since times compare only within one run
    size, flops = _traffic(winner, row)
    notes = [stored.reason] if stored and stored.reason else []
    if row and row.config != (winner and winner.config):
        notes.append(f"the benchmark ran {describe_config(row.config) or 'its only config'}, which is no stored winner")
    return {
        "op": printable(record.op),
        "id": printable(record.id),
        "key": record.key,
        "status": stored.status if stored else "untuned",
        "notes": notes,
        "time": _positive(timed and timed.time_us),
        "interval": timed and timed.interval_us and [_positive(each) for each in timed.interval_us[:2]],
        "peers": {
            "eager": _positive(timed and timed.torch_us),
            "compile": _positive(row and row.compile_us),
            "default": _positive(timed and timed.default_us),
        },
        "bytes": _positive(size),
        "flops": _positive(flops),
        "trials": len(trials),
        "progress": history.progress(trials),
        "knobs": history.knobs(trials, winner),
        "failures": history.failures(trials),
        "winner": winner and _describe_winner(winner) | _source(record),
    }


def _positive(value: Any) -> float | None:
    return float(value) if value and 0 < value < math.inf else None


def _traffic(winner: Winner | None, row: BenchResult | None) -> tuple[float, float]:
    if row and row.time_us and row.sol_gbps:
        return row.sol_gbps * row.time_us * 1e3, (row.tflops or 0) * row.time_us * 1e6
    if winner and (op := registry.names().get(winner.workload["op"])):
        try:
            return op.traffic(next(each for each in workloads_of(op, winner.row) if winner.is_of(each)))[:2]
        except Exception:  # the op no longer takes this workload, which the winner's status says
            return 0, 0
    return 0, 0


def _describe_winner(winner: Winner) -> dict[str, Any]:
    tensors = winner.workload["tensors"].items()
    return {
        "config": [[name, str(value)] for name, value in winner.config.items()],
        "arguments": [
            f"{name}: {spec['dtype']}{spec['shape']}{' strided' * ('strides' in spec)}" for name, spec in tensors
        ]
        + [f"{name}={value}" for name, value in winner.workload["statics"].items()],
        "tuned_at": winner.tuned_at[:10],
        "check": printable(winner.check),
        "stop": str(winner.search.get("stop")),
        "finalists": [
            {
                "config": describe_config(each["config"]),
                "time": _positive(each["time_us"]),
                "low": _positive(each["interval_us"][0]),
                "high": _positive(each["interval_us"][1]),
                "won": each["config"] == winner.config,
            }
            for each in winner.finalists
        ],
    }


def _source(record: Record) -> dict[str, str]:
    """Compressed, since it is most of the report. Or else how to get it."""
    stored = record.stored
    if stored and stored.winner and stored.winner.is_drop_in:
        if binary := stored.recorded_binary:
            return _compressed(binary.source)
        return {"no_source": "It is kept with the binary. Run the kernel's script, and make the report again."}
    if stored is None or stored.kernels is None:
        unknown = stored and stored.status == "unknown"
        remedy = "Name the op's file with `--import`" if unknown else "Its template has changed. Run `autotune tune`"
        return {"no_source": f"{remedy}, and make the report again."}
    runnable = stored.kernels
    if binary := runnable.binary(runnable.configs[0]):
        return _compressed(binary.source)
    where = f" --arch {runnable.device.arch}`, which needs no card" if runnable.device.kind == "cuda" else "`"
    return {"no_source": f"It is kept with the binary. Run `autotune cache build{where}, and make the report again."}


def _compressed(source: str) -> dict[str, str]:
    return {"source": base64.b64encode(zlib.compress(source.encode())).decode()}
