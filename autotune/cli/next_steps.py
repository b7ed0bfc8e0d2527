"""The last lines of a tuning run in which a workload has failed."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from ..commands.options import TuneOptions
from ..core.text import printable
from ..tuning.advice import advice_on
from ..tuning.results import TuningResult


def next_steps(results: Sequence[TuningResult], options: TuneOptions) -> list[str]:
    if not (failed := [result for result in results if result.status == "failed"]):
        return []
    lines = ["", f"{len(failed)} workload(s) failed. What to do next:"]
    lines += [f"- {advice}" for advice in dict.fromkeys(map(advice_on, failed))]
    # A fault of the machine is not logged, and so cannot be shown.
    if logged := [result for result in failed if result.failures.keys() - {"machine"}]:
        lines += ["- See each failure's whole message, and a line of Python that repeats it:"]
        lines += [f"    {printable(shlex.join(_show_command(logged, options)))}"]
    return lines


def _show_command(failed: Sequence[TuningResult], options: TuneOptions) -> list[str]:
    words = ["autotune", "show", *(f"./{path}" if str(path)[:1] == "-" else str(path) for path in options.manifests)]
    words += [word for op in dict.fromkeys(result.op for result in failed) for word in ("--op", op)]
    if len(ids := {result.id for result in failed}) == 1:
        words += ["-k", ids.pop()]
    words += ["--skip-unknown"] * options.skip_unknown
    return words + (["--cache-dir", str(options.cache_dir)] if options.cache_dir else [])
