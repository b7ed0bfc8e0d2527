"""`autotune bench`: a benchmark, its comparison with an earlier one, and its files."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from ...core.device import choose
from ...core.errors import ArgumentError, AutotuneError, suggest, warn_once
from ...workers.pool import WorkerPool
from ..common import cache_folder, read_manifests, require_tensors, was_interrupted
from ..options import BenchOptions
from . import comparison, files
from .document import Document
from .results import BASELINES
from .run import Bench

_RETIMINGS = 2  # a real slowdown shows in every process, and bad luck seldom does


@dataclass
class BenchOutcome:
    document: Document
    changes: list[comparison.Change]
    failed: bool
    interrupted: bool


def run_bench(options: BenchOptions, pool: WorkerPool) -> BenchOutcome:
    for name in options.baselines:
        if name not in BASELINES:
            raise ArgumentError(f"unknown baseline {name!r}; {suggest(name, BASELINES)}")
    for path in options.outputs:
        files.check_output(path, list(files.FORMATS), options.manifests)
    device = choose(options.device, options.threads)
    entries, tuning = read_manifests(options, device)
    require_tensors(entries, device)
    bench = Bench(entries, device, cache_folder(options.cache_dir), tuning)
    old = options.earlier and comparison.read_comparable(options.earlier, bench.document)
    baselines = [name for name in BASELINES if not options.baselines or name in options.baselines]

    def work() -> None:
        bench.execute(pool, baselines)
        for _ in range(_RETIMINGS):
            if old and (slower := comparison.slower_rows(old, bench.document)):
                print(f"{len(slower)} workload(s) seem slower, and are timed again", file=sys.stderr)
                bench.repeat(slower, pool, baselines)

    interrupted = not options.dry_run and was_interrupted(work)
    changes = comparison.compare(old, bench.document) if old and not options.dry_run else []
    failed = any(each.status == "failed" for each in bench.results) or any(each.fails for each in changes)
    outcome = BenchOutcome(bench.document, changes, failed, interrupted)
    if not options.dry_run:
        _write(outcome, options)
    return outcome


def _write(outcome: BenchOutcome, options: BenchOptions) -> None:
    is_doubtful = outcome.failed
    for path in options.outputs:
        # The times that a failed run was compared with, or that a cut-short one has not repeated, are still needed.
        if path.exists() and (
            outcome.interrupted or (is_doubtful and options.earlier and path.samefile(options.earlier))
        ):
            path = path.with_suffix(f".new{path.suffix}")
            warn_once(f"the earlier results are kept; these are in {path}")
        try:
            files.write_text(path, files.FORMATS[path.suffix.lower()](outcome.document, outcome.changes))
        except AutotuneError as error:  # the results are still shown
            warn_once(str(error))
            outcome.failed = True
