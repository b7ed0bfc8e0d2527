"""Reads environment variables."""

from __future__ import annotations

import os

from .errors import ArgumentError

IS_PROVER = "AUTOTUNE_PROVER"
"""Set in the worker that checks kernels for a call. Its own calls of ops must not start another."""


def switch(name: str) -> bool:
    """On unless it is set to 0."""
    if (value := os.environ.get(name) or "1") not in ("0", "1"):
        raise ArgumentError(f"{name} must be 0 or 1, not {value!r}")
    return value == "1"
