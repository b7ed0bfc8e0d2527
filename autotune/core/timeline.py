"""Records what each process of a command does and when, as a Chrome trace.

Every process appends to one file that the environment names, so a worker needs no message, and one that is killed
still shows what it was doing.
"""

from __future__ import annotations

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_JOURNAL = "AUTOTUNE_TIMELINE_JOURNAL"
_ROLES = ("tuner", "server", "runner", "tracer", "builder")  # from top to bottom

_thread = threading.local()


def act_as(role: str) -> None:
    """Names the row of this thread's spans."""
    _thread.role = role


def add(name: str, start: float, end: float | None, **details: Any) -> None:
    """Times are of `time.monotonic()`, which all processes share. With no end, it lasts until it is added again."""
    if journal := os.environ.get(_JOURNAL):
        place = {"role": getattr(_thread, "role", "tuner"), "thread": threading.get_native_id(), **details}
        line = json.dumps({"name": name, "start": start, "end": end, **place}, default=str)
        with suppress(OSError), open(journal, "ab", buffering=0, opener=_existing) as file:
            file.write(f"{line}\n".encode())


def _existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)  # a process may outlive the recording


@contextmanager
def span(name: str, **details: Any) -> Iterator[None]:
    start = time.monotonic()
    add(name, start, None, **details)
    try:
        yield
    finally:
        add(name, start, time.monotonic(), **details)


def note_end_of(thread: int) -> None:
    """Of a worker that was ended, perhaps in the middle of its spans."""
    add("", time.monotonic(), None, thread=thread)


@contextmanager
def recording(path: Path | None, started: float) -> Iterator[None]:
    """Writes the trace however the block ends. Its time counts from `started`."""
    if path is None:
        yield
        return
    with tempfile.NamedTemporaryFile(prefix="autotune-timeline-") as journal:
        os.environ[_JOURNAL] = journal.name
        try:
            add("start", started, time.monotonic())
            yield
        finally:
            os.environ.pop(_JOURNAL, None)
            events = _events(_spans(journal.read()), started)
            path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")


def _spans(journal: bytes) -> list[dict[str, Any]]:
    spans, ends = {}, {}
    for line in journal.splitlines():
        with suppress(ValueError):  # the disk was full
            each = json.loads(line)
            if each["name"]:
                spans[each["thread"], each["start"], each["name"]] = each
            else:
                ends[each["thread"]] = each["start"]
    for each in spans.values():
        if each["end"] is None:
            each.update(end=ends.get(each["thread"], time.monotonic()), unfinished=True)
    return sorted(spans.values(), key=lambda each: (each["start"], -each["end"]))


def _events(spans: list[dict[str, Any]], started: float) -> list[dict[str, Any]]:
    """Workers of one role share a row if their lives do not overlap, since a run may fork thousands."""
    lives: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for each in spans:
        lives.setdefault((each.pop("role"), each.pop("thread")), []).append(each)
    events: list[dict[str, Any]] = []
    busy_until: dict[int, float] = {}
    for (role, _), life in lives.items():
        row = first = 1000 * (_ROLES.index(role) + 1)
        while row in busy_until and busy_until[row] > life[0]["start"]:
            row += 1
        if row not in busy_until:
            title = {"name": f"{role} {row - first + 1}"}
            events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": row, "args": title})
        busy_until[row] = max(each["end"] for each in life)
        for each in life:
            name, start, end = each.pop("name"), each.pop("start"), each.pop("end")
            begin, finish = (round(1e6 * max(moment - started, 0)) for moment in (start, end))
            times = {"ts": begin, "dur": finish - begin}
            events.append({"ph": "X", "name": name, "cat": role, "pid": 1, "tid": row, **times, "args": each})
    return events
