"""Winners: one readable JSON file per workload and device."""

from __future__ import annotations

import heapq
import importlib
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from ..core import environment
from ..core.device import Device, kind_of
from ..core.space import Config, config_key
from ..core.workload import SHARED_DIGITS, Workload, distance, doublings_apart, key_of
from ..definition import registry
from ..definition.families import BUILT_IN
from .files import Lock, parse_json, report_unusable, write_atomically, write_json
from .index import Index, outline

OTHER_DEVICE = 2.0
"""Added to the distance of a workload that was tuned on another device."""
SHORT = 8
"""How much of each trial's program a winner keeps, as `search["programs"]`."""
_SHORTLIST = 64

_JSON_TYPES: dict[str, Any] = {"dict": dict, "Config": dict, "list": list, "str": str, "float": int | float}


@dataclass(frozen=True)
class Winner:
    """The best TileLang config of a workload, even where PyTorch was faster. Times are in microseconds."""

    workload: dict[str, Any]
    row: dict[str, Any]  # the manifest row that gives this workload, with its scalars and dynamic sizes
    device: dict[str, Any]
    template: str
    config: Config
    time_us: float
    interval_us: list[float]  # 95% confidence interval of the median
    spread: float  # interquartile range over the median
    torch_us: float | None
    default_us: float | None
    finalists: list[dict[str, Any]]  # each with its `program`, and the `built_with` and `sizes` that were checked
    tolerances: dict[str, list[float]]
    reference_hash: str
    search: dict[str, Any]
    versions: dict[str, str | None]
    tuned_at: str
    origin: str | None = None  # of its op
    torch_host_us: float | None = None  # how long PyTorch's call keeps the host busy; each finalist has its `host_us`
    torch_between_us: float | None = None  # in the middle of its range of sizes; each finalist has its `between_us`
    path: Path | None = field(default=None, compare=False)

    @classmethod
    def from_json(cls, document: dict[str, Any], path: Path | None = None) -> Winner:
        stored = [each for each in fields(cls) if each.compare]
        for each in stored:
            annotation, value = str(each.type), document.get(each.name)
            expected = _JSON_TYPES[annotation.removesuffix(" | None").partition("[")[0]]
            if not isinstance(value, expected) and not (value is None and annotation.endswith(" | None")):
                raise ValueError(f"its {each.name} is missing or wrong")
        if not all(isinstance(each, dict) and isinstance(each.get("config"), dict) for each in document["finalists"]):
            raise ValueError("its finalists are wrong")
        return cls(**{each.name: document.get(each.name) for each in stored}, path=path)  # type: ignore[arg-type]

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "path"}

    def finalist(self, config: Config) -> dict[str, Any] | None:
        return next((each for each in self.finalists if config_key(each["config"]) == config_key(config)), None)

    def time_of(self, config: Config) -> float:
        return self.time_us if config == self.config else (self.finalist(config) or {})["time_us"]

    @property
    def program(self) -> str | None:
        return (self.finalist(self.config) or {}).get("program")

    @property
    def check(self) -> str:
        """What is known of its results: that it "matches the reference", say, or "agrees with the other configs"."""
        return str(self.search.get("check", "matches the reference"))

    @property
    def is_drop_in(self) -> bool:
        """Whether a call of TileLang's tuner made it. Its workload's key then holds its program."""
        return "call" in self.search

    @property
    def given(self) -> str | None:
        """The `name_of_given` of the tensors that it was tuned on, unless those were generated."""
        return self.search.get("given")

    @property
    def kept(self) -> str:
        """Which of those its check could not replace with generated ones: `none`, `integers` or `all`."""
        return self.given.rpartition(":")[2] if isinstance(self.given, str) else "none"

    @property
    def runner_up(self) -> Config | None:
        """The fastest finalist whose blocks do not wait for each other, which may be the winner itself."""
        plain = [finalist["config"] for finalist in self.finalists if not finalist.get("grid_barrier")]
        return self.config if self.config in plain else next(iter(plain), None)

    @property
    def key(self) -> str:
        return key_of(self.workload)

    @property
    def sizes(self) -> dict[str, int]:
        """The dynamic sizes at which it was timed."""
        found: dict[str, int] = {}
        for name, spec in self.workload["tensors"].items():
            if isinstance(shape := self.row.get(f"{name}_shape"), list):
                pairs = zip(spec["shape"], shape, strict=False)
                found |= {symbol: size for symbol, size in pairs if isinstance(symbol, str) and type(size) is int}
        return found

    def is_of(self, workload: Workload) -> bool:
        """At whatever dynamic sizes."""
        return self.key[:SHARED_DIGITS] == workload.key[:SHARED_DIGITS]


def shipped_folder() -> Path:
    """Of the built-in ops. If their winners are turned off, a path that holds nothing."""
    return _installed_folder() if environment.switch("AUTOTUNE_SHIPPED_WINNERS") else Path(os.devnull)


@cache
def _installed_folder() -> Path:
    return Path(next(iter(importlib.import_module(f"{BUILT_IN}.cache").__path__)))


class Winners:
    """Reads the user's cache and then the shipped winners; writes only the user's."""

    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir
        self.folder = cache_dir / "winners"

    def shipped_folders(self, op: str | None = None) -> list[Path]:
        """Ours, and those that libraries have declared for this op or for any."""
        return [shipped_folder(), *(each for each in registry.winner_folders(op) if each != self.folder)]

    def shipped_for(self, path: Path) -> list[Path]:
        """The shipped winners of the workload and device that a file is named after."""
        paths = (first_of(folder.joinpath(*path.parts[-3:])) for folder in self.shipped_folders(path.parent.name))
        return list(filter(os.path.exists, paths))

    def path(self, workload: Workload, device: Device) -> Path:
        return self.folder / device.name / workload.op / f"{workload.key}.json"

    def find(self, workload: Workload, device: Device) -> Iterator[Winner]:
        """There may be several, of ops that share a name."""
        return self._find(self.path(workload, device))

    def in_all_ranges(self, workload: Workload, device: Device) -> list[Winner]:
        """Those of the workload at any dynamic sizes."""
        own = self.path(workload, device)
        places = (folder.joinpath(*own.parts[-3:-1]) for folder in (self.folder, *self.shipped_folders(workload.op)))
        names = {first_of(path).name for place in places for path in place.glob(f"{own.name[:SHARED_DIGITS]}*.json")}
        return [winner for name in sorted(names) for winner in self._find(own.with_name(name))]

    def has_any(self, op: str, kind: str) -> bool:
        """For any workload of the op, on any device of this kind."""
        places = (place for folder in (self.folder, *self.shipped_folders(op)) for place in folder.glob(f"*/{op}"))
        return any(kind_of(place.parent.name) == kind and any(place.glob("*.json")) for place in places)

    def shapes(self, op: str, tensor: str) -> Iterator[tuple[Any, ...]]:
        """Those that one argument has in the op's winners, on any device."""
        for folder in (self.folder, *self.shipped_folders(op)):
            for winner in filter(None, map(_read, folder.glob(f"*/{op}/*.json"))):
                if spec := winner.workload["tensors"].get(tensor):
                    yield tuple(spec["shape"])

    def stored_as(self, workload: Workload, device: Device) -> Workload:
        """What tuning it stores a winner for. A winner whose key has no ranges is that of the ones it was timed in."""
        if workload.is_ranged or not (sizes := workload.dynamic_sizes):
            return workload
        is_taken = any(not doublings_apart(each.sizes, sizes) for each in self.find(workload, device))
        return workload if is_taken else workload.ranged()

    def _find(self, own: Path) -> Iterator[Winner]:
        for path in [*siblings(own), *self.shipped_for(own)]:
            if winner := self._usable(path):
                yield winner

    def nearest(
        self, workload: Workload, device: Device, shipped_within: float = math.inf
    ) -> list[tuple[float, Winner]]:
        """The op's closest winners on devices of this kind, with their distances, the closest first."""
        described = workload.ranged().to_json()
        found = []
        for folder in (self.folder, *self.shipped_folders(workload.op)):
            limit = math.inf if folder == self.folder else shipped_within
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
        if winner and not path.is_relative_to(self.folder):
            own = self.folder.joinpath(*path.parts[-3:])
            with suppress(OSError):  # at the first name that is free
                if any(name.read_bytes() == path.read_bytes() for name in _rejected_names(own)):
                    return None
        return winner

    def save(self, workload: Workload, device: Device, winner: Winner, incumbent: Winner | None = None) -> Winner:
        """It replaces the incumbent, or else the winner of an earlier template of its op; never another op's."""
        first = self.path(workload, device)
        if first.exists() and _read(first) is None:
            self.set_aside(first)  # a later release may be able to read it
        others = [each for path in siblings(first) if (each := _read(path))]
        replaced = [each for each in others if each == incumbent]
        replaced += [
            each for each in others if (each.origin, each.reference_hash) == (winner.origin, winner.reference_hash)
        ]
        path = (replaced and replaced[0].path) or free_name(first)
        write_json(path, winner.to_json())
        return replace(winner, path=path)

    def is_own(self, winner: Winner) -> bool:
        return winner.path is not None and winner.path.is_relative_to(self.folder)

    def set_aside(self, path: Path) -> Path:
        os.replace(path, rejected := free_rejected_name(path))
        return rejected

    def reject(self, winner: Winner) -> Path:
        """It is served no more, be it the user's or a shipped one. Gives the file in which it is kept."""
        assert winner.path is not None
        own = first_of(self.folder.joinpath(*winner.path.parts[-3:]))
        for shipped in self.shipped_for(own):
            if (other := self._usable(shipped)) and other.config == winner.config:
                write_atomically(free_rejected_name(own), shipped.read_bytes())
        return (
            self.set_aside(winner.path) if self.is_own(winner) and winner.path.exists() else next(_rejected_names(own))
        )

    def lock(self, workload: Workload, device: Device) -> Lock:
        """Held by whoever tunes the workload, so that two tuners never undo each other's winner."""
        return Lock(self.cache_dir / "locks" / f"{device.name}-{workload.key}.lock")


def first_of(path: Path) -> Path:
    """`<workload>.json`, for any file that is named after the workload."""
    return path.with_name(f"{path.name.partition('.')[0]}.json")


def siblings(path: Path) -> list[Path]:
    """The workload's winner files in this folder."""
    first = first_of(path)
    with suppress(OSError):
        names = [
            name for name in os.listdir(path.parent) if name.startswith(f"{first.stem}.") and name.endswith(".json")
        ]
        return [path.with_name(name) for name in sorted(names, key=lambda name: (len(name), name))]
    return []


def free_name(first: Path) -> Path:
    names = (first.with_suffix(f".{number}.json" if number else ".json") for number in itertools.count())
    return next(name for name in names if not name.exists())


def _rejected_names(path: Path) -> Iterator[Path]:
    return (
        first_of(path).with_suffix(f".{number}.rejected" if number else ".rejected") for number in itertools.count()
    )


def free_rejected_name(path: Path) -> Path:
    """`<workload>.rejected`. An earlier file of that name moves on to `<workload>.1.rejected`."""
    rejected, free = next(_rejected_names(path)), next(name for name in _rejected_names(path) if not name.exists())
    if free != rejected:
        os.replace(rejected, free)
    return rejected


def _read(path: Path) -> Winner | None:
    try:
        winner = Winner.from_json(parse_json(path.read_bytes()), path)
        if winner.key != first_of(path).stem or winner.device.get("name") != path.parent.parent.name:
            raise ValueError("it is the winner of another workload or device")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        report_unusable(path, error)
        return None
    return winner
