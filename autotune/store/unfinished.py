"""What a workload is, if its search left trials and no winner. A trial log does not say."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..core.workload import Workload, key_of
from ..definition.op import Op
from .files import parse_json, write_json

FOLDER = "workloads"


def write_note(log: Path, op: Op, workload: Workload) -> None:
    """Before its search, since a run may be killed, or looked at while it lasts."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    note = {"workload": workload.to_json(), "sizes": workload.dynamic_sizes}
    with suppress(OSError):  # it only gives a name
        write_json(_path(log), note | {"origin": op.origin, "tuned_at": now, "call": op.call})


def remove_note(log: Path) -> None:
    with suppress(OSError):
        _path(log).unlink()


def note_on(log: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        note = parse_json(_path(log).read_bytes())
        return note if key_of(note["workload"]) == log.stem else None
    return None


def _path(log: Path) -> Path:
    return log.parents[3].joinpath(FOLDER, *log.parts[-3:]).with_suffix(".json")
