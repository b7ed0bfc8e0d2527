"""Times a call. On CUDA this is device time with a cold L2; on CPU it is wall time with warm caches."""

from __future__ import annotations

import gc
import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from ..checking.tensors import copies
from ..core import torch_private
from ..core.device import Device
from ..core.workload import Workload

Call = Callable[..., Any]
Sampler = Callable[[], float]
"""Each call gives one sample, in microseconds per call."""

_ROTATION_BYTES = 512 << 20
_MOST_SETS = 64
_CPU_SAMPLE_SECONDS = 2e-3
_HOST_CALLS = 20
_LEAD_CYCLES = 1_000_000  # about half a millisecond


class Stopwatch:
    """Holds copies of a workload's arguments, and makes samplers that run on them."""

    def __init__(
        self,
        workload: Workload,
        values: Mapping[str, Any],
        mutated: Sequence[str],
        footprint: int,
        device: Device,
        is_given: bool = False,
        has_constants: bool = False,
    ) -> None:
        """A user's own values may be valid for one call only, as lengths are that the call adds to."""
        self.device, self._is_single_use = device, is_given and bool(mutated)
        self._has_constants = has_constants
        count = min(max(_ROTATION_BYTES // max(footprint, 1), 1), _MOST_SETS) if device.kind == "cuda" else 1
        sets = [
            {**values, **{name: each.tensor for name, each in copies(workload.present, values, device.torch).items()}}
            for _ in range(count)
        ]
        self.sets = [tuple(each.values()) for each in sets]
        self._changed = [each[name] for each in sets for name in mutated]
        self._originals = [values[name] for _ in sets for name in mutated]

    def restore(self) -> None:
        """An update that is repeated without end would drift into infinities or denormals, which time differently."""
        if self._changed:
            torch_private.copy_each(self._changed, self._originals)

    def run(self, call: Call) -> Any:
        """Once, untimed."""
        self.restore()
        return call(*self.sets[0])

    def _each_restored(self, call: Call, repeats: int) -> float:
        """The mean seconds that the host spends on a call."""
        total = 0.0
        for _ in range(repeats):
            self.restore()
            start = time.perf_counter()
            call(*self.sets[0])
            total += time.perf_counter() - start
        return total / repeats

    def sampler(self, call: Call) -> Sampler:
        return self._graph_sampler(call) if self.device.kind == "cuda" else self._cpu_sampler(call)

    def _cpu_sampler(self, call: Call) -> Sampler:
        arguments = self.sets[0]

        def run(repeats: int) -> float:
            self.run(call)  # wakes the threads, and brings the data back into cache
            if self._is_single_use:
                return self._each_restored(call, repeats)
            start = time.perf_counter()
            for _ in range(repeats):
                call(*arguments)
            return (time.perf_counter() - start) / repeats

        started, seconds = time.perf_counter(), run(1)
        if self._is_single_use:  # restoring a large cache may take far longer than the call
            seconds = (time.perf_counter() - started) / 2
        repeats = min(math.ceil(_CPU_SAMPLE_SECONDS / seconds), 64)
        return lambda: 1e6 * run(repeats)

    def _graph_sampler(self, call: Call) -> Sampler:
        """A graph of calls, each on its own tensors, takes the host out of the time and resolves a 2 µs kernel."""
        self.run(call)
        for arguments in self.sets[1:] if self._has_constants else ():  # or packing them would be captured too
            call(*arguments)
        graph = _capture(lambda: [call(*arguments) for arguments in self.sets])  # held, so no output is reused
        self.restore()
        graph.replay()
        return partial(self._time_graph, graph, call)

    def _time_graph(self, graph: torch.cuda.CUDAGraph, call: Call) -> float:
        """`call` is held, since it may own tensors that the graph reads."""
        return self._time_cold(graph.replay) / len(self.sets)

    def stream_sampler(self, call: Call) -> Sampler:
        """One call on an idle card, with a constant overhead of a few microseconds. It need not be capturable."""
        sets = itertools.cycle(self.sets)  # where in memory a small tensor lies moves its time
        return lambda: self._time_cold(lambda: call(*next(sets)))

    def lone_sampler(self, call: Call) -> Sampler:
        """The card spins first, so that a host that is busy building still queues the call before it is due."""
        sample = self.stream_sampler(call)

        def after_a_lead() -> float:
            torch_private.spin_card(_LEAD_CYCLES)
            return sample()

        return after_a_lead

    def _time_cold(self, work: Callable[[], Any]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.restore()
        # Reading leaves L2 full of clean lines, and gives the host time to queue the work before it is due.
        _evictor(8 * self.device.l2_bytes).sum()
        start.record()
        work()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end)

    def host_sampler(self, call: Call) -> Sampler:
        """How long a CUDA call keeps the host busy. Runs are short, so that the launch queue never fills."""
        arguments = self.sets[0]

        def sample() -> float:
            self.restore()
            torch.cuda.synchronize()
            if self._is_single_use:
                seconds = self._each_restored(call, _HOST_CALLS)
            else:
                start = time.perf_counter()
                for _ in range(_HOST_CALLS):
                    call(*arguments)
                seconds = (time.perf_counter() - start) / _HOST_CALLS
            torch.cuda.synchronize()
            return 1e6 * seconds

        return sample

    def host_time(self, call: Call) -> float:
        sample = self.host_sampler(call)
        return statistics.median(sample() for _ in range(15))


def waits_for_device(call: Callable[[], Any]) -> bool:
    call()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


@cache
def _evictor(size: int) -> torch.Tensor:
    return torch.ones(size // 4, device="cuda")


@cache
def _capture_context() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """All graphs share the memory of one that is never freed: a pool of their own costs a cudaMalloc each."""
    stream, anchor = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, anchor


def release_graph_memory() -> None:
    _capture_context.cache_clear()
    torch.cuda.empty_cache()


def _capture(work: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    stream, anchor = _capture_context()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # not torch.cuda.graph, which empties the allocator's cache each time
        graph.capture_begin(pool=anchor.pool())
        gc.disable()  # collecting an old graph would spoil the capture
        try:
            work()
        finally:
            gc.enable()
            graph.capture_end()
    return graph


def _best_time(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return min(times)


@cache
def bytes_per_us() -> float:
    source = torch.rand(1 << 27, device="cuda")
    target = torch.empty_like(source)
    return max(2 * source.nbytes / _best_time(lambda: target.copy_(source)), source.nbytes / _best_time(source.sum))


@cache
def flops_per_us() -> float:
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    return 2 * 4096**3 / _best_time(lambda: matrix @ matrix)


def floor_us(device: Device, traffic: tuple[float, ...]) -> float | None:
    """The least time that the card's measured ceilings allow. A CPU has none: its data may be in any cache."""
    if device.kind != "cuda":
        return None
    size, flops = traffic[:2]
    compute_bound = flops > 100 * size  # no card does fewer flops per byte, so most ops need no matrix product
    return max(size / bytes_per_us(), flops / flops_per_us() if compute_bound else 0)
