"""The command behind `autotune record`."""

from __future__ import annotations

import os

from ...core.errors import warn_once
from ..options import RecordOptions
from ..script import process
from .session import recording


def record_command(options: RecordOptions) -> int:
    """The program's exit status."""
    started = False
    with (
        process.signals_held() as mask,  # until the manifest is written
        recording(options.output, lambda message: warn_once(message) if started else None),
    ):
        child = process.spawn(options.command, os.environ, mask)
        started = True
        return process.wait(child)
