"""The file of results, and the table that is made from it. Nothing here imports PyTorch."""

import json
import os
import re
from datetime import date
from pathlib import Path
from typing import Any

from plan import MODELS, MODES, Job

Document = dict[str, Any]
_KEY = ("part", "name", "device", "tuned")
_OPENING, _CLOSING = "<!-- models -->", "<!-- /models -->"


class Results:
    """A run adds to what the file holds, if that is of the same machine and variations."""

    def __init__(self, path: Path, must_exist: bool = False) -> None:
        self.path, self.has_failure = path, False
        self.document: Document = {"machine": {}, "variations": None, "runs": [], "results": []}
        if must_exist or path.exists():
            try:
                stored = json.loads(path.read_bytes())
            except ValueError:
                stored = None
            if not isinstance(stored, dict) or stored.keys() != self.document.keys():
                raise ValueError(f"{path} holds no results of this benchmark; name another --output")
            self.document = stored

    def begin(self, variations: dict[str, Any], flags: list[str]) -> None:
        if self.document["results"] and self.document["variations"] != variations:
            raise ValueError(f"{self.path} is of the variations {self.document['variations']}; name another --output")
        self.document["variations"] = variations
        self.document["runs"].append({"date": date.today().isoformat(), "flags": flags})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def note_machine(self, machine: dict[str, Any]) -> None:
        known = self.document["machine"]
        if changed := [key for key in machine if known.get(key, machine[key]) != machine[key]]:
            raise ValueError(f"{self.path} was measured with {changed[0]} {known[changed[0]]}; name another --output")
        known.update(machine)

    def add(self, job: Job, figures: dict[str, Any]) -> None:
        """A failure costs no figure that was measured before it."""
        key = {name: getattr(job, name) for name in _KEY}
        earlier = find(self.document, **key)
        self.has_failure |= "failure" in figures
        result = {**key, **(earlier if "failure" in figures else {}), **figures}
        self.document["results"] = [each for each in self.document["results"] if each is not earlier] + [result]
        self._write()

    def _write(self) -> None:
        partial = self.path.with_name(f".{self.path.name}")
        partial.write_text(json.dumps(self.document, indent=1) + "\n")
        os.replace(partial, self.path)


def select(document: Document, **key: Any) -> list[dict[str, Any]]:
    """In the order of the six models, and then by name."""
    found = [each for each in document["results"] if all(each[name] == value for name, value in key.items())]
    return sorted(found, key=lambda each: ([*MODELS, each["name"]].index(each["name"]), each["name"]))


def find(document: Document, **key: Any) -> dict[str, Any]:
    return next(iter(select(document, **key)), {})


def describe_machine(document: Document) -> str:
    machine = document["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine.get("versions", {}).items() if version)
    hardware = filter(
        None, [machine.get("card"), machine.get("cpu") and f"{machine['cores']} cores of {machine['cpu']}"]
    )
    variations = document["variations"] and f"variations {document['variations']}"
    return "; ".join(filter(None, [*hardware, versions, variations]))


def headline(document: Document) -> str:
    """In Markdown: a row for each model, and a column for each way of running it that was measured."""
    timed = [each for each in select(document) if each["part"] in MODES and "ratio" in each]
    if not timed:
        return "No model has been timed."
    ways = [(mode, device, tuned) for device in ("cuda", "cpu") for mode in MODES for tuned in (False, True)]
    cells = {(each["name"], (each["part"], each["device"], each["tuned"])): each for each in timed}
    ways = [way for way in ways if any(key[1] == way for key in cells)]
    rows = [["model", *(mode + " on the CPU" * (kind == "cpu") + ", tuned" * tuned for mode, kind, tuned in ways)]]
    rows.append(["---"] * len(rows[0]))
    for name in dict.fromkeys(each["name"] for each in timed):
        rows.append([name, *(_cell(cells.get((name, way))) for way in ways)])
    note = "A training step's ms, unpatched and patched, and the median speed-up over rounds in which they took turns."
    note += " A star: kernels were still being built." * any(each.get("still_building") for each in timed)
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", note, f"{describe_machine(document)}."])


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    times, star = result["wall_ms"], " \\*" * result.get("still_building", False)
    return f"{times['unpatched']:.1f}, {times['patched']:.1f}: **{1 / result['ratio']:.2f}**{star}"


def fill_page(page: Path, document: Document) -> None:
    table = f"{_OPENING}\n{headline(document)}\n{_CLOSING}"
    text, count = re.subn(f"(?s){_OPENING}.*?{_CLOSING}", lambda found: table, page.read_text(encoding="utf-8"))
    if not count:
        raise ValueError(f"{page} lacks the marks {_OPENING} and {_CLOSING}; put them where the table belongs")
    page.write_text(text, encoding="utf-8")
