"""The `MissHandler` of `runtime/misses.py`. Each part imports only what it needs: a check loads no Optuna."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backends.request import Request
from ..checking.given import GivenTensors, Kept
from ..core.device import Device
from ..core.workload import Workload
from ..definition.op import Op
from ..runtime.background import Job
from ..runtime.misses import Counter
from ..store.binaries import Binary
from ..store.proofs import Sizes
from ..workers.background import background
from ..workers.prover import RUN_SECONDS, prover
from ..workers.task import Task
from ..workers.witnesses import with_witnesses


def prepare_check(device: Device) -> None:
    prover.prepare(device)


def check(
    request: Request, binary: Binary, cache_dir: Path, tensors: GivenTensors | None, kept: Kept
) -> tuple[str, str, Sizes]:
    task = Task.of(request.op, request.workload, request.device, cache_dir, None, RUN_SECONDS)
    task = with_witnesses(replace(task, tensors=tensors, kept=kept), builds=True)
    candidate = task.candidate(request.config, binary)
    return *prover.check(task, candidate), candidate.sizes


def prepare(job: Job) -> None:
    background.prepare(job)


def resume() -> None:
    background.resume()


def tune(op: Op, workload: Workload, device: Device, cache_dir: Path, tensors: GivenTensors | None) -> None:
    from .tune import tune_workload

    tune_workload(op, workload, device, cache_dir, tensors)


def tune_call(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    from .tune_call import tune_call

    return tune_call(op, args, kwargs)


def counter(recordings: Sequence[str], op: Op, workload: Workload, kind: str) -> Counter:
    from .record import counting

    return counting.counter(recordings, op, workload, kind)
