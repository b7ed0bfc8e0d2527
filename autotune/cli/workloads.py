"""The commands that make and tune manifests, and the list of ops."""

import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import ArgumentError
from ..manifest.options import SAMPLERS, TuningOptions
from .common import (
    FAILED,
    INTERRUPTED,
    AsJson,
    CacheDir,
    DryRun,
    Jobs,
    Manifests,
    Match,
    Ops,
    SkipUnknown,
    Tags,
    Threads,
    was_interrupted,
    workers,
)


def tune(
    manifests: Manifests,
    ops: Ops = None,
    tags: Tags = None,
    match: Match = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="cpu, cuda, cuda:N, several as in cuda:0,cuda:1, or all. By default CUDA where there is a card."
        ),
    ] = None,
    threads: Threads = None,
    cache_dir: CacheDir = None,
    skip_unknown: SkipUnknown = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    trials: Annotated[
        int | None,
        typer.Option(
            help=f"The most per workload, over all runs. Default {TuningOptions.model_fields['trials'].default}."
        ),
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(help="Seconds for the whole run; the best so far is kept.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the sampler.")] = None,
    jobs: Jobs = None,
    force: Annotated[
        bool, typer.Option("--force", help="Search afresh. The stored winner stays unless beaten.")
    ] = False,
    sampler: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(SAMPLERS)}. Default {TuningOptions.model_fields['sampler'].default}."),
    ] = None,
    early_stop: Annotated[
        bool | None, typer.Option(help="Stop at the floor, or when nothing improves. Default on.")
    ] = None,
    warm_start: Annotated[bool | None, typer.Option(help="Learn from the nearest tuned workloads. Default on.")] = None,
    timeout: Annotated[
        float | None,
        typer.Option(help=f"Seconds that a kernel may run. Default {TuningOptions.model_fields['timeout'].default:g}."),
    ] = None,
    build_timeout: Annotated[
        float | None,
        typer.Option(help=f"Seconds for a build. Default {TuningOptions.model_fields['build_timeout'].default:g}."),
    ] = None,
    export_studies: Annotated[Path | None, typer.Option(help="Also write the studies to this SQLite file.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tune on this Ray cluster. `local` starts one.")
    ] = None,
    storage: Annotated[
        str | None, typer.Option(metavar="URL", help="Share the studies in this database. Also AUTOTUNE_STORAGE.")
    ] = None,
) -> None:
    """Search each workload's space, and store the winners."""
    started = time.monotonic()
    flags = {
        "trials": trials,
        "time_limit": time_limit,
        "seed": seed,
        "jobs": jobs,
        "force": force,
        "sampler": sampler,
        "early_stop": early_stop,
        "warm_start": warm_start,
        "timeout": timeout,
        "build_timeout": build_timeout,
    }
    if export_studies:
        _check_database(export_studies)
    with workers(device, dry_run or ray is not None) as nurseries:
        from ..tuning.api import Order, open_studies, planned

        studies = None if dry_run else open_studies(storage)
        order = Order(manifests, ops or (), tags or (), match, skip_unknown)
        with planned(order, device, threads, ray, cache_dir, flags, nurseries) as (run, site):

            def work() -> None:
                if not dry_run:
                    run.execute(site, started, True, studies)
                if export_studies:
                    run.export_studies(export_studies)

            interrupted = was_interrupted(work)
    _report(run.results, run.models, as_json, interrupted)


def record(
    command: Annotated[
        list[str], typer.Argument(help="The program and its arguments, after `--`.", show_default=False)
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The manifest to write.", show_default=False)],
) -> None:
    """Run a program, and write the workloads that it calls to a manifest. Nothing is built."""
    from ..commands.record.command import record_command

    raise typer.Exit(record_command(command, output))


def list_ops(
    imports: Annotated[
        list[str] | None,
        typer.Option("--import", help="A file or module that defines ops; this runs its code. May be repeated."),
    ] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of their manifests instead.")] = False,
) -> None:
    """List the ops, with their arguments and spaces."""
    from ..definition import registry
    from ..definition.signature import REQUIRED
    from ..manifest.imports import import_ops
    from ..manifest.schema import manifest_schema

    with redirect_stdout(sys.stderr):  # an imported file may print
        for name in imports or ():
            import_ops(name, Path())
    if schema:
        print(json.dumps(manifest_schema(registry.all_ops()), indent=2))
        return
    for op in registry.all_ops():
        arguments = (each.name + ("" if each.default is REQUIRED else f"={each.default!r}") for each in op.arguments)
        print(f"{op.name}({', '.join(arguments)})" + "".join(f", also {alias}" for alias in op.aliases))
        for template in op.templates:
            knobs = "; ".join(
                f"{knob}: {', '.join(map(str, values))}" for knob, values in template.fixed_knobs().items()
            )
            print(f"  {template.device or 'any'} {template.name}  {knobs}")


def _check_database(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise ArgumentError(f"cannot write the studies to {path}")
    if path.exists():
        with path.open("rb") as file:
            if file.read(6) not in (b"", b"SQLite"):
                raise ArgumentError(f"{path} exists and is not an SQLite file; name another for the studies")


def _report(results: Sequence[Any], models: Sequence[Any], as_json: bool, interrupted: bool) -> None:
    from ..tuning.tables import print_json, print_tables

    (print_json if as_json else print_tables)(results, models)
    raise typer.Exit(INTERRUPTED if interrupted else FAILED if any(each.status == "failed" for each in results) else 0)
