"""The job behind `autotune cache build`: the kernels of several workloads in one compiler run."""

from __future__ import annotations

from ..core.space import Config
from .jobs import Reporter, build_and_store, classify
from .task import Task


def prebuild(report: Reporter, task: Task, kernels: list[tuple[Task, Config]]) -> None:
    """Sends `outcome` for each kernel: its index, and None or why it failed. All are for `task`'s kind of device."""
    requests = []
    for index, (each, config) in enumerate(kernels):
        report.step([index], task.build_timeout)
        requests.append(each.request(each.load_op(), config))
    for index, _, result in build_and_store(report, task, requests):
        report.send("outcome", (index, classify(result)[1] if isinstance(result, Exception) else None))
