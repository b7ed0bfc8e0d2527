"""Finds a short row for a workload. Each abbreviation is proved by reading the row back."""

from __future__ import annotations

from typing import Any

from ..core.errors import DefinitionError
from ..core.workload import Workload, digest
from ..definition.op import Op
from .rows import as_row, workloads_of

_KEPT = ("dtypes", "memory_format")


def shortest_row(op: Op, workload: Workload) -> dict[str, Any]:
    """Raises `DefinitionError` if no row gives the workload back."""
    wanted, full = digest(as_row(workload)), as_row(workload)

    def is_exact(row: dict[str, Any]) -> bool:
        try:
            return [digest(as_row(each)) for each in workloads_of(op, row)] == [wanted]
        except Exception:  # an op's own callbacks may raise anything at a row that lacks a key
            return False

    def pared(row: dict[str, Any]) -> dict[str, Any]:
        for key in reversed(row):  # later arguments tend to follow from earlier ones
            if key not in _KEPT and is_exact(shorter := {name: row[name] for name in row if name != key}):
                row = shorter
        return row

    specs = workload.present.values()
    dtypes = {"dtypes": [max(specs, key=lambda spec: (spec.torch_dtype.is_floating_point, spec.numel)).dtype]}
    candidates = [{**full, **dtypes}]
    if any(spec.strides and spec.ndim in (4, 5) for spec in specs):
        candidates.insert(0, {**full, **dtypes, "memory_format": "channels_last"})
    # A second pass drops a key that only another, since dropped, had made necessary.
    rows = [pared(pared(row)) for row in candidates if is_exact(row)]
    if not rows:
        raise DefinitionError(
            "no manifest row gives back the call; its `rows` callback must keep a complete row as it is"
        )
    return min(rows, key=lambda row: (sum(key.endswith("_strides") for key in row), len(row)))
