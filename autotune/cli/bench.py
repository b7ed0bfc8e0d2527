"""`autotune bench`."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import ArgumentError, suggest, warn_once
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

_RETIMINGS = 2  # a real slowdown shows in every process, and bad luck seldom does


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
    outputs: Annotated[
        list[Path] | None, typer.Option("--output", "-o", help="Also write a .json, .csv or .md file; may be repeated.")
    ] = None,
    earlier: Annotated[
        Path | None, typer.Option("--compare", help="An earlier run's JSON. Exit 1 on a slowdown beyond noise.")
    ] = None,
) -> None:
    """Time each workload's kernel beside its default config, PyTorch and torch.compile."""
    with workers(device, dry_run) as nurseries:
        from ..commands.bench import comparison, files, terminal
        from ..commands.bench.results import BASELINES
        from ..commands.bench.run import Bench
        from ..tuning.api import Order, prepare

        for name in baselines or ():
            if name not in BASELINES:
                raise ArgumentError(f"unknown baseline {name!r}; {suggest(name, BASELINES)}")
        for path in outputs or ():
            files.check_output(path, list(files.FORMATS), manifests)
        run = Bench(*prepare(Order(manifests, ops or (), tags or (), match, skip_unknown), device, threads, cache_dir))
        old = earlier and comparison.read_comparable(earlier, run.document)
        chosen = [name for name in BASELINES if not baselines or name in baselines]

        def work() -> None:
            run.execute(nurseries, chosen)
            for _ in range(_RETIMINGS):
                if old and (slower := comparison.slower_rows(old, run.document)):
                    typer.echo(f"{len(slower)} workload(s) seem slower, and are timed again", err=True)
                    run.repeat(slower, nurseries, chosen)

        interrupted = not dry_run and was_interrupted(work)

    document = run.document
    changes = comparison.compare(old, document) if old and not dry_run else []
    failed = any(each.status == "failed" for each in run.results) or any(each.fails for each in changes)
    verdicts = comparison.describe_changes(changes) if changes else []
    if as_json:
        print(files.as_json(document, changes), end="")
        for line in verdicts:
            typer.echo(line, err=True)
    else:
        terminal.print_table(document, verdicts)
    for path in outputs if outputs and not dry_run else ():
        # The times that a failed run was compared with, or that a cut-short one has not repeated, are still needed.
        if path.exists() and (interrupted or (failed and earlier and path.samefile(earlier))):
            path = path.with_suffix(f".new{path.suffix}")
            warn_once(f"the earlier results are kept; these are in {path}")
        files.write_text(path, files.FORMATS[path.suffix.lower()](document, changes))
    raise typer.Exit(INTERRUPTED if interrupted else FAILED if failed else 0)
