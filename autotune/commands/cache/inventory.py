"""The winner files of a cache, and what state each is in."""

from __future__ import annotations

import importlib
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...backends.request import Request, binary_key
from ...core.architectures import cards_here
from ...core.device import Device, choose
from ...core.errors import ArgumentError, MachineError, ManifestError, warn_once
from ...core.space import Config
from ...core.versions import version_of
from ...core.workload import Workload
from ...definition import registry
from ...definition.op import Op
from ...definition.tolerance import tightened, tolerances
from ...manifest.names import Named, name_of, told_apart
from ...manifest.options import TuningOptions
from ...manifest.rows import workloads_of
from ...store.binaries import Binaries, Binary
from ...store.files import LaterFormatError, parse_json
from ...store.validity import FAILS, is_foreign, staleness
from ...store.winners import Winner, Winners, first_of
from ...workers.builds import fatal_among
from ...workers.pool import WorkerPool
from ...workers.task import Candidate, Task
from .selection import Selection


@dataclass(frozen=True, eq=False)
class Stored:
    """A winner file. `status` is `current`, `stale`, `unknown` (its op is not imported), `later` or `damaged`."""

    path: Path
    shipped: bool
    status: str
    reason: str | None = None
    winner: Winner | None = None
    kernels: WinnerKernels | None = None  # if its program is the one that we have
    template_fails: bool = False  # perhaps only for want of a variable or a file
    recorded: Mapping[str, Binary] = field(default_factory=dict)  # with no op: its finalists' binaries, by program
    name: str = ""  # from `stored_winners`: no other workload of its op and device has it

    @property
    def recorded_binary(self) -> Binary | None:
        return self.recorded.get(self.winner.program or "") if self.winner else None


@dataclass(frozen=True, eq=False)
class WinnerKernels:
    """The configs that serve a workload, and their binaries."""

    op: Op
    workload: Workload
    device: Device
    configs: list[Config]  # the winner, and then those that may have to serve in its place
    inputs: str | None
    binaries: Binaries

    def request(self, config: Config) -> Request:
        return Request.of(self.op, self.workload, config, self.device)

    def key(self, config: Config) -> str:
        return self.binaries.key(self.request(config))

    def binary(self, config: Config) -> Binary | None:
        request = self.request(config)
        return self.binaries.find(request) if self.binaries.programs.may_be_stored(request) else None

    def unbuilt(self) -> list[Request]:
        return [self.request(config) for config in self.configs if not self.binary(config)]

    def task(self, timeout: float) -> Task:
        return Task.of(self.op, self.workload, self.device, self.binaries.cache_dir, self.inputs, timeout)

    def candidates(self, task: Task, outcomes: Mapping[Hashable, object]) -> list[Candidate]:
        """`outcomes` has the binaries of those that were unbuilt."""
        candidates = []
        for config in self.configs:
            if not isinstance(binary := outcomes.get(self.request(config).name) or self.binary(config), Binary):
                raise MachineError(f"a binary of {self.op.name} has gone from the cache")
            candidates.append(task.candidate(config, binary))
        return candidates

    def here(self) -> WinnerKernels | None:
        """The same on this machine's device of that name, whose binaries dispatch would look for."""
        return next((replace(self, device=each) for each in _local(self.device) if each.name == self.device.name), None)


def _local(like: Device) -> list[Device]:
    return [choose("cpu", like.units)] if like.kind == "cpu" else cards_here()


def stored_winners(cache_dir: Path, selection: Selection, shipped: bool = True) -> list[Stored]:
    """A stale winner is left out if its workload has been tuned again."""
    winners, binaries = Winners(cache_dir), Binaries(cache_dir)
    paths, others = selection.files(winners.folder, "*.json"), []
    for folder in winners.shipped_folders() if shipped else ():
        others += [
            path for path in selection.files(folder, "*.json") if folder in winners.shipped_folders(path.parent.name)
        ]
    faults = fatal_to_inspect([*paths, *others], binaries)
    found = [inspect(path, binaries, fault=faults.get(path)) for path in paths]
    renewed = {first_of(each.path) for each in found if each.status == "current"}
    found = [each for each in found if each.status != "stale" or first_of(each.path) not in renewed]
    return _with_names(found + [inspect(path, binaries, shipped=True, fault=faults.get(path)) for path in others])


def _with_names(found: Sequence[Stored]) -> list[Stored]:
    names: dict[Stored, str] = {}
    for device in {each.path.parts[-3] for each in found}:
        own = {each: named_winner(each.winner) for each in found if each.winner and each.path.parts[-3] == device}
        names |= zip(own, told_apart([*own.values()]), strict=True)
    return [replace(each, name=names.get(each, first_of(each.path).stem)) for each in found]


def fatal_to_inspect(paths: Sequence[Path], binaries: Binaries) -> dict[Path, str]:
    """Inspecting traces a winner's template. A user's may hang or crash, so a copy of this process goes first."""
    known = registry.names()
    risky = [path for path in paths if (op := known.get(path.parent.name)) and not registry.is_built_in(op)]
    if risky:
        importlib.import_module("autotune.backends.elaborate")  # once, and not in the copy too
    with WorkerPool() as pool:
        fatal = fatal_among(pool, [partial(inspect, path, binaries) for path in risky], TuningOptions().build_timeout)
    return {risky[index]: cause for index, cause in fatal.items()}


def inspect(path: Path, binaries: Binaries | None = None, shipped: bool = False, fault: str | None = None) -> Stored:
    """The op that a file names is only looked up, and never imported. `fault` says why it must not be traced."""
    try:
        winner = Winner.from_json(parse_json(path.read_bytes()), path)
        device = device_of(winner)
        place = (path.parent.parent.name, path.parent.name, path.name.partition(".")[0])
        if (device.name, winner.workload["op"], winner.key) != place or winner.device["name"] != device.name:
            raise ValueError("it is the winner of another workload or device")
        runner_up = winner.runner_up
        if not (winner.time_us > 0 and winner.interval_us[1] > 0 and named_winner(winner).name):
            raise ValueError("its time is no positive number")
    except LaterFormatError as error:
        return Stored(path, shipped, "later", f"a later release wrote it: {error}")
    except (OSError, ValueError) as error:
        return Stored(path, shipped, "damaged", str(error))
    except (LookupError, TypeError, AttributeError, StopIteration):
        return Stored(path, shipped, "damaged", "a part of it is missing or wrong")
    if winner.is_drop_in and is_of_our_tilelang(winner):  # an edit to its kernel makes another workload
        return Stored(path, shipped, "current", None, winner, recorded=_recorded(winner, device, binaries))
    if winner.is_drop_in:
        return Stored(path, shipped, "stale", f"it was tuned with TileLang {winner.versions.get('tilelang')}", winner)
    op = registry.names().get(place[1])
    if op is None or op.name != place[1]:
        return Stored(path, shipped, "unknown", f"{place[1]} is not built in; name its file with --import", winner)
    if fault:
        return Stored(path, shipped, "stale", f"{FAILS}: {fault}", winner, template_fails=True)
    try:
        workload = workload_of(winner, op)
        inputs = winner.row.get("inputs") if winner.row.get("inputs") in [*op.inputs] else None
        kernels = WinnerKernels(op, workload, device, [winner.config], inputs, binaries or Binaries(Path(os.devnull)))
        programs = kernels.binaries.programs
        if not (reason := staleness(winner, kernels.request(winner.config), programs)):
            programs.of(kernels.request(winner.config))
            if runner_up not in (None, winner.config) and not staleness(
                winner, kernels.request(runner_up or {}), programs
            ):
                kernels.configs.append(runner_up or {})
            if winner.program and tightened(tolerances(op, workload), winner.tolerances):
                return Stored(path, shipped, "stale", "it passed a looser tolerance; tune it again", winner, kernels)
            return Stored(path, shipped, "current", None, winner, kernels)
        reason += "; tune it again"
    except (ArgumentError, ManifestError) as error:
        reason = f"{op.name} no longer takes this workload: {error}"
    except Exception as error:  # from the op's own callbacks
        reason = f"{FAILS}: {error}"
    if is_foreign(winner, op):
        return Stored(
            path, shipped, "unknown", f"it is of another op called {op.name}; name its file with --import", winner
        )
    return Stored(path, shipped, "stale", reason, winner, template_fails=reason.startswith(FAILS))


def _recorded(winner: Winner, device: Device, binaries: Binaries | None) -> dict[str, Binary]:
    """The latest build of each."""
    keys = (binary_key(str(each.get("program")), winner.workload["op"], device) for each in winner.finalists)
    builds = (each for key in keys if binaries for each in reversed(binaries.builds(key)))
    return {each.program: each for each in builds if each.library.exists()}


def device_of(winner: Winner) -> Device:
    return Device(**{each.name: winner.device[each.name] for each in fields(Device) if each.name in winner.device})


def workload_of(winner: Winner, op: Op) -> Workload:
    forms = (form for each in workloads_of(op, winner.row) for form in (each, each.ranged()))
    if (workload := next((each for each in forms if each.key == winner.key), None)) is None:
        raise ArgumentError("its row now gives another workload")
    return workload


def named(workload: Mapping[str, Any], sizes: Mapping[str, int], origin: str | None, tuned_at: str) -> Named:
    """Kernels that take the same arguments are told apart by their file, or else by when they were tuned."""
    return Named(name_of(workload, sizes), workload, {"in": origin and Path(origin).name, "tuned": tuned_at[:19]})


def named_winner(winner: Winner) -> Named:
    return named(winner.workload, winner.sizes, winner.origin, winner.tuned_at)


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
