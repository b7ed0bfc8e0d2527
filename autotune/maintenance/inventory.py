"""The winner files of a cache, and what state each is in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..backends.request import Request
from ..definition import registry
from ..definition.op import Op
from ..definition.tolerance import tightened, tolerances
from ..device import Device, choose
from ..errors import ArgumentError, UnsupportedError, warn_once
from ..manifest.rows import workloads_of
from ..space import Config
from ..store.files import LaterFormatError, parse_json
from ..store.winners import Winner, Winners
from ..tuning.options import Options
from ..versions import version_of
from ..workers.task import Task
from ..workload import Workload
from .selection import Selection


@dataclass(frozen=True, eq=False)
class Stored:
    """A winner file. `status` is `current`, `stale`, `unknown` (its op is not imported), `later` or `damaged`."""

    path: Path
    shipped: bool
    status: str
    reason: str | None = None
    winner: Winner | None = None
    runnable: Runnable | None = None  # if its template is the one that we have


@dataclass(frozen=True, eq=False)
class Runnable:
    op: Op
    workload: Workload
    device: Device
    configs: list[Config]  # the winner, and its runner-up if that is another and is up to date
    inputs: str | None

    def key(self, config: Config) -> str:
        return Request(self.op, self.workload, config, self.device, self.op.output_specs(self.workload)).key

    def task(self, cache_dir: Path) -> Task:
        return Task.of(self.op, self.workload, self.device, cache_dir, self.inputs, Options())

    def here(self) -> Runnable | None:
        """The same on this machine's device of that name, whose binaries dispatch would look for."""
        return next((replace(self, device=each) for each in _local(self.device) if each.name == self.device.name), None)

    def on(self, device: Device) -> Runnable:
        return replace(self, device=device)


def _local(like: Device) -> Iterator[Device]:
    if like.kind == "cpu":
        yield choose("cpu", like.units)
        return
    for index in range(torch.cuda.device_count()):
        try:
            yield choose(f"cuda:{index}")
        except UnsupportedError:
            continue


def stored_winners(cache_dir: Path, selection: Selection, shipped: bool = True) -> list[Stored]:
    own, others = Winners(cache_dir).folders
    found = [inspect(path) for path in selection.files(own, "*.json")]
    return found + [inspect(path, shipped=True) for path in selection.files(others, "*.json") if shipped]


def inspect(path: Path, shipped: bool = False) -> Stored:
    """The file's name of an op is only looked up: no code is run because a cache names it."""
    try:
        winner = Winner.from_json(parse_json(path.read_bytes()))
        device = Device(
            **{each.name: winner.device[each.name] for each in fields(Device) if each.name in winner.device}
        )
        place = (path.parent.parent.name, path.parent.name, path.name.partition(".")[0])
        if (device.name, winner.workload["op"], winner.key) != place or winner.device["name"] != device.name:
            raise ValueError("it is the winner of another workload or device")
        runner_up = winner.runner_up
        if not (winner.time_us > 0 and winner.interval_us[1] > 0 and name_of(winner)):
            raise ValueError("its time is no positive number")
    except LaterFormatError as error:
        return Stored(path, shipped, "later", f"a later release wrote it: {error}")
    except (OSError, ValueError) as error:
        return Stored(path, shipped, "damaged", str(error))
    except (LookupError, TypeError, AttributeError, StopIteration):
        return Stored(path, shipped, "damaged", "a part of it is missing or wrong")
    op = registry.names().get(place[1])
    if op is None or op.name != place[1]:
        return Stored(path, shipped, "unknown", f"{place[1]} is not built in; name its file with --import", winner)
    try:
        if reason := winner.staleness(op, device.kind):
            return Stored(path, shipped, "stale", f"{reason}; tune it again", winner)
        workload = next((each for each in workloads_of(op, winner.row) if each.key == winner.key), None)
        if workload is None:
            raise ArgumentError("its row now gives another workload")
        inputs = winner.row.get("inputs") if winner.row.get("inputs") in [*op.inputs] else None
        configs = [winner.config]
        if runner_up is not None and runner_up != winner.config and winner.has_current_runner_up(op, device.kind):
            configs.append(runner_up)
        runnable = Runnable(op, workload, device, configs, inputs)
        runnable.key(winner.config)
        if tightened(tolerances(op, workload), winner.tolerances):
            return Stored(path, shipped, "stale", "it passed a looser tolerance; tune it again", winner, runnable)
    except Exception as error:  # from the op's own callbacks too
        return Stored(path, shipped, "stale", f"{op.name} no longer takes this workload: {error}", winner)
    return Stored(path, shipped, "current", None, winner, runnable)


def name_of(winner: Winner) -> str:
    """For people, and not always unique: the first tensor, and the flags that are on."""
    first = next(iter(winner.workload["tensors"].values()))
    flags = [name for name, value in winner.workload["statics"].items() if value is True]
    shape = "x".join(map(str, first["shape"])) or "scalar"
    return "-".join([shape, first["dtype"], *["strided"] * ("strides" in first), *flags])


def is_of_our_tilelang(winner: Winner) -> bool:
    return winner.versions.get("tilelang") == version_of("tilelang")


@contextmanager
def workload_lock(cache_dir: Path, path: Path) -> Iterator[None]:
    """The lock that a tuner holds, for the workload that a winner file or a trial log is named after."""
    named: Any = SimpleNamespace(key=path.name.partition(".")[0], name=path.parent.parent.name)
    lock = Winners(cache_dir).lock(named, named)
    if not lock.acquire(wait=False):
        warn_once(f"waiting for the process that is tuning {path.parent.name} on {named.name}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
