"""One pytest test for each workload of a manifest."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import pytest

from .commands.bench.run import Bench
from .commands.common import cache_folder, read_manifests
from .commands.options import RunOptions
from .core.device import choose
from .core.errors import ArgumentError
from .manifest.entries import Entry
from .workers.pool import WorkerPool

__all__ = ["workload_tests"]

_POOL = pytest.StashKey[WorkerPool]()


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
    options = RunOptions.given(
        manifests=manifest, ops=ops, tags=tags, match=match, device=device, threads=threads, cache_dir=cache_dir
    )
    place = choose(options.device, options.threads)
    entries, tuning = read_manifests(options, place)

    @pytest.mark.parametrize("entry", entries, ids=[f"{entry.op.name}-{entry.id}" for entry in entries])
    def test(entry: Entry, request: pytest.FixtureRequest) -> None:
        # A fixture may have configured the cache since the tests were collected.
        bench = Bench([entry], place, cache_folder(options.cache_dir), tuning)
        bench.execute(_pool_of(request.config), ["eager"], with_ceilings=False)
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


def _pool_of(config: pytest.Config) -> WorkerPool:
    """Shared by all of the tests, since starting workers takes seconds."""
    if _POOL not in config.stash:
        config.stash[_POOL] = WorkerPool()
        config.add_cleanup(config.stash[_POOL].close)
    return config.stash[_POOL]
