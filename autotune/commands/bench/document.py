"""The JSON document of a benchmark: made from a run, and read back by `--compare` and the report."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ...core.device import Device
from ...core.errors import ArgumentError
from ...timing.ceilings import Ceilings
from .results import BenchResult, by_op, geometric_means

_LARGEST_FILE = 256 << 20


@dataclass(frozen=True)
class Document:
    device: Device
    versions: dict[str, str | None]
    ceilings: Ceilings | None
    results: list[BenchResult]

    @property
    def hardware(self) -> str:
        return describe_hardware(self.device.to_json())

    @property
    def software(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items() if version)

    def to_json(self) -> dict[str, Any]:
        means = {op: geometric_means(rows) for op, rows in by_op(self.results).items()}
        return {
            "device": self.device.to_json(),
            "versions": self.versions,
            "ceilings": self.ceilings and asdict(self.ceilings),
            "workloads": list(map(vars, self.results)),
            "geometric_means": {op: each["speedup"] for op, each in means.items() if "speedup" in each},
            "geometric_means_by_baseline": {
                op: {name.removeprefix("speedup_"): mean for name, mean in each.items() if name != "speedup"}
                for op, each in means.items()
                if each
            },
        }

    def counterparts(self, results: Sequence[Any]) -> list[BenchResult | None]:
        """Its measured row for each `op`, `id` and `key`: the same workload under any label, or else the same id."""
        measured = [row for row in self.results if row.status == "measured"]
        by_id = {(row.op, row.id, row.key): row for row in measured}
        by_key = {row.key: row for row in reversed(measured) if row.key}
        return [
            by_id.get((each.op, each.id, each.key)) or by_key.get(each.key or "") or by_id.get((each.op, each.id, None))
            for each in results
        ]


def describe_hardware(device: Mapping[str, Any]) -> str:
    unit = "multiprocessor" if device["kind"] == "cuda" else "thread"
    return f"{device['model']}, {device['units']} {unit}{'' if device['units'] == 1 else 's'}"


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    try:
        if len(content) > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
        return _parse(json.loads(content))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        cause = f"it is not whole JSON ({error})"
    except ValueError as error:
        cause = str(error)
    raise ArgumentError(f"{path} is not the JSON of `autotune bench`: {cause}")


def _parse(document: Any) -> Document:
    for name, kind in (("device", dict), ("versions", dict), ("workloads", list)):
        if not isinstance(document, dict) or not isinstance(document.get(name), kind):
            raise ValueError(f"it has no {name}")
    results = [_record(BenchResult, row, f"workload {place}") for place, row in enumerate(document["workloads"], 1)]
    measured = [row for row in results if row.status == "measured"]
    if not measured:
        raise ValueError("it has no measured workload")
    if untimed := next((row for row in measured if not row.time_us), None):
        raise ValueError(f"{untimed.op} {untimed.id} has no time_us")
    ceilings = _record(Ceilings, document["ceilings"], "its ceilings") if document.get("ceilings") else None
    if ceilings and not (ceilings.gbps and ceilings.tflops):
        raise ValueError("a ceiling is zero")
    return Document(_record(Device, document["device"], "its device"), document["versions"], ceilings, results)


def _record(kind: Any, content: Any, name: str) -> Any:
    """Unknown keys are passed over, so that the documents of later releases can be read."""
    given = {each: content[each.name] for each in fields(kind) if isinstance(content, dict) and each.name in content}
    for each, value in given.items():
        if not _is_a(str(each.type), value):
            raise ValueError(f"the {each.name} of {name} cannot be {value!r:.60}")
    try:
        return kind(**{each.name: value for each, value in given.items()})
    except TypeError:
        raise ValueError(f"a part of {name} is missing") from None


def _is_a(annotation: str, value: Any) -> bool:
    if value is None:
        return annotation.endswith("None")
    if annotation.startswith("list"):
        return isinstance(value, list) and len(value) == 2 and all(_is_a("float", each) for each in value)
    if annotation.startswith(("float", "int")):
        return type(value) in (int, float) and 0 <= value < 1e18
    return isinstance(value, str if annotation.startswith("str") else dict)
