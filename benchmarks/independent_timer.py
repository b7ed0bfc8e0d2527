"""Times each stored winner and its finalists with torch.profiler, which shares no code with the tuner's timer."""

import argparse
import json
import statistics
from pathlib import Path

import torch
from retiming import built, evaluator_of
from torch.profiler import ProfilerActivity, profile

from autotune.core.device import choose
from autotune.manifest.loading import load
from autotune.store.winners import Winners

ROUNDS = 31


def profiled_times(evaluator, candidates) -> list[float]:
    """The median time from a call's first kernel starting to its last one ending. L2 is emptied before each call."""
    launches = list(map(evaluator.launch, candidates))
    evictor = torch.ones(evaluator.device.l2_bytes, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for turn in range(ROUNDS):
            for launch in launches:
                evictor.sum()
                launch(*evaluator.stopwatch.sets[turn % len(evaluator.stopwatch.sets)])
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times = []
    for candidate in candidates:
        mark = candidate.binary.descriptor["key"][:12]
        own = sorted((event.time_range.start, event.time_range.end) for event in events if mark in event.name)
        kernels_per_call = len({event.name for event in events if mark in event.name})
        firsts, lasts = own[::kernels_per_call], own[kernels_per_call - 1 :: kernels_per_call]
        times.append(statistics.median(last[1] - first[0] for first, last in zip(firsts, lasts, strict=True)))
    return times


def main(manifest: Path, cache_dir: Path) -> None:
    device, ratios = choose("cuda"), []
    for entry in load(manifest, device).entries:
        if winner := next(Winners(cache_dir).find(entry.workload, device), None):
            configs = [finalist["config"] for finalist in winner.finalists]
            with evaluator_of(entry, device) as evaluator:
                times = profiled_times(evaluator, [built(evaluator.task, each, cache_dir) for each in configs])
            own = times[configs.index(winner.config)]
            ratios.append(own / min(times))
            print(f"{entry.op.name} {entry.id:28} tuner {winner.time_us:8.2f} µs, profiler {own:8.2f} µs,", end=" ")
            print(f"best finalist {min(times):8.2f} µs ({ratios[-1]:.3f})", flush=True)
            if ratios[-1] > 1.03:
                print(f"  the winner is {winner.config}, and that finalist {configs[times.index(min(times))]}")
    print(
        json.dumps(
            {"workloads": len(ratios), "mean_ratio": statistics.geometric_mean(ratios), "worst_ratio": max(ratios)}
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--cache-dir", type=Path, required=True)
    arguments = parser.parse_args()
    main(arguments.manifest, arguments.cache_dir.absolute())
