"""The manifest that a recording writes."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from .journal import MOST_FIXED_SIZES, RecordedWorkload

HEADER = "# Written by `autotune record`."
Counted = tuple[RecordedWorkload, int]  # with its calls


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Manifests read 1e5 as a number, so text like it needs quotes.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


@dataclass
class Document:
    imports: list[str] = field(default_factory=list)
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by op

    @classmethod
    def of(cls, counted: Iterable[Counted], folder: Path) -> Document:
        """A row for each kind of device and set of equal workloads. It has the dynamic sizes that were called most."""
        groups: dict[tuple[str, str], dict[str, list[Counted]]] = {}
        document, counted = cls(), list(counted)
        for recorded, _ in counted:
            document._add_imports(_relative(each, folder) for each in recorded.imports)
        for recorded, calls in document._add_ranges(counted):
            equals = groups.setdefault((recorded.same_as or recorded.key, recorded.kind), {})
            equals.setdefault(recorded.key, []).append((recorded, calls))
        for (plainest, _), equals in groups.items():
            (first, row), *others = (
                _commonest(equals[key]) for key in sorted(equals, key=lambda key: (key != plainest, key))
            )
            also: dict[str, list[dict[str, Any]]] = {}
            for other, its_row in others:
                inherited = [key for key in ("dtypes", "devices") if its_row.get(key) == row.get(key)]
                also.setdefault(other.op, []).append({key: its_row[key] for key in its_row if key not in inherited})
            if first.takes_calls:
                row["calls"] = sum(calls for group in equals.values() for _, calls in group)
            document.rows.setdefault(first.op, []).append(row | ({"also": also} if also else {}))
        return document

    def _add_ranges(self, counted: list[Counted]) -> list[Counted]:
        """A row with a sweep for each family whose sizes vary. Gives those that are left for rows of their own."""
        families: dict[tuple[str | None, str], list[Counted]] = {}
        for recorded, calls in counted:
            families.setdefault((recorded.family, recorded.kind), []).append((recorded, calls))
        left: list[Counted] = []
        for (family, _), members in families.items():
            own = members if family is None else _fixed_among(members)
            left += own
            if varying := [each for each in members if each not in own] if len(own) < len(members) else []:
                first, sizes = varying[0][0], [each.sizes or {} for each, _ in varying]
                ends = {name: sorted(each[name] for each in sizes) for name in sizes[0]}
                sweep = {name: f"{each[0]}..{each[-1]}" for name, each in ends.items()}
                total = {"calls": sum(calls for _, calls in varying)} if first.takes_calls else {}
                self.rows.setdefault(first.op, []).append({**(first.family_row or {}), "sweep": sweep, **total})
        return left

    def _add_imports(self, imports: Iterable[str]) -> None:
        # Folders go before the modules that are in them. The manifest's own is always on the import path.
        self.imports = sorted({*self.imports, *imports} - {"./"}, key=lambda name: (not name.endswith("/"), name))

    def absorb(self, text: str) -> None:
        """Add another rank's manifest. Raises ValueError, and changes nothing, if the text is no such thing."""
        try:
            other = yaml.safe_load(text)
            imports = [*other.pop("imports", ())]
            rows = [(op, {**row}) for op, entry in other.items() for row in entry["workloads"]]
        except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            raise ValueError("it is no recording") from error
        self._add_imports(imports)
        for op, row in rows:
            ours = self.rows.setdefault(op, [])
            same = next((each for each in ours if _as_compared(each) == _as_compared(row)), None)
            if same is None:
                ours.append(row)
                continue
            if "tensors" in row:  # one rank's file is enough, and ours is then deleted
                same["tensors"] = row["tensors"]
            if "calls" in same:
                same["calls"] += row.get("calls", 1)

    def text(self, header: str) -> str:
        lines = [header, *([f"imports: {_flow(self.imports)}"] if self.imports else [])]
        for op, rows in sorted(self.rows.items()):
            # In a fixed order, so that two recordings can be compared.
            ordered = sorted(rows, key=lambda row: (-row.get("calls", 1), _flow(row)))
            lines += [f"{op}:", "  workloads:", *(f"    - {_flow(row)}" for row in ordered)]
        return "\n".join(lines) + "\n"


def _fixed_among(members: list[Counted]) -> list[Counted]:
    """All, if they have few sizes; and else those whose size has over a quarter of the calls."""
    by_size: Counter[str] = Counter()
    for recorded, calls in members:
        by_size[json.dumps(recorded.sizes)] += calls
    least = 0 if len(by_size) <= MOST_FIXED_SIZES else by_size.total() / 4
    return [(each, calls) for each, calls in members if each.row and by_size[json.dumps(each.sizes)] > least]


def _as_compared(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"calls": 0} | ({"tensors": None} if _names_tensors(row) else {})


def _names_tensors(row: dict[str, Any]) -> bool:
    return str(row.get("tensors")).endswith(".safetensors")


def _commonest(group: list[Counted]) -> tuple[RecordedWorkload, dict[str, Any]]:
    spellings: Counter[str] = Counter()
    for recorded, calls in [each for each in group if _names_tensors(each[0].row)] or group:
        spellings[json.dumps(recorded.row)] += calls
    return group[0][0], json.loads(spellings.most_common(1)[0][0])


def _flow(value: Any) -> str:
    text = yaml.dump(
        value, Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=math.inf, allow_unicode=True
    )
    return text.strip()


def _relative(name: str, folder: Path) -> str:
    if not os.path.isabs(name):
        return name
    # The system resolves `..` after links, so both ends are resolved.
    relative = os.path.relpath(os.path.realpath(name), folder.resolve())
    if name.endswith("/"):
        return f"{relative}/"
    return relative if ".py" in relative else f"./{relative}"
