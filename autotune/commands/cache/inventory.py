"""The winner files of a cache, and what state each is in."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ...backends.request import Request
from ...core.device import Device, choose
from ...core.errors import ArgumentError, ManifestError, UnsupportedError, warn_once
from ...core.space import Config, config_key
from ...core.versions import version_of
from ...core.workload import Workload
from ...definition import registry
from ...definition.op import Op
from ...definition.tolerance import tightened, tolerances
from ...manifest.options import TuningOptions
from ...manifest.rows import workloads_of
from ...store.binaries import Binaries, Binary
from ...store.files import LaterFormatError, parse_json
from ...store.standing import FAILS, is_foreign, staleness
from ...store.winners import Winner, Winners, first_of
from ...workers.task import Task
from .selection import Selection


@dataclass(frozen=True, eq=False)
class Stored:
    """A winner file. `status` is `current`, `stale`, `unknown` (its op is not imported), `later` or `damaged`."""

    path: Path
    shipped: bool
    status: str
    reason: str | None = None
    winner: Winner | None = None
    runnable: Runnable | None = None  # if its program is the one that we have


@dataclass(frozen=True, eq=False)
class Runnable:
    op: Op
    workload: Workload
    device: Device
    configs: list[Config]  # the winner, and its runner-up if that is another and is up to date
    inputs: str | None
    binaries: Binaries

    def request(self, config: Config) -> Request:
        return Request.of(self.op, self.workload, config, self.device)

    def name(self, config: Config) -> Hashable:
        """Tells kernels apart with no trace."""
        return self.op, self.workload.key, config_key(config), self.device

    def key(self, config: Config) -> str:
        return self.binaries.key(self.request(config))

    def binary(self, config: Config) -> Binary | None:
        request = self.request(config)
        return self.binaries.find(request) if self.binaries.programs.may_be_stored(request) else None

    def task(self) -> Task:
        return Task.of(self.op, self.workload, self.device, self.binaries.cache_dir, self.inputs, TuningOptions())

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
    """A stale winner is left out if its workload has been tuned again."""
    (own, others), binaries = Winners(cache_dir).folders, Binaries(cache_dir)
    found = [inspect(path, binaries) for path in selection.files(own, "*.json")]
    renewed = {first_of(each.path) for each in found if each.status == "current"}
    found = [each for each in found if each.status != "stale" or first_of(each.path) not in renewed]
    return found + [inspect(path, binaries, shipped=True) for path in selection.files(others, "*.json") if shipped]


def inspect(path: Path, binaries: Binaries | None = None, shipped: bool = False) -> Stored:
    """The file's name of an op is only looked up: no code is run because a cache names it."""
    try:
        winner = Winner.from_json(parse_json(path.read_bytes()), path)
        device = device_of(winner)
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
        workload = workload_of(winner, op)
        inputs = winner.row.get("inputs") if winner.row.get("inputs") in [*op.inputs] else None
        runnable = Runnable(op, workload, device, [winner.config], inputs, binaries or Binaries(Path(os.devnull)))
        programs = runnable.binaries.programs
        if not (reason := staleness(winner, runnable.request(winner.config), programs)):
            programs.of(runnable.request(winner.config))
            if runner_up not in (None, winner.config) and not staleness(
                winner, runnable.request(runner_up or {}), programs
            ):
                runnable.configs.append(runner_up or {})
            if winner.program and tightened(tolerances(op, workload), winner.tolerances):
                return Stored(path, shipped, "stale", "it passed a looser tolerance; tune it again", winner, runnable)
            return Stored(path, shipped, "current", None, winner, runnable)
        reason += "; tune it again"
    except (ArgumentError, ManifestError) as error:
        reason = f"{op.name} no longer takes this workload: {error}"
    except Exception as error:  # from the op's own callbacks
        reason = f"{FAILS}: {error}"
    if is_foreign(winner, op):
        return Stored(
            path, shipped, "unknown", f"it is of another op called {op.name}; name its file with --import", winner
        )
    return Stored(path, shipped, "stale", reason, winner)


def device_of(winner: Winner) -> Device:
    return Device(**{each.name: winner.device[each.name] for each in fields(Device) if each.name in winner.device})


def workload_of(winner: Winner, op: Op) -> Workload:
    if (workload := next((each for each in workloads_of(op, winner.row) if each.key == winner.key), None)) is None:
        raise ArgumentError("its row now gives another workload")
    return workload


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
