"""Times chosen configs of a workload again, in turns, for the benchmarks that compare two tuners' winners."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from autotune.core.device import Device
from autotune.core.space import Config
from autotune.manifest.loading import Entry
from autotune.runtime import kernels
from autotune.store.binaries import Binaries
from autotune.timing.sampling import interleave
from autotune.timing.summary import Summary
from autotune.workers.card import device_lock
from autotune.workers.evaluator import Evaluator
from autotune.workers.task import Candidate, Task


@contextmanager
def evaluator_of(entry: Entry, device: Device) -> Iterator[Evaluator]:
    with device_lock(device), torch.no_grad():
        yield Evaluator(Task.of(entry.op, entry.workload, device, Path(), entry.inputs, timeout=30))


def built(task: Task, config: Config, cache_dir: Path) -> Candidate:
    return task.candidate(config, kernels.obtain(task.request(config), Binaries(cache_dir)).binary)


def retime(entry: Entry, device: Device, contenders: Mapping[str, tuple[Config, Path]]) -> dict[str, float]:
    """Microseconds by contender. Each comes with the cache folder that holds its binary, or that may."""
    with evaluator_of(entry, device) as evaluator:
        samplers = {name: evaluator.sampler(built(evaluator.task, *each)) for name, each in contenders.items()}
        return {name: Summary.of(samples).time_us for name, samples in interleave(samplers, lambda name: None).items()}
