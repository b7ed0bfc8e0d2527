"""How the commands draw a table. A row maps each column's name to its text."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

Rows = Sequence[dict[str, str]]
_MOST_DRAWN_ROWS = 200


def console() -> Console:
    """Users' text stays text, and a file gets whole lines."""
    made = Console(markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 1000
    return made


def print_rows(title: str, rows: Rows) -> None:
    if len(rows) <= _MOST_DRAWN_ROWS:
        console().print(_drawn(title, rows))
    else:
        print(title, "", *padded(rows), "", sep="\n")


def _drawn(title: str, rows: Rows) -> Table:
    table, columns = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False), _columns(rows)
    for name in columns:
        table.add_column(name, justify="right" if _is_numeric(name) else "left", overflow="fold")
    for row in rows:
        table.add_row(*(row[name] for name in columns))
    return table


def padded(rows: Rows) -> list[str]:
    """Rich folds cells to the terminal's width, but takes about a millisecond for each row. This does neither."""
    columns = []
    for name in _columns(rows):
        cells = [name, *(row[name] for row in rows)]
        widths = list(map(cell_len, cells))
        widest = max(widths)
        gaps = (" " * (widest - width) for width in widths)
        columns.append([gap + cell if _is_numeric(name) else cell + gap for cell, gap in zip(cells, gaps, strict=True)])
    return ["   ".join(line).rstrip() for line in zip(*columns, strict=True)]


def _columns(rows: Rows) -> list[str]:
    is_wide = console().width >= 140
    return [name for name in rows[0] if any(row[name] for row in rows) and (name != "config" or is_wide)]


def _is_numeric(column: str) -> bool:
    counts = ("trials", "speed-up", "blocks", "threads", "configs", "failed", "spilling")
    return column.endswith(("µs", " B", "registers")) or column in counts
