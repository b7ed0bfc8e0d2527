"""Which configs are valid, and which one an untuned call gets. No TileLang here."""

from __future__ import annotations

from typing import Any

from ...sizes import WARP
from .geometry import Walk
from .stencil import Stencil

_MOST_REGISTERS = 224
_MOST_PRODUCTS = 6000  # in unrolled code
_WIDEST_WINDOW = 64


def _whole_warps(threads: int) -> bool:
    return 2 * WARP <= threads <= 256 and threads % WARP == 0


def _fits(walk: Walk) -> bool:
    stencil, problem = walk.stencil, walk.stencil.problem
    if problem.in_channels % walk.channels or not 0 < len(walk.source.window) <= _WIDEST_WINDOW:
        return False
    if walk.channels > 1 and not (problem.channels_last and walk.fan == stencil.multiplier):
        return False
    if walk.columns > 1 and walk.tile >= 2 * stencil.across.result:
        return False
    if walk.steps > min(walk.rows, len(walk.route)) or (walk.prefetch and walk.turns == 1):
        return False
    if max(problem.stride) > _WIDEST_WINDOW or walk.registers > _MOST_REGISTERS:
        return False
    return walk.products * (walk.steps + stencil.down.lag) <= _MOST_PRODUCTS


def window_valid(
    workload: Any, threads: int, channels: int, columns: int, rows: int, steps: int, prefetch: bool
) -> bool:
    if not _whole_warps(threads) or min(channels, columns, rows, steps) < 1:
        return False
    walk = Walk(Stencil.of(workload), threads, channels, columns, rows, steps, prefetch)
    return _fits(walk) and (rows <= 8 or rows < 2 * len(walk.route))


def window_default(workload: Any, device: Any) -> dict[str, Any] | None:
    config = dict(threads=128, channels=1, columns=1, rows=8, steps=1, prefetch=False)
    return config if window_valid(workload, **config) else None


def direct_valid(threads: int) -> bool:
    return _whole_warps(threads)
