"""The report's content as JSON, which the page's script draws."""

from __future__ import annotations

import base64
import json
import math
import shlex
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.device import kind_of
from ...core.errors import warn_once
from ...core.space import Config
from ...core.text import describe_config, printable
from ...definition import registry
from ...definition.families import BUILT_IN
from ...manifest.rows import workloads_of
from ...runtime.costs import Comparison
from ...store.winners import Winner
from ..bench.results import BenchResult
from ..cache.inventory import Stored
from . import finalists, history
from .records import UNNAMED, Record, Section

_RESOURCES = ("registers", "spill_bytes", "shared_bytes", "blocks", "threads")


def describe_section(section: Section) -> dict[str, Any]:
    bench = section.bench
    winners = [each.winner for each in section.records if each.winner]
    latest = max(winners, key=lambda winner: winner.tuned_at, default=None)
    versions = bench.versions if bench else latest.versions if latest else {}
    workloads = []
    for record in section.records:
        try:
            workloads.append(_describe(record))
        except (LookupError, TypeError, ValueError, AttributeError):
            warn_once(f"ignoring {record.stored and record.stored.path}: a part of it is missing or wrong")
    return {
        "name": section.name,
        "hardware": section.hardware,
        "software": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        "cpu": kind_of(section.name) == "cpu",
        "benchmarked": bench is not None,
        "ceilings": bench and bench.ceilings and asdict(bench.ceilings),
        "workloads": workloads,
    }


def _describe(record: Record) -> dict[str, Any]:
    stored, winner, row = record.stored, record.winner, record.measured
    logged = history.read_trials(record.log, winner) if record.log else []
    trials = history.without_twins(logged)
    size, flops = _traffic(winner, row)
    notes = [stored.reason] if stored and stored.reason else []
    if record.id == f"{UNNAMED}{record.key}":
        notes.append("its trials do not say what its arguments were; name its manifest, or tune it again")
    if is_untimed := bool(winner and record.sizes and record.sizes != winner.sizes and not row):
        notes.append("its winner was timed at other sizes; `autotune bench` times this row")
    ran_another = row is not None and (winner is None or (row.config or {}) != winner.config)
    return {
        "op": printable(record.op),
        "family": printable(_family(record)),
        "id": printable(record.id),
        "key": record.key,
        "status": stored.status if stored else "untuned",
        "notes": list(map(printable, notes)),
        **_times(row or (None if is_untimed else winner)),  # never a mixture, since times compare only within one run
        "benchmarked": row is not None,
        "other_config": (describe_config(row.config) or "its only config") if row and ran_another else None,
        "bytes": _positive(size),
        "flops": _positive(flops),
        "trials": len(trials),
        "progress": history.progress(trials),
        "knobs": history.knobs(logged, winner),
        "was_tried": winner is None or any(trial.config == winner.config for trial in logged),
        "failures": history.failures(trials),
        "winner": stored
        and winner
        and _describe_winner(stored, winner, len(logged) - len(trials)) | _source(stored, winner),
    }


def _family(record: Record) -> str:
    """A built-in op's folder, or the file of any other."""
    op, winner = registry.names().get(record.op), record.winner
    origin = (winner and winner.origin) or record.origin or (op and op.origin)
    if origin == BUILT_IN:
        return op.defined_in[0].split(".")[1] if op and registry.is_built_in(op) else record.op
    return Path(origin).name if origin else record.op


def _times(run: Winner | BenchResult | None) -> dict[str, Any]:
    peers = {"eager": "torch_us", "compile": "compile_us", "default": "default_us"}
    return {
        "time": _positive(run and run.time_us),
        "interval": _interval(run.interval_us) if run and run.interval_us else None,
        "peers": {peer: _positive(getattr(run, name, None)) for peer, name in peers.items()},
    }


def _interval(ends: Any) -> list[float | None]:
    return [_positive(ends[0]), _positive(ends[1])]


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


def _describe_winner(stored: Stored, winner: Winner, twins: int) -> dict[str, Any]:
    tensors, searched = winner.workload["tensors"].items(), winner.search.get("trials")
    is_ours = stored.shipped and winner.origin == BUILT_IN
    described = zip(winner.finalists, finalists.with_resources(winner, stored.kernels), strict=True)
    return {
        **_times(winner),
        "config": _knobs(winner.config),
        "arguments": [_argument(name, spec) for name, spec in tensors]
        + [printable(f"{name}={value}") for name, value in winner.workload["statics"].items()],
        "sizes": finalists.sizes_timed(winner),
        "timed_at": printable(finalists.describe_sizes(winner.sizes)),
        "middle": printable(finalists.middle_timed(winner) or ""),
        "torch_between": _positive(winner.torch_between_us),
        "tuned_at": winner.tuned_at[:10],
        "check": printable(winner.check),
        "given": winner.given is not None,
        "shipped": stored.shipped,
        "drop_in": winner.is_drop_in,
        "loss": _loss(winner) if stored.status == "current" and not winner.is_drop_in else None,
        "stop": str(winner.search.get("stop")),
        "searched": max(searched - twins, 0) if type(searched) is int else 0,
        "manifest": json.dumps({winner.workload["op"]: {"workloads": [winner.row]}}) if is_ours else None,
        "why": finalists.why_not_fastest(winner, stored.kernels),
        "finalists": [
            {
                "config": _knobs(each["config"]),
                "time": _positive(each["time_us"]),
                "interval": _interval(each["interval_us"]),
                "between": _positive(each["between_us"]),
                "judged": _positive(finalists.judged_us(winner, each)),
                "won": each["config"] == winner.config,
                "barrier": bool(recorded.get("grid_barrier")),
                "launches": len(each["launches"]),
                "resources": {name: int(each[name]) for name in _RESOURCES if each[name] is not None},
            }
            for recorded, each in described
        ],
    }


def _loss(winner: Winner) -> str | None:
    comparison = Comparison.of(winner, winner.config, winner.device["kind"])
    if comparison is None or (loss := comparison.loss()) is None:
        return None
    ours, theirs = comparison.ours.device_us, comparison.theirs.device_us
    return loss + ", on the mean of the two sizes" * (theirs < ours and theirs != winner.torch_us)


def _knobs(config: Config) -> list[list[str]]:
    return [[printable(name), printable(str(value))] for name, value in config.items()]


def _argument(name: str, spec: dict[str, Any]) -> str:
    layout = "".join(f" {key} {spec[key]}" for key in ("strides", "align") if key in spec)
    return printable(f"{name}: {spec['dtype']}[{', '.join(map(str, spec['shape']))}]{layout}")


def _source(stored: Stored, winner: Winner) -> dict[str, str]:
    """Compressed, since it is most of the report. And how to get it, or what else the binaries would tell."""
    if winner.is_drop_in:
        binary = stored.recorded_binary
        return _compressed(binary.source) if binary else {"remedy": "Run the kernel's script"}
    if stored.kernels is None:
        unknown = stored.status == "unknown"
        return {"remedy": "Name the op's file with `--import`" if unknown else "It is stale. Run `autotune tune`"}
    words = ["autotune", "show", "--source", "--device", winner.device["name"], "--op", winner.workload["op"]]
    words += [] if registry.is_built_in(stored.kernels.op) else ["--import", "FILE"]
    found = {"remedy": "Run this on the same cache", "command": printable(shlex.join([*words, "-k", stored.name]))}
    binary = stored.kernels.binary(winner.config)
    return found | (_compressed(binary.source) if binary else {})


def _compressed(source: str) -> dict[str, str]:
    return {"source": base64.b64encode(zlib.compress(source.encode())).decode()}
