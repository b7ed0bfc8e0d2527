"""Winners: one readable JSON file per workload and device."""

from __future__ import annotations

import heapq
import importlib
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from .. import environment
from ..definition.op import Op
from ..definition.registry import BUILT_IN
from ..device import Device, kind_of
from ..space import Config
from ..versions import version_of
from ..workload import Workload, digest, distance
from .files import Lock, parse_json, report_unusable, write_atomically, write_json
from .index import Index, outline

OTHER_DEVICE = 2.0
"""Added to the distance of a workload that was tuned on another device."""
_SHORTLIST = 64

_JSON_TYPES: dict[str, Any] = {"dict": dict, "Config": dict, "list": list, "str": str, "float": int | float}


@dataclass(frozen=True)
class Winner:
    """The best TileLang config of a workload, even where PyTorch was faster. Times are in microseconds."""

    workload: dict[str, Any]
    row: dict[str, Any]  # the manifest row that gives this workload, with its scalars and dynamic sizes
    device: dict[str, Any]
    template: str
    template_hash: str
    config: Config
    time_us: float
    interval_us: list[float]  # 95% confidence interval of the median
    spread: float  # interquartile range over the median
    torch_us: float | None
    default_us: float | None
    finalists: list[dict[str, Any]]
    tolerances: dict[str, list[float]]
    reference_hash: str
    search: dict[str, Any]
    versions: dict[str, str | None]
    tuned_at: str

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Winner:
        for each in fields(cls):
            annotation, value = str(each.type), document.get(each.name)
            expected = _JSON_TYPES[annotation.removesuffix(" | None").partition("[")[0]]
            if not isinstance(value, expected) and not (value is None and annotation.endswith(" | None")):
                raise ValueError(f"its {each.name} is missing or wrong")
        return cls(**{each.name: document.get(each.name) for each in fields(cls)})  # type: ignore[arg-type]

    @property
    def runner_up(self) -> Config | None:
        """The fastest finalist whose blocks do not wait for each other, which may be the winner itself."""
        plain = [finalist["config"] for finalist in self.finalists if not finalist.get("grid_barrier")]
        return self.config if self.config in plain else next(iter(plain), None)

    @property
    def key(self) -> str:
        return digest(self.workload)

    def has_current_runner_up(self, op: Op, kind: str) -> bool:
        config = self.runner_up
        template = None if config is None else op.template_of(config, kind)
        return template is not None and any(
            finalist["config"] == config and finalist.get("template_hash") == template.hash
            for finalist in self.finalists
        )

    def staleness(self, op: Op, kind: str) -> str | None:
        """Why this winner is only a hint, if it is."""
        template = op.template_of(self.config, kind)
        if template is None or template.hash != self.template_hash:
            return "its template has changed"
        if self.versions.get("tilelang") != version_of("tilelang"):
            return f"it was tuned with TileLang {self.versions.get('tilelang')}"
        return None


def shipped_folder() -> Path:
    """If shipped winners are turned off, a path that holds nothing."""
    return _installed_folder() if environment.switch("AUTOTUNE_SHIPPED_WINNERS") else Path(os.devnull)


@cache
def _installed_folder() -> Path:
    return Path(next(iter(importlib.import_module(f"{BUILT_IN}.cache").__path__)))


class Winners:
    """Reads the user's cache and then the shipped one; writes only the user's."""

    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir
        self.folders = (cache_dir / "winners", shipped_folder())

    def path(self, workload: Workload, device: Device) -> Path:
        return self.folders[0] / device.name / workload.op / f"{workload.key}.json"

    def find(self, workload: Workload, device: Device) -> Iterator[Winner]:
        for folder in self.folders:
            if winner := self._usable(folder / device.name / workload.op / f"{workload.key}.json"):
                yield winner

    def nearest(
        self, workload: Workload, device: Device, shipped_within: float = math.inf
    ) -> list[tuple[float, Winner]]:
        """The op's closest winners on devices of this kind, with their distances, the closest first."""
        described = workload.to_json()
        found = []
        for folder, limit in zip(self.folders, (math.inf, shipped_within), strict=True):
            with suppress(OSError):
                places = sorted(folder.glob(f"*/{workload.op}"))
                for place in (each for each in places if kind_of(each.parent.name) == device.kind):
                    for key in self._shortlist(place, described):
                        winner = self._usable(place / f"{key}.json")
                        if winner and (apart := distance(described, winner.workload)) <= limit:
                            found.append((apart + OTHER_DEVICE * (winner.device["name"] != device.name), winner))
        return sorted(found, key=lambda pair: pair[0])

    def _shortlist(self, place: Path, described: dict[str, Any]) -> list[str]:
        keys = sorted(name.removesuffix(".json") for name in os.listdir(place) if name.endswith(".json"))
        if len(keys) <= _SHORTLIST:
            return keys
        index, own = Index(self.cache_dir, place.parent.name, place.name), outline(described)
        outlines = index.outlines(keys, lambda key: getattr(_read(place / f"{key}.json"), "workload", None))
        return heapq.nsmallest(_SHORTLIST, outlines, key=lambda key: distance(own, outlines[key]))

    def _usable(self, path: Path) -> Winner | None:
        """A shipped winner cannot be removed, so a copy among the user's rejected ones rules it out."""
        winner = _read(path)
        if winner and not path.is_relative_to(self.folders[0]):
            own = self.folders[0].joinpath(*path.parts[-3:])
            with suppress(OSError):  # at the first name that is free
                if any(name.read_bytes() == path.read_bytes() for name in _rejected_names(own)):
                    return None
        return winner

    def save(self, workload: Workload, device: Device, winner: Winner) -> None:
        path = self.path(workload, device)
        if path.exists() and _read(path) is None:
            self.set_aside(workload, device)  # a later release may be able to read it
        write_json(path, asdict(winner))

    def set_aside(self, workload: Workload, device: Device) -> None:
        if (path := self.path(workload, device)).exists():
            os.replace(path, free_rejected_name(path))

    def reject(self, workload: Workload, device: Device, winner: Winner) -> None:
        """It is served no more, be it the user's or a shipped one."""
        own = self.path(workload, device)
        shipped = self.folders[1].joinpath(*own.parts[-3:])
        self.set_aside(workload, device)
        if (other := self._usable(shipped)) and other.config == winner.config:
            write_atomically(free_rejected_name(own), shipped.read_bytes())

    def lock(self, workload: Workload, device: Device) -> Lock:
        """Held by whoever tunes the workload, so that two tuners never undo each other's winner."""
        return Lock(self.cache_dir / "locks" / f"{device.name}-{workload.key}.lock")


def _rejected_names(path: Path) -> Iterator[Path]:
    return (path.with_suffix(f".{number}.rejected" if number else ".rejected") for number in itertools.count())


def free_rejected_name(path: Path) -> Path:
    """`<workload>.rejected`. An earlier file of that name moves on to `<workload>.1.rejected`."""
    rejected, free = next(_rejected_names(path)), next(name for name in _rejected_names(path) if not name.exists())
    if free != rejected:
        os.replace(rejected, free)
    return rejected


def _read(path: Path) -> Winner | None:
    try:
        winner = Winner.from_json(parse_json(path.read_bytes()))
        if winner.key != path.stem or winner.device.get("name") != path.parent.parent.name:
            raise ValueError("it is the winner of another workload or device")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        report_unusable(path, error)
        return None
    return winner
