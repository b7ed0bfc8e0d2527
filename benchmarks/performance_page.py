"""Rewrites the tables of docs/performance.md that come from the results of `autotune bench manifests`.

It needs no card. Each table lies between two marks, such as `<!-- sets -->` and `<!-- /sets -->`.
"""

import argparse
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from autotune import AutotuneError
from autotune.commands.bench.document import Document, read_document
from autotune.commands.bench.results import BenchResult, geometric_means
from autotune.commands.bench.text import number, percent
from autotune.commands.report.charts import speedup_image
from autotune.manifest.loading import Entry, load
from autotune.tuning.run import reason_to_skip

ROOT = Path(__file__).absolute().parents[1]
CHARTED = ("batch_norm", "speed")

Run = dict[str, list[tuple[Entry, BenchResult | None]]]  # by manifest


def match(document: Document) -> Run:
    run, measured = {}, {row.key: row for row in document.results if row.status == "measured"}
    for path in sorted(ROOT.glob("manifests/*.yaml")):
        entries = [each for each in load(path, document.device).entries if not reason_to_skip(each, document.device)]
        run[path.stem] = [(entry, measured.get(entry.workload.key)) for entry in entries]
    return run


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def ratio(value: float | None) -> str:
    """A narrow loss must not read as 1.00."""
    return (
        "" if value is None else f"{value:.3f}" if 0.95 < value < 1 else number(value) if value > 1 else f"{value:.2f}"
    )


def direction(entry: Entry) -> str:
    return "backward" if re.search("_backward$|_gradient$|^sum_to_shape$", entry.op.name) else "forward"


def sets_table(run: Run) -> str:
    sets: dict[tuple[str, str], dict[str, list[BenchResult]]] = {}
    for manifest, pairs in run.items():
        for entry, result in pairs:
            if result and result.speedup:
                place = sets.setdefault((manifest, ", ".join(entry.tags)), {})
                place.setdefault(direction(entry), []).append(result)
    rows = [
        [*name, way, *summary(results)] for name, ways in sets.items() for way, results in sorted(ways.items())[::-1]
    ]
    rows.append(
        ["**all**", "", "", *summary([each for ways in sets.values() for part in ways.values() for each in part])]
    )
    header = ["manifest", "tag", "pass", "rows", "over eager", "over compile", "over the faster", "lowest", "losses"]
    return table(header, rows)


def summary(results: list[BenchResult]) -> list[str]:
    means, speedups = geometric_means(results), [each.speedup or 0 for each in results]
    return [
        str(len(results)),
        ratio(means.get("speedup_eager")),
        ratio(means.get("speedup_compile")),
        f"**{ratio(means['speedup'])}**",
        ratio(min(speedups)),
        str(sum(each < 1 for each in speedups)),
    ]


def row_cells(entry: Entry, result: BenchResult | None) -> list[str]:
    name = [entry.op.name, entry.id.removeprefix(f"{entry.op.name}-")]
    if result is None:
        return [*name, "not in this run", "", "", "", ""]
    times = map(number, (result.time_us, result.torch_us, result.compile_us))
    untuned = "" if result.source == "exact" else f", {result.source}"
    return [*name, *times, ratio(result.speedup) + untuned, percent(result.floor_share)]


def rows_tables(run: Run) -> str:
    header = ["op", "workload", "ours", "eager", "compile", "speed-up", "of floor"]
    return "\n\n".join(
        f"<details><summary>{manifest}.yaml, {len(pairs)} rows</summary>\n\n"
        f"{table(header, (row_cells(*pair) for pair in pairs))}\n\n</details>"
        for manifest, pairs in run.items()
    )


def filled(page: str, parts: dict[str, str]) -> str:
    for name, text in parts.items():
        before, opening, rest = page.partition(f"<!-- {name} -->\n")
        _, closing, after = rest.partition(f"<!-- /{name} -->")
        if not closing:
            raise AutotuneError(f"the page lacks the marks <!-- {name} --> and <!-- /{name} -->")
        page = f"{before}{opening}{text}\n{closing}{after}"
    return page


def main(results: Path, page: Path, chart: Path | None) -> None:
    document = read_document(results)
    run = match(document)
    page.write_text(
        filled(page.read_text(encoding="utf-8"), {"sets": sets_table(run), "rows": rows_tables(run)}), encoding="utf-8"
    )
    if chart:
        charted = [result for entry, result in run[CHARTED[0]] if result and CHARTED[1] in entry.tags]
        chart.write_bytes(speedup_image(replace(document, results=charted), ".svg"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("page", type=Path)
    parser.add_argument("--chart", type=Path, help="also draw batch norm's speed set, as SVG")
    arguments = parser.parse_args()
    try:
        main(arguments.results, arguments.page, arguments.chart)
    except (AutotuneError, OSError) as error:
        parser.error(str(error))
