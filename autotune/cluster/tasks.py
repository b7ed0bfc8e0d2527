"""What runs on a cluster's nodes. A Ray worker serves one driver, so what it keeps between tasks is that run's."""

from __future__ import annotations

import os
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import ray
import torch

from ..backends import BACKENDS
from ..backends.request import Request
from ..checking.given import MemoryFile
from ..core.device import Device, choose
from ..core.errors import AutotuneError, AutotuneWarning, DefinitionError
from ..core.versions import all_versions
from ..core.workload import Workload
from ..definition import registry
from ..definition.op import Op
from ..definition.reference import reference_hash
from ..manifest.loading import Entry
from ..manifest.options import TuningOptions
from ..manifest.origin import Origin
from ..manifest.tensor_files import TensorFile
from ..store.winners import Winner
from ..tuning.local import LocalExecutor
from ..tuning.results import TuningResult
from ..tuning.run import Run
from ..workers.pool import WorkerPool
from .cache_files import CacheFiles, binaries_of, unpack
from .code import Code

_pool = WorkerPool()  # its servers end with this process, and take their folders with them
_ops: dict[Origin, Op] = {}


@dataclass(frozen=True)
class RemoteStudy:
    ticket: int  # marks its messages: None when it starts, and then each trial
    origin: Origin
    entry: Entry  # with no op, since TileLang's objects do not pickle
    device: Device
    options: TuningOptions  # its time limit is all that the run has left
    share: float  # of that time, which it passes only until a config has worked
    history: CacheFiles
    tensors: bytes | None  # the file that its row names


@dataclass(frozen=True)
class Outcome:
    result: TuningResult
    winner: Winner | None  # None if it has none of its own
    has_rejected: bool  # the winner that it began with
    binaries: CacheFiles
    warnings: list[str]


def versions() -> dict[str, str | None]:
    return all_versions()


def devices(kind: str, threads: int) -> list[Device]:
    BACKENDS[kind].require_compiler()
    if kind == "cpu":
        return [choose("cpu", threads)]
    return [choose(f"cuda:{index}") for index in range(max(torch.cuda.device_count(), 1))]


def identity(op: Op, workload: Workload, device: Device) -> dict[str, str]:
    """A sample of what must agree between the driver and a worker, by what to call it."""
    found = {f"the reference of {op.name}": reference_hash(op, workload)}
    for config in op.default_configs(workload, device):
        with suppress(AutotuneError):  # the search will say what is wrong with it
            request = Request.of(op, workload, config, device)
            found[f"the template {request.template.name} of {op.name}"] = request.program.key
    return found


def identities(code: Code, samples: Sequence[tuple[Origin, Workload]], device: Device) -> dict[str, str]:
    return {
        name: value
        for origin, workload in samples
        for name, value in identity(_load(code, origin), workload, device).items()
    }


def tune(code: Code, remote: RemoteStudy, messages: Any) -> Outcome:
    started = time.monotonic()
    messages.put((remote.ticket, None))
    entry, device = replace(remote.entry, op=_load(code, remote.origin)), _held(remote.device)
    with (
        tempfile.TemporaryDirectory(dir=_folder()) as folder,
        warnings.catch_warnings(record=True) as caught,
        closing(MemoryFile()) as memory,
    ):
        if isinstance(entry.tensors, TensorFile):
            with memory.writer() as file:
                file.write(remote.tensors or b"")
            entry = replace(entry, tensors=replace(entry.tensors, path=Path(memory.path)))
        warnings.simplefilter("always", AutotuneWarning)
        unpack(remote.history, Path(folder))
        run = Run([entry], [device], Path(folder), remote.options)
        executor = LocalExecutor(
            [device], _pool, Path(folder), remote.options.jobs, lambda trial: messages.put((remote.ticket, trial))
        )
        run.execute(executor, started, show_progress=False, share=remote.share)
        if not run.studies:
            raise DefinitionError(run.results[0].reason)
        (study,) = run.studies.values()
        winner = study.target.current_winner()
        binaries = binaries_of(study.target, winner) if winner and run.results[0].reason is None else {}
        own = winner if winner and study.target.winners.is_own(winner) else None
    messages = [str(each.message) for each in caught if each.category is AutotuneWarning]
    return Outcome(run.results[0], own, study.has_rejected, binaries, messages)


def card_index(assigned: str, visible: str | None) -> int:
    """Ray names a card as CUDA_VISIBLE_DEVICES does, and PyTorch by its place there."""
    return int(assigned) if visible is None else [name.strip() for name in visible.split(",")].index(assigned)


def _held(model: Device) -> Device:
    if model.kind == "cpu":
        return choose("cpu", model.units)
    (assigned,) = ray.get_runtime_context().get_accelerator_ids()["GPU"]
    return choose(f"cuda:{card_index(assigned, os.environ.get('CUDA_VISIBLE_DEVICES'))}")


@cache
def _folder() -> Path:
    return Path(_pool.server_for().folder)


def _load(code: Code, origin: Origin) -> Op:
    mirror = _folder() / "imports"
    if not _ops:
        code.unpack(mirror)
    if origin not in _ops:
        _ops[origin] = code.moved(origin, mirror).load()
        if not registry.is_built_in(_ops[origin]):
            _ops[origin].origin = origin.file  # its winners are the driver's, and not the mirror's
    return _ops[origin]
