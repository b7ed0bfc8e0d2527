"""Builds and loads kernels. Importing this package does not import TileLang; `building` does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import cpu, cuda

if TYPE_CHECKING:
    from .backend import Backend

BACKENDS: dict[str, Backend] = {"cuda": cuda, "cpu": cpu}
