"""A benchmark's table in a terminal. Where one line a workload does not fit, its columns are stacked in pairs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..commands.bench.cells import TEXT_COLUMNS, Cells, notes, sections, used_columns
from ..commands.bench.document import Document
from ..core.text import printable

_UNLIMITED = 1000
_MOST_DRAWN_ROWS = 1000  # Rich takes milliseconds for each
_PAIRS = (
    ("workload", "source"),
    ("µs", "spread"),
    ("default µs", "vs default"),
    ("eager µs", "vs eager"),
    ("compile µs", "vs compile"),
    ("SOL GB/s", "alg. GB/s"),
    ("TFLOP/s", "of floor"),
    ("host µs", "eager host"),
)
_NARROW_HEADS = {
    "default µs": "default",
    "eager µs": "eager",
    "compile µs": "compile",
    "vs default": "gain",
    "vs eager": "gain",
    "vs compile": "gain",
    "SOL GB/s": "GB/s",
    "alg. GB/s": "alg.",
    "of floor": "floor",
    "host µs": "host",
    "eager host": "eager",
}


def print_table(document: Document, last_lines: Sequence[str] = ()) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _UNLIMITED
    parts = sections(document.results)
    names = used_columns(parts)
    widths = [max(cell_len(name), *(cell_len(row[name]) for _, rows in parts for row in rows)) for name in names]
    wide = sum(widths) + 2 * len(names) + max(cell_len(op) for op, _ in parts) <= console.width
    pairs = [[name for name in pair if name in names] for pair in _PAIRS]
    columns = [[name] for name in names] if wide else [pair for pair in pairs if pair]
    console.print(printable(document.hardware), style="bold")
    console.print(document.software, style="dim")
    if len(document.results) > _MOST_DRAWN_ROWS:
        wide = True
        print("", *_padded(parts, dict(zip(names, widths, strict=True))), sep="\n")
    else:
        console.print(_table(parts, columns, wide), new_line_start=True)
    legend = [] if wide or "µs" not in names else ["Times are in µs. A gain is our speed-up over the time above it."]
    console.print()
    for line in (*legend, *notes(document), *last_lines):
        print("\n  ".join(map(printable, line.split("\n"))))  # a compiler's error has several


def _padded(parts: list[tuple[str, list[Cells]]], widths: dict[str, int]) -> Iterator[str]:
    for op, rows in parts:
        yield printable(op)
        for row in ({name: name for name in widths}, *rows):
            gaps = {name: " " * (width - cell_len(row[name])) for name, width in widths.items()}
            yield "  ".join(row[name] + gap if name in TEXT_COLUMNS else gap + row[name] for name, gap in gaps.items())


def _table(parts: list[tuple[str, list[Cells]]], columns: list[list[str]], wide: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, int(wide), 0, 0))
    for names in columns:
        head = "\n".join(name if wide else _NARROW_HEADS.get(name, name) for name in names)
        is_text = names[0] in TEXT_COLUMNS
        table.add_column(head, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for op, rows in parts:
        table.add_row(Text(printable(op), "bold"))
        for row in rows:
            is_mean = not row["source"]
            table.add_row(*(_cell(row, names, is_mean) for names in columns), end_section=row is rows[-1])
    return table


def _cell(row: Cells, names: list[str], is_mean: bool) -> Text:
    lines = []
    for name in names:
        style = "dim" if name in ("source", "spread") else ""
        if name.startswith("vs ") and row[name]:
            speedup = float(row[name].removesuffix("x"))
            style = "green" if speedup > 1.02 else "red" if speedup < 0.98 else ""
        if row[name] or not (is_mean or name == names[-1]):
            lines.append(Text(" " * (name in TEXT_COLUMNS) + row[name], f"bold {style}" if is_mean else style))
    return Text("\n").join(lines)
