"""What `autotune bench` reports for each workload, and the figures that follow from its times."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...tuning.results import Result

if TYPE_CHECKING:
    from ...timing.ceilings import Ceilings
    from ...timing.summary import Summary

BASELINES = ("eager", "compile")
SPEEDUPS = ("speedup_default", "speedup_eager", "speedup_compile", "speedup")


@dataclass
class BenchResult(Result):
    """docs/bench.md gives the meaning of each field."""

    key: str | None = None
    source: str | None = None
    spread: float | None = None
    compile_us: float | None = None
    speedup: float | None = None
    speedup_default: float | None = None
    speedup_eager: float | None = None
    speedup_compile: float | None = None
    sol_gbps: float | None = None
    algorithmic_gbps: float | None = None
    tflops: float | None = None
    floor_us: float | None = None
    floor_share: float | None = None
    host_us: float | None = None
    torch_host_us: float | None = None
    compile_host_us: float | None = None

    def set_times(self, summaries: Mapping[str, Summary], host: Mapping[str, float]) -> None:
        ours = summaries["ours"]
        times = {name: summary.time_us for name, summary in summaries.items()}
        speedups = {name: _rounded(time_us / ours.time_us) for name, time_us in times.items()}
        self.status, self.time_us, self.spread = "measured", ours.time_us, ours.spread
        self.interval_us = list(ours.interval_us)
        self.default_us, self.torch_us, self.compile_us = map(times.get, ("default", *BASELINES))
        self.speedup_default, self.speedup_eager, self.speedup_compile = map(speedups.get, ("default", *BASELINES))
        self.speedup = min((speedups[name] for name in BASELINES if name in speedups), default=None)
        self.host_us, self.torch_host_us, self.compile_host_us = map(host.get, ("ours", *BASELINES))

    def set_rates(self, traffic: tuple[float, float, float], ceilings: Ceilings | None) -> None:
        if not self.time_us:
            return
        size, flops, algorithmic_size = traffic
        self.sol_gbps = _rounded(size / self.time_us / 1e3)
        self.algorithmic_gbps = _rounded(algorithmic_size / self.time_us / 1e3)
        self.tflops = _rounded(flops / self.time_us / 1e6) if flops else None
        if ceilings is not None:
            floor_us = ceilings.floor_us(size, flops)
            self.floor_us, self.floor_share = _rounded(floor_us), _rounded(floor_us / self.time_us)


def _rounded(value: float) -> float:
    """To significant digits, since these figures span ten orders of magnitude."""
    return float(f"{value:.6g}")


def by_op(results: Iterable[BenchResult]) -> dict[str, list[BenchResult]]:
    groups: dict[str, list[BenchResult]] = {}
    for result in results:
        groups.setdefault(result.op, []).append(result)
    return groups


def geometric_means(results: Iterable[BenchResult]) -> dict[str, float]:
    """Of each kind of speed-up, over the workloads that have it."""
    rows = list(results)
    columns = {name: [value for row in rows if (value := getattr(row, name))] for name in SPEEDUPS}
    return {name: round(statistics.geometric_mean(values), 3) for name, values in columns.items() if values}
