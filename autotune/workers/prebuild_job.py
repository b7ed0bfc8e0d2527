"""The job behind `autotune cache build`: the kernels of several workloads in one compiler run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from ..backends.request import Request
from ..space import Config
from ..store.binaries import Binaries
from .card import device_lock
from .jobs import Reporter, classify
from .task import Task


def prebuild(report: Reporter, task: Task, kernels: list[tuple[Task, Config]]) -> None:
    """Sends `outcome` for each kernel: its index, and None or why it failed. All are for `task`'s kind of device."""
    from ..backends import building

    indices: dict[Request, int] = {}
    for index, (each, config) in enumerate(kernels):
        report.step([index], task.build_timeout)
        op = each.load_op()
        indices[Request(op, each.workload, config, each.device, op.output_specs(each.workload))] = index

    def on_step(requests: Sequence[Request]) -> None:
        report.step([indices[request] for request in requests], task.build_timeout)

    report.step([], None)
    # A compiler would disturb any tuner that is timing this CPU.
    with device_lock(task.device, shared=True) if task.device.kind == "cpu" else nullcontext():
        for result in building.build(list(indices), on_step):
            if isinstance(result, building.Failed):
                report.send("outcome", (indices[result.request], classify(result.error)[1]))
                continue
            descriptors = {request.key: descriptor for request, descriptor in result.descriptors.items()}
            Binaries(task.cache_dir).add(result.library, descriptors)
            for request in result.descriptors:
                report.send("outcome", (indices[request], None))
