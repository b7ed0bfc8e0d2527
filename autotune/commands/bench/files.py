"""A benchmark as JSON, CSV or Markdown."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.errors import ArgumentError, AutotuneError
from ...core.text import describe_config, printable
from ...core.yamlvalues import Mistakes
from ...manifest.sources import files_of
from ...store.files import write_atomically
from .cells import TEXT_COLUMNS, notes, sections, used_columns
from .comparison import Change, describe_changes
from .document import Document


def as_json(document: Document, changes: list[Change]) -> str:
    comparison = {"comparison": list(map(asdict, changes))} if changes else {}
    return json.dumps(document.to_json() | comparison, indent=2) + "\n"


def as_csv(document: Document, changes: list[Change]) -> str:
    """Every row carries the device and the versions, so that the files of several runs can be joined."""
    shared = {
        "device": document.hardware,
        "ceiling_gbps": document.ceilings and document.ceilings.gbps,
        "ceiling_tflops": document.ceilings and document.ceilings.tflops,
        **{f"{name}_version": version for name, version in document.versions.items()},
    }
    rows = []
    for result in document.results:
        row = {name: value for name, value in vars(result).items() if name not in ("trials_run", "failures")}
        low, high = row.pop("interval_us") or (None, None)
        rows.append(row | {"config": describe_config(result.config), "low_us": low, "high_us": high} | shared)
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(map(_csv_cell, row.values()) for row in rows)])
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. Some split cells at semicolons too."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(value)) if isinstance(value, str) else value


def as_markdown(document: Document, changes: list[Change]) -> str:
    parts = sections(document.results)
    names = used_columns(parts)
    table = [["op", *names], [":--", *(":--" if name in TEXT_COLUMNS else "--:" for name in names)]]
    for op, rows in parts:
        for row in rows:
            cells = [_escaped(op), *(_escaped(row[name]) for name in names)]
            table.append(cells if row["source"] else [cell and f"**{cell}**" for cell in cells])
    remarks = [*notes(document), *(describe_changes(changes) if changes else ())]
    lines = [
        f"**{_escaped(document.hardware)}**; {_escaped(document.software)}",
        "",
        *(f"| {' | '.join(cells)} |" for cells in table),
        "",
        *(f"- {_escaped(remark)}" for remark in remarks),
    ]
    return "\n".join(lines).rstrip() + "\n"


def _escaped(text: str) -> str:
    """Also what would become a link or an emoji. An underscore inside a word is no markup."""
    return re.sub(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))


FORMATS: dict[str, Callable[[Document, list[Change]], str]] = {".json": as_json, ".csv": as_csv, ".md": as_markdown}


def check_output(path: Path, suffixes: Sequence[str], inputs: Sequence[Path]) -> None:
    """Before any work, so that none is lost."""
    if path.suffix.lower() not in suffixes:
        raise ArgumentError(f"cannot tell the format of {path}; end its name with {' or '.join(suffixes)}")
    folder = next(each for each in path.resolve().parents if os.path.lexists(each))
    if os.path.isdir(path) or not folder.is_dir() or not os.access(folder, os.W_OK):
        cause = "it is a folder" if os.path.isdir(path) else f"{folder} is no writable folder"
        raise ArgumentError(f"cannot write {path}: {cause}")
    if path.resolve() in [each.resolve() for each in files_of(inputs, Mistakes())]:
        raise ArgumentError(f"{path} is an input of this command; name another file for the output")


def write_text(path: Path, text: str) -> None:
    try:
        write_atomically(path.resolve(), text.encode(errors="backslashreplace"), in_cache=False)
    except OSError as error:
        raise AutotuneError(f"cannot write {path}: {error.strerror}") from None
