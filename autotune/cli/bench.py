"""`autotune bench`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ..errors import ArgumentError, suggest
from .common import (
    FAILED,
    INTERRUPTED,
    AsJson,
    CacheDir,
    DeviceName,
    DryRun,
    Manifests,
    Match,
    Ops,
    SkipUnknown,
    Tags,
    Threads,
    was_interrupted,
    workers,
)


def bench(
    manifests: Manifests,
    ops: Ops = None,
    tags: Tags = None,
    match: Match = None,
    device: DeviceName = None,
    threads: Threads = None,
    cache_dir: CacheDir = None,
    skip_unknown: SkipUnknown = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    baselines: Annotated[
        list[str] | None, typer.Option("--baseline", help="eager or compile. By default both.")
    ] = None,
) -> None:
    """Time each workload's kernel beside PyTorch and torch.compile."""
    with workers(device, dry_run) as nurseries:
        from ..tuning.api import prepare
        from ..tuning.bench import BASELINES, Bench

        for name in baselines or ():
            if name not in BASELINES:
                raise ArgumentError(f"unknown baseline {name!r}; {suggest(name, BASELINES)}")
        run = Bench(*prepare(manifests, ops or (), tags or (), match, device, threads, cache_dir, {}, skip_unknown))
        interrupted = not dry_run and was_interrupted(lambda: run.execute(nurseries, baselines or BASELINES))
    _report(run.results, run.device, as_json, interrupted)


def _report(results: Sequence[Any], device: Any, as_json: bool, interrupted: bool) -> None:
    from ..tuning.tables import print_json, print_table

    (print_json if as_json else print_table)(results, device)
    raise typer.Exit(INTERRUPTED if interrupted else FAILED if any(each.status == "failed" for each in results) else 0)
