"""The command behind `autotune record`."""

from __future__ import annotations

import os
import shlex
import signal
import sys

from ...core.errors import warn_once
from ..options import RecordOptions
from ..script import process
from .hooks import environment_for
from .session import Summary, recording, say

_INTERRUPTED = 128 + signal.SIGINT


def record_command(options: RecordOptions) -> int:
    """The program's exit status, or else that of the tuning."""
    started, tunes = False, options.tune or options.time_limit is not None
    with (
        process.signals_held() as mask,  # until the manifest is written
        recording(
            options.output,
            lambda message: warn_once(message) if started else None,
            advises=not tunes,
            keeps_tensors=options.tensors,
        ) as summary,
    ):
        child = process.spawn(options.command, environment_for(options), mask)
        started = True
        status = process.wait(child)
    if tunes and summary.tunings and status in (0, _INTERRUPTED):  # Ctrl-C is a way to end a recording
        status = _tune(summary, options.time_limit)
    elif tunes and summary.tunings:
        say(f"nothing is tuned, since the program ended with the status {status}")
        summary.advise()
    if summary.has_patched and summary.tunings:
        say(f"to run the program on the winners: {shlex.join(['autotune', 'run', '--patch', '--', *options.command])}")
    return status


def _tune(summary: Summary, seconds: float | None) -> int:
    """By the command, which imports the script's own ops and has the script's thread count."""
    limit = ["--time-limit", str(seconds / len(summary.tunings))] if seconds else []
    for arguments in summary.tunings:
        if status := process.run([sys.executable, "-m", "autotune", *arguments, *limit], os.environ):
            return status
    return 0
