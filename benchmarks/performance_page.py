"""Rewrites the table of docs/performance.md that sums up the results of `autotune bench manifests`.

It needs no card. The table lies between the marks `<!-- sets -->` and `<!-- /sets -->`.
"""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from autotune import AutotuneError
from autotune.commands.bench.document import Document, read_document
from autotune.commands.bench.results import BenchResult, geometric_means
from autotune.commands.report.charts import speedup_image
from autotune.core.text import number
from autotune.manifest.loading import Entry, load
from autotune.tuning.run import reason_to_skip

ROOT = Path(__file__).absolute().parents[1]
CHARTED = ("batch_norm", "speed")
OPENING, CLOSING = "<!-- sets -->\n", "<!-- /sets -->"

Run = dict[str, list[tuple[Entry, BenchResult | None]]]  # by manifest


def match(document: Document) -> Run:
    rows = [row for row in document.results if row.status == "measured"]
    run, by_key, by_id = {}, {row.key: row for row in rows}, {(row.key, row.id): row for row in rows}

    def result_of(entry: Entry) -> BenchResult | None:
        """Several sizes may share the key of their range."""
        return by_id.get((entry.workload.ranged().key, entry.id)) or by_key.get(entry.workload.key)

    for path in sorted(ROOT.glob("manifests/*.yaml")):
        entries = [each for each in load(path, document.device).entries if not reason_to_skip(each, document.device)]
        run[path.stem] = [(entry, result_of(entry)) for entry in entries]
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
    means = ["over eager", "over compile", "over the faster"]
    return table(["manifest", "tag", "pass", "workloads", *means, "lowest", "losses"], rows)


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


def untuned_note(run: Run) -> str:
    """The page says that each workload ran its winner, so it must name those that did not."""
    untuned = [
        f"`{entry.op.name}` at {entry.id} (`{result.source}`)"
        for pairs in run.values()
        for entry, result in pairs
        if result and result.source != "exact"
    ]
    return f"\nRun without a winner of its own: {', '.join(untuned)}.\n" if untuned else ""


def filled(page: str, text: str) -> str:
    before, _, rest = page.partition(OPENING)
    _, closing, after = rest.partition(CLOSING)
    if not closing:
        raise AutotuneError(f"the page lacks the marks {OPENING.strip()} and {CLOSING}")
    return f"{before}{OPENING}{text}{CLOSING}{after}"


def main(results: Path, page: Path, chart: Path | None) -> None:
    document = read_document(results)
    run = match(document)
    for manifest, pairs in run.items():
        if missing := sum(result is None for _, result in pairs):
            print(f"warning: {results} lacks {missing} workload(s) of {manifest}.yaml", file=sys.stderr)
    text = f"{sets_table(run)}\n{untuned_note(run)}"
    page.write_text(filled(page.read_text(encoding="utf-8"), text), encoding="utf-8")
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
