"""Winners: one readable JSON file per workload and device."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from ..definition.op import Op
from ..definition.registry import BUILT_IN
from ..device import Device
from ..space import Config
from ..versions import version_of
from ..workload import Workload, digest
from .files import Lock, parse_json, report_unusable, write_json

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


@cache
def shipped_folder() -> Path:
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
            if winner := _read(folder / device.name / workload.op / f"{workload.key}.json"):
                yield winner

    def of_op(self, op: str, kind: str) -> Iterator[Winner]:
        """The op's winners on every device of a kind."""
        for folder in self.folders:
            with suppress(OSError):
                for path in sorted(folder.glob(f"*/{op}/*.json")):
                    if (winner := _read(path)) and winner.device.get("kind") == kind:
                        yield winner

    def save(self, workload: Workload, device: Device, winner: Winner) -> None:
        path = self.path(workload, device)
        if path.exists() and _read(path) is None:
            self.set_aside(workload, device)  # a later release may be able to read it
        write_json(path, asdict(winner))

    def set_aside(self, workload: Workload, device: Device) -> None:
        path = self.path(workload, device)
        with suppress(FileNotFoundError):
            os.replace(path, path.with_suffix(".rejected"))

    def lock(self, workload: Workload, device: Device) -> Lock:
        """Held by whoever tunes the workload, so that two tuners never undo each other's winner."""
        return Lock(self.cache_dir / "locks" / f"{device.name}-{workload.key}.lock")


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
