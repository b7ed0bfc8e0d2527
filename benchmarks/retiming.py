"""Times chosen configs of a workload again, in turns, for the benchmarks that compare two tuners' winners."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from autotune.core.device import Device
from autotune.core.space import Config
from autotune.manifest.loading import Entry
from autotune.runtime import kernels
from autotune.timing.summary import Summary
from autotune.workers.card import device_lock
from autotune.workers.station import Station, interleave


@contextmanager
def station_of(entry: Entry, device: Device, cache_dir: Path) -> Iterator[Station]:
    with device_lock(device), torch.no_grad():
        yield Station(entry.op, entry.workload, device, cache_dir, entry.inputs)


def retime(entry: Entry, device: Device, contenders: Mapping[str, tuple[Config, Path]]) -> dict[str, float]:
    """Microseconds by contender. Each comes with the cache folder that holds its binary, or that may."""
    with station_of(entry, device, Path()) as station:
        samplers = {}
        for name, (config, station.cache_dir) in contenders.items():
            kernels.obtain(station.request(config), station.binaries)
            samplers[name] = station.sampler(config)
        return {name: Summary.of(samples).time_us for name, samples in interleave(samplers, lambda name: None).items()}
