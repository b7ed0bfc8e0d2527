"""Divides the time in a profile between our ops and the rest.

It reads the profiler's raw events: `profile.events()` takes a kilobyte and a tenth of a millisecond for each.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch.autograd import DeviceType

MARK = "autotune.record:"
"""Before an op's name, it names the range around each call."""
_COMPILED = ("Torch-Compiled Region", "CompiledFunction")  # Inductor's CPU kernels have no events of their own


def attribute(events: Sequence[Any], kind: str) -> tuple[int, dict[str, int]]:
    """All of the device's time, and the part of it that each op covers, in nanoseconds."""
    by_op: Counter[str | None] = Counter()
    if kind == "cuda":
        launchers = {event.correlation_id(): op for event, op in _on_host(events)}
        for event in events:
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
                by_op[launchers.get(event.linked_correlation_id())] += event.duration_ns()
        total = by_op.total()
    else:
        total, ends = 0, Counter[tuple[int, bool]]()  # of the outermost work, and of that within an op
        for event, op in _on_host(events):
            name, thread = event.name(), event.start_thread_id()
            if name.startswith(("aten::", *_COMPILED)) and event.start_ns() >= ends[thread, False]:
                ends[thread, False] = event.end_ns()
                total += event.duration_ns()
            if op and name.startswith("aten::") and event.start_ns() >= ends[thread, True]:
                ends[thread, True] = event.end_ns()
                by_op[op] += event.duration_ns()
    return total, {op: time for op, time in by_op.items() if op}


def _on_host(events: Sequence[Any]) -> Iterator[tuple[Any, str | None]]:
    """PyTorch's events in order, each with the outermost op of ours that it lies in."""
    own = (each for each in events if each.device_type() == DeviceType.CPU and not each.linked_correlation_id())
    ranges: dict[int, tuple[str, int]] = {}  # by thread: the last op, and its end
    for event in sorted(own, key=lambda each: (each.start_ns(), -each.duration_ns())):
        op, end = ranges.get(event.start_thread_id(), ("", 0))
        if event.start_ns() >= end and event.name().startswith(MARK):
            op, end = ranges[event.start_thread_id()] = event.name().removeprefix(MARK), event.end_ns()
        if not event.name().startswith("cu"):  # calls of CUDA itself are numbered apart
            yield event, op if event.start_ns() < end else None
