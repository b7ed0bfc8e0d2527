"""The file in which one process counts its calls: a line per workload, that starts with a count of fixed width.

Each call overwrites its count in place, so the file is up to date however the process ends.
"""

from __future__ import annotations

import json
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_WIDTH = 16
MOST_FIXED_SIZES = 4
"""Of a dimension that can vary: a batch and an epoch's last one, in training and in evaluation. With more, it does."""


@dataclass(frozen=True, eq=False)
class RecordedWorkload:
    """All that the manifest needs of a workload, so that writing it takes neither PyTorch nor the op."""

    op: str
    key: str
    kind: str
    threads: int
    row: dict[str, Any]
    imports: list[str]  # paths are absolute
    takes_calls: bool = True  # false if the op has an argument of that name
    problem: str | None = None  # why it cannot be tuned from a manifest
    same_as: str | None = None  # the key of the plainest workload that is equal to it
    patched_by: str | None = None  # "command" or "script", if either had patched a model of its process
    # If its sizes can vary: these, and the key and the row that it shares with other sizes. `row` may then be empty.
    sizes: dict[str, int] | None = None
    family: str | None = None
    family_row: dict[str, Any] | None = None


class Journal:
    def __init__(self, folder: str) -> None:
        self._file = tempfile.NamedTemporaryFile(dir=folder, suffix=".calls", buffering=0, delete=False)  # noqa: SIM115
        self._lock = threading.Lock()
        self._lines: dict[RecordedWorkload, tuple[int, int]] = {}  # where each starts, and its count

    def count(self, recorded: RecordedWorkload) -> None:
        """Raises FileNotFoundError once the recording has ended."""
        with self._lock:
            os.stat(self._file.name)
            if recorded not in self._lines:
                start = self._file.tell()
                self._file.write(f"{0:{_WIDTH}} {json.dumps(asdict(recorded))}\n".encode())
                self._lines[recorded] = start, 0
            start, calls = self._lines[recorded]
            self._lines[recorded] = start, calls + 1
            os.pwrite(self._file.fileno(), f"{calls + 1:{_WIDTH}}".encode(), start)

    def close(self) -> None:
        self._file.close()


def read_journals(folder: Path) -> Iterator[tuple[RecordedWorkload, int]]:
    """Each line of each process, with its count."""
    for path in sorted(folder.glob("*.calls")):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # a process was killed in the middle of this line
                yield RecordedWorkload(**json.loads(line[_WIDTH:])), max(int(line[:_WIDTH]), 1)
