"""The `autotune cache` commands."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import ArgumentError, AutotuneError, warn_once
from ..manifest.options import check_count
from ..workers.pool import Nurseries
from .common import FAILED, INTERRUPTED, AsJson, CacheDir, Jobs, Ops, was_interrupted

if TYPE_CHECKING:
    from ..commands.cache.reports import Report
    from ..commands.cache.selection import Selection

app = typer.Typer(no_args_is_help=True, help="List, check, build, prune and move winners.")

Archive = Annotated[Path, typer.Argument(help="A .tar.gz file.", show_default=False)]
Devices = Annotated[
    str | None, typer.Option("--device", help="Only cpu, cuda, cuda:N, or devices with this in their name, as in h100.")
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", help="A file or module that defines ops; this runs its code. May be repeated."),
]


@app.command("list")
def list_winners(
    ops: Ops = None,
    device: Devices = None,
    imports: Imports = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """List the winners, shipped ones too, and whether each is current and built."""
    from ..commands.cache.inventory import stored_winners
    from ..commands.cache.reports import listed

    with _opened(cache_dir, imports) as folder:
        reports = [listed(each) for each in stored_winners(folder, _select(folder, ops, device))]
    _report(reports, as_json)


@app.command()
def verify(
    ops: Ops = None,
    device: Devices = None,
    imports: Imports = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Check and time the winners again. A wrong one stops being served."""
    from ..commands.cache.verify import Verification

    with _opened(cache_dir, imports) as folder, Nurseries() as nurseries:
        run = Verification(folder, _select(folder, ops, device), device)
        interrupted = was_interrupted(lambda: run.execute(nurseries))
    _report(run.reports, as_json, ("wrong", "stale", "damaged", "failed"), interrupted)


@app.command()
def build(
    ops: Ops = None,
    device: Devices = None,
    archs: Annotated[
        list[str] | None, typer.Option("--arch", help="Only winners for such cards, as in sm_90; may be repeated.")
    ] = None,
    jobs: Jobs = None,
    imports: Imports = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Build the winners' binaries, so that running them needs no compiler. It needs no card."""
    from ..commands.cache.build import Build

    check_count("jobs", jobs, 1)
    with _opened(cache_dir, imports, may_be_new=True) as folder, Nurseries() as nurseries:
        run = Build(folder, _select(folder, ops, device), archs or ())
        interrupted = was_interrupted(lambda: run.execute(nurseries, jobs))
    _report(run.reports, as_json, ("failed",), interrupted)


@app.command()
def prune(
    ops: Ops = None,
    device: Devices = None,
    stale: Annotated[bool, typer.Option("--stale", help="Also stale and rejected winners, and stale trials.")] = False,
    unused: Annotated[bool, typer.Option("--unused", help="Also the binaries that no winner needs.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="All that --op or --device selects, winners too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and delete nothing.")] = False,
    imports: Imports = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Delete what can never be used again: stale and damaged binaries, and left-over files."""
    from ..commands.cache.prune import Pruning

    with _opened(cache_dir, imports) as folder:
        run = Pruning(folder, _select(folder, ops, device), dry_run, stale, unused, everything)
        run.execute()
    size = sum(each.bytes for each in run.removed)
    if as_json:
        print(json.dumps({"removed": list(map(asdict, run.removed)), "bytes": size, "dry_run": dry_run}, indent=2))
        return
    if dry_run:
        print(*(f"{each.path}: {each.reason}\n" for each in run.removed), sep="", end="")
    for reason, count in Counter(each.reason for each in run.removed if not dry_run).items():
        print(f"{count:6} {reason}")
    print(f"{'would delete' if dry_run else 'deleted'} {len(run.removed)} file(s), {size / 2**20:.1f} MiB")


@app.command()
def export(
    archive: Archive,
    ops: Ops = None,
    device: Devices = None,
    imports: Imports = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Write the winners, their trials and their binaries to one archive."""
    from ..commands.cache.transfer import export_cache

    with _opened(cache_dir, imports) as folder:
        done = export_cache(folder, _select(folder, ops, device), archive)
    _report(done.reports, as_json, trials=done.trials, binaries=done.binaries)


@app.command("import")
def import_archive(
    archive: Archive,
    ops: Ops = None,
    device: Devices = None,
    binaries: Annotated[
        bool, typer.Option("--binaries", help="Take its binaries too. Loading one runs its code.")
    ] = False,
    imports: Imports = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Merge an archive into the cache. Of two winners, the faster stays."""
    from ..commands.cache.transfer import import_cache

    with _opened(cache_dir, imports, may_be_new=True) as folder:
        done = import_cache(folder, archive, ops or (), device, binaries)
    _report(done.reports, as_json, ("failed",), trials=done.trials, binaries=done.binaries)


@contextmanager
def _opened(cache_dir: Path | None, imports: Sequence[str] | None, may_be_new: bool = False) -> Iterator[Path]:
    """The cache folder. Stdout is kept for the results: an imported file may print."""
    from ..manifest.imports import import_ops
    from ..runtime import settings

    folder = settings.current().cache_dir if cache_dir is None else settings.as_folder(cache_dir)
    with redirect_stdout(sys.stderr):
        for name in imports or ():
            import_ops(name, Path())
        try:
            if folder.exists() and not folder.is_dir():
                raise ArgumentError(f"the cache folder {folder} is a file")
            if not folder.exists() and not may_be_new:
                warn_once(f"the cache folder {folder} does not exist")
            yield folder
        except OSError as error:
            raise AutotuneError(str(error)) from None


def _select(folder: Path, ops: Sequence[str] | None, device: str | None) -> "Selection":
    from ..commands.cache.selection import Selection
    from ..store.winners import Winners

    return Selection.checked(ops or (), device, [*Winners(folder).folders, folder / "trials"])


def _report(
    reports: Sequence["Report"], as_json: bool, failing: Sequence[str] = (), interrupted: bool = False, **counts: Any
) -> None:
    from ..commands.cache.reports import print_json, print_table

    if as_json:
        print_json(reports, **counts)
    else:
        print_table(reports)
        if counts:
            print(", ".join(f"{name}: {count}" for name, count in counts.items()))
    raise typer.Exit(INTERRUPTED if interrupted else FAILED if any(each.status in failing for each in reports) else 0)
