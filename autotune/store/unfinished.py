"""What a workload is, if its search left trials and no winner. A trial log does not say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..core.device import Device
from ..core.workload import Workload, key_of
from ..definition.op import Op
from .files import parse_json, write_json
from .trials import TrialLog
from .winners import Winners

FOLDER = "workloads"


@contextmanager
def noting(cache_dir: Path, workloads: Iterable[tuple[Op, Workload]], devices: Sequence[Device]) -> Iterator[None]:
    """Around their searches."""
    try:
        yield
    finally:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        for op, workload in workloads:
            ranged = workload.ranged()
            for device in devices:
                log = TrialLog(cache_dir, device.name, op.name, ranged.key).path
                with suppress(OSError):  # it only gives a name
                    if log.exists() and not Winners(cache_dir).path(ranged, device).exists():
                        note = {"workload": ranged.to_json(), "sizes": ranged.dynamic_sizes}
                        write_json(_path(log), note | {"origin": op.origin, "tuned_at": now})


def note_on(log: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        note = parse_json(_path(log).read_bytes())
        return note if key_of(note["workload"]) == log.stem else None
    return None


def _path(log: Path) -> Path:
    return log.parents[3].joinpath(FOLDER, *log.parts[-3:]).with_suffix(".json")
