"""Each command of `autotune`: it calls its function in `commands`, and prints the outcome.

PyTorch is imported late, so that `--help` is quick and workers load beside us.
"""

import sys
import time

import typer

from ..commands.options import (
    BenchOptions,
    CheckOptions,
    OpsOptions,
    RecordOptions,
    ReportOptions,
    ScriptOptions,
    ShowOptions,
    TuneOptions,
)
from . import cache
from .common import exit_status, working
from .flags import command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    help="An auto-tuner for TileLang kernels.",
)
app.add_typer(cache.app, name="cache")


@command(app, "tune")
def _tune(options: TuneOptions, as_json: bool) -> int:
    """Search each workload's space, and store the winners."""
    started = time.monotonic()
    with working(options) as pool:
        from ..commands.tune import run_tune
        from .next_steps import next_steps
        from .tuning_table import print_json, print_tables

        outcome = run_tune(options, pool, started)
    (print_json if as_json else print_tables)(outcome.results, outcome.models)
    for line in next_steps(outcome.results, options):
        print(line, file=sys.stderr if as_json else sys.stdout)
    return exit_status(any(each.status == "failed" for each in outcome.results), outcome.interrupted)


@command(app, "check")
def _check(options: CheckOptions, as_json: bool) -> int:
    """Build every valid config, and check it if its device is here. Nothing is timed."""
    with working(options) as pool:
        from ..commands.check import check
        from .kernel_tables import print_checked, print_json

        outcome = check(options, pool)
    (print_json if as_json else print_checked)(outcome.results)
    return exit_status(any(each.status == "failed" for each in outcome.results), outcome.interrupted)


@command(app, "show")
def _show(options: ShowOptions, as_json: bool) -> int:
    """Show each workload's winner, finalists and failures. It needs no card."""
    with working(options) as pool:
        from ..commands.show import show
        from .kernel_tables import print_json, print_shown

        workloads = show(options, pool)
    (print_json if as_json else print_shown)(workloads)
    return 0


@command(app, "bench")
def _bench(options: BenchOptions, as_json: bool) -> int:
    """Time each workload's kernel beside its default config, PyTorch and torch.compile."""
    with working(options) as pool:
        from ..commands.bench import comparison, files
        from ..commands.bench.command import run_bench
        from .bench_table import print_table

        outcome = run_bench(options, pool)
    verdicts = comparison.describe_changes(outcome.changes) if outcome.changes else []
    if as_json:
        print(files.as_json(outcome.document, outcome.changes), end="")
        sys.stderr.writelines(f"{line}\n" for line in verdicts)
    else:
        print_table(outcome.document, verdicts)
    return exit_status(outcome.failed, outcome.interrupted)


@command(app, "report")
def _report(options: ReportOptions) -> int:
    """Write one HTML file that shows the winners, and how they were found. It needs no card."""
    with working(options):
        from ..commands.report.command import write_report

        count = write_report(options)
    print(f"wrote {options.output}: {count} workload(s)")
    return 0


@command(app, "record", context_settings={"allow_interspersed_args": False})  # later flags are the program's
def _record(options: RecordOptions) -> int:
    """Run a program with its models patched, and write the workloads that it calls to a manifest."""
    from ..commands.record.command import record_command

    return record_command(options)


@command(app, "run", context_settings={"allow_interspersed_args": False})
def _run(options: ScriptOptions) -> int:
    """Run an unedited program, with autotune in the place of TileLang's tuner."""
    from ..commands.run import run_script

    return run_script(options)


@command(app, "ops")
def _ops(options: OpsOptions) -> int:
    """List the ops, with their arguments and spaces."""
    with working(options):
        from ..commands.ops import list_ops

        text = list_ops(options)
    print(text)
    return 0
