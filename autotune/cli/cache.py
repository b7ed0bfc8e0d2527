"""The `autotune cache` commands."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from ..commands.options import BuildOptions, CacheOptions, ExportOptions, ImportOptions, PruneOptions
from ..core.errors import AutotuneError
from ..workers.pool import WorkerPool
from .common import exit_status, working
from .flags import command

if TYPE_CHECKING:
    from ..commands.cache.reports import CacheOutcome

app = typer.Typer(no_args_is_help=True, help="List, check, build, prune and move winners.")


@command(app, "list")
def _list(options: CacheOptions, as_json: bool) -> int:
    """List the winners, shipped ones too, and whether each is current and built."""
    with _working(options):
        from ..commands.cache.listing import list_winners

        outcome = list_winners(options)
    return _print(outcome, as_json)


@command(app, "verify")
def _verify(options: CacheOptions, as_json: bool) -> int:
    """Check and time the winners again. A wrong one stops being served."""
    with _working(options) as pool:
        from ..commands.cache.verify import verify

        outcome = verify(options, pool)
    return _print(outcome, as_json)


@command(app, "build")
def _build(options: BuildOptions, as_json: bool) -> int:
    """Build the winners' binaries, so that running them needs no compiler. It needs no card."""
    with _working(options) as pool:
        from ..commands.cache.build import build

        outcome = build(options, pool)
    return _print(outcome, as_json)


@command(app, "prune")
def _prune(options: PruneOptions, as_json: bool) -> int:
    """Delete what can never be used again: stale and damaged binaries, and left-over files."""
    with _working(options):
        from ..commands.cache.prune import prune

        removed = prune(options)
    size = sum(each.bytes for each in removed)
    if as_json:
        print(json.dumps({"removed": list(map(asdict, removed)), "bytes": size, "dry_run": options.dry_run}, indent=2))
        return 0
    if options.dry_run:
        print(*(f"{each.path}: {each.reason}\n" for each in removed), sep="", end="")
    else:
        for reason, count in Counter(each.reason for each in removed).items():
            print(f"{count:6} {reason}")
    print(f"{'would delete' if options.dry_run else 'deleted'} {len(removed)} file(s), {size / 2**20:.1f} MiB")
    return 0


@command(app, "export")
def _export(options: ExportOptions, as_json: bool) -> int:
    """Write the winners, their trials and their binaries to an archive; or winners for a library to ship."""
    with _working(options):
        from ..commands.cache.transfer import export_cache

        outcome = export_cache(options)
    return _print(outcome, as_json)


@command(app, "import")
def _import(options: ImportOptions, as_json: bool) -> int:
    """Merge an archive into the cache. Of two winners, the faster stays."""
    with _working(options):
        from ..commands.cache.transfer import import_cache

        outcome = import_cache(options)
    return _print(outcome, as_json)


@contextmanager
def _working(options: CacheOptions) -> Iterator[WorkerPool]:
    try:
        with working(options) as pool:
            yield pool
    except OSError as error:
        raise AutotuneError(str(error)) from None


def _print(outcome: "CacheOutcome", as_json: bool) -> int:
    from .cache_table import print_table

    if as_json:
        print(json.dumps({"workloads": list(map(asdict, outcome.reports)), **outcome.counts}, indent=2))
    else:
        print_table(outcome.reports)
        if outcome.counts:
            print(", ".join(f"{name}: {count}" for name, count in outcome.counts.items()))
    return exit_status(any(each.status in outcome.failing for each in outcome.reports), outcome.interrupted)
