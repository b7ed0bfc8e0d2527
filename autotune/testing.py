"""One pytest test for each workload of a manifest."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import pytest

from .commands.bench.run import Bench
from .core.errors import ArgumentError
from .manifest.loading import Entry
from .runtime import settings
from .tuning.api import Order, prepare
from .workers.pool import Nurseries, Worker

__all__ = ["workload_tests"]


@dataclass
class _Workers:
    """Shared by a session's tests, since starting them takes seconds."""

    nurseries: Nurseries
    idle: dict[str, Worker | None]


_WORKERS = pytest.StashKey[_Workers]()


def workload_tests(
    manifest: str | os.PathLike[str],
    *,
    ops: str | Sequence[str] = (),
    tags: str | Sequence[str] = (),
    match: str | None = None,
    device: Any = None,
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    min_speedup: float | None = None,
) -> Callable[..., None]:
    """A test function for a test module: `test_kernels = workload_tests("manifest.yaml")`.

    Each test checks the kernel that serves its workload against the reference, and times it beside eager PyTorch, as
    `autotune bench` does. That happens in a worker, so a kernel that crashes or hangs fails only its own test.
    With `min_speedup`, so does one that is not that many times as fast as eager PyTorch. The other arguments are
    those of `autotune.tune`.
    """
    if min_speedup is not None and (type(min_speedup) not in (int, float) or not min_speedup > 0):
        raise ArgumentError(f"min_speedup must be a positive number, not {min_speedup!r}")
    entries, place, folder, options = prepare(Order([manifest], ops, tags, match), device, threads, cache_dir)

    @pytest.mark.parametrize("entry", entries, ids=[f"{entry.op.name}-{entry.id}" for entry in entries])
    def test(entry: Entry, request: pytest.FixtureRequest) -> None:
        workers = _workers_of(request.config)
        # A fixture may have configured the cache since the tests were collected.
        bench = Bench([entry], place, settings.current().cache_dir if cache_dir is None else folder, options)
        bench.worker = workers.idle.pop(place.uuid, None)
        try:
            bench.execute(workers.nurseries, ["eager"], with_ceilings=False)
        except BaseException:
            if bench.worker and bench.worker.alive:  # it is still on this job, and holds the device
                bench.worker.end()
            raise
        workers.idle[place.uuid] = bench.worker
        (result,) = bench.results
        if result.status == "skipped":
            pytest.skip(result.reason or "")
        if result.status == "failed":
            pytest.fail(f"{result.reason} (config: {result.config})", pytrace=False)
        request.node.user_properties += [(name, value) for name, value in asdict(result).items() if value]
        if min_speedup and (result.speedup or 0) < min_speedup:
            eager = f"takes {result.torch_us:.2f} µs" if result.torch_us else "cannot be timed"
            pytest.fail(
                f"it takes {result.time_us:.2f} µs and eager PyTorch {eager}; min_speedup is {min_speedup:g}",
                pytrace=False,
            )

    return test


def _workers_of(config: pytest.Config) -> _Workers:
    if _WORKERS not in config.stash:
        session = ExitStack()
        config.stash[_WORKERS] = _Workers(session.enter_context(Nurseries()), {})
        config.add_cleanup(session.close)
    return config.stash[_WORKERS]
