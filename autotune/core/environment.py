"""Reads environment variables."""

from __future__ import annotations

import os

from .errors import ArgumentError

WORKER_TEMP = "AUTOTUNE_WORKER_TEMP"
"""Set in workers only. The folder goes with them, so a killed compiler leaves no files."""
RECORDINGS = "AUTOTUNE_RECORDING"
"""The variable through which a process and its children find the folders of the recordings under way."""


def switch(name: str) -> bool:
    """On unless it is set to 0."""
    if (value := os.environ.get(name) or "1") not in ("0", "1"):
        raise ArgumentError(f"{name} must be 0 or 1, not {value!r}")
    return value == "1"


def recordings() -> list[str]:
    """A child process may outlive its recording, whose folder is then gone."""
    return [folder for folder in os.environ.get(RECORDINGS, "").split(os.pathsep) if os.path.isdir(folder)]
