"""The text of a benchmark's table, which the terminal and Markdown share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...core.text import number, percent, printable, ratio
from .document import Document
from .results import BenchResult, by_op, geometric_means

Cells = dict[str, str]

COLUMNS = (
    "workload", "source", "µs", "spread", "default µs", "vs default", "eager µs", "vs eager", "compile µs",
    "vs compile", "SOL GB/s", "alg. GB/s", "TFLOP/s", "of floor", "host µs", "eager host",
)  # fmt: skip
TEXT_COLUMNS = ("workload", "source")


def _speedups(values: Mapping[str, float | None]) -> Cells:
    return {f"vs {name}": ratio(values.get(f"speedup_{name}")) for name in ("default", "eager", "compile")}


def cells_of(result: BenchResult) -> Cells:
    return {
        "workload": printable(result.id),
        "source": result.status if result.reason else result.source or result.status,
        "µs": number(result.time_us),
        "spread": percent(result.spread),
        "default µs": number(result.default_us),
        "eager µs": number(result.torch_us),
        "compile µs": number(result.compile_us),
        **_speedups(vars(result)),
        "SOL GB/s": number(result.sol_gbps),
        "alg. GB/s": number(result.algorithmic_gbps),
        "TFLOP/s": number(result.tflops),
        "of floor": percent(result.floor_share),
        "host µs": number(result.host_us),
        "eager host": number(result.torch_host_us),
    }


def sections(results: Sequence[BenchResult]) -> list[tuple[str, list[Cells]]]:
    """Each op's rows and their geometric means, and then the means of all."""
    found = [(op, [*map(cells_of, rows), *_mean_row(rows)]) for op, rows in by_op(results).items()]
    if sum(any(row.time_us for row in rows) for rows in by_op(results).values()) > 1:
        found.append(("all ops", _mean_row(results)))
    return [(op, rows) for op, rows in found if rows]


def _mean_row(results: Sequence[BenchResult]) -> list[Cells]:
    means = geometric_means(results)
    return [dict.fromkeys(COLUMNS, "") | {"workload": "geometric mean", **_speedups(means)}] if means else []


def used_columns(parts: Sequence[tuple[str, list[Cells]]]) -> list[str]:
    return [name for name in COLUMNS if any(row[name] for _, rows in parts for row in rows)]


def notes(document: Document) -> list[str]:
    lines = []
    if ceilings := document.ceilings:
        lines.append(
            f"The floor is from {number(ceilings.gbps)} GB/s and {number(ceilings.tflops)} TFLOP/s, as measured."
        )
        if document.device.kind == "cpu":
            lines.append("A CPU is timed with warm caches, so data that fits in them can beat the floor.")
    for op, rows in by_op(document.results).items():
        if mean := geometric_means(rows).get("speedup"):
            lines.append(f"{op}: a geometric mean of {ratio(mean)} the faster baseline.")
    return lines + [
        f"{row.op} {printable(row.id)} {row.status}: {row.reason}" for row in document.results if row.reason
    ]
