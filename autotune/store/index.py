"""An outline of each winner's workload, so that finding the nearest ones does not read thousands of files.

A key never names another workload, so a line is never out of date. The index can be deleted at any time.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .files import append_line

Outline = dict[str, Any]


def outline(workload: Mapping[str, Any]) -> Outline:
    """The static arguments and the largest tensor, which decide most of the distance between two workloads."""

    def size(name: str) -> int:
        return math.prod(each for each in workload["tensors"][name]["shape"] if isinstance(each, int))

    largest = max(sorted(workload["tensors"]), key=size)
    return {"statics": workload["statics"], "tensors": {"largest": workload["tensors"][largest]}}


class Index:
    def __init__(self, cache_dir: Path, device: str, op: str) -> None:
        self.path = cache_dir / "index" / device / f"{op}.jsonl"

    def outlines(self, keys: list[str], read: Callable[[str], Mapping[str, Any] | None]) -> dict[str, Outline]:
        """`read` gives the workload of a key that is not indexed yet."""
        known: dict[str, Outline] = {}
        with suppress(OSError):
            for line in self.path.read_bytes().splitlines():
                with suppress(ValueError, TypeError, LookupError):  # a torn line is written again
                    key, statics, tensor = json.loads(line)
                    known[key] = {
                        "statics": dict(statics),
                        "tensors": {"largest": {**tensor, "shape": tensor["shape"]}},
                    }
        new = {key: outline(workload) for key in keys if key not in known and (workload := read(key))}
        if lines := [json.dumps([key, each["statics"], each["tensors"]["largest"]]) for key, each in new.items()]:
            with suppress(OSError):  # it only saves time
                append_line(self.path, "\n".join(lines).encode())
        known.update(new)
        return {key: known[key] for key in keys if key in known}
