"""Which configs are valid, and which one an untuned call gets. No TileLang here."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...sizes import WARP
from .geometry import Walk
from .stencil import Stencil

_KNOBS = ("threads", "channels", "columns", "rows", "steps", "prefetch")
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


def _shapes(stencil: Stencil) -> Iterator[tuple[int, int]]:
    """A thread's channels and columns, the most promising first."""
    if stencil.problem.channels_last:
        most = max(4 // stencil.multiplier, 1)
        yield from ((channels, columns) for channels in (4, 2, 1) if channels <= most for columns in (4, 2, 1))
        return
    for columns in (8, 4, 2, 1):
        walk = Walk(stencil, 128, 1, columns, 1, 1, False)
        if walk.tile <= max(walk.result.width, 2) or columns == 1:
            yield 1, columns


def window_default(workload: Any, device: Any) -> dict[str, Any] | None:
    stencil = Stencil.of(workload)
    for channels, columns in _shapes(stencil):
        walk = Walk(stencil, 128, channels, columns, 32, 1, False)
        while walk.rows > 8 and (
            walk.rows >= 2 * len(walk.route) or walk.chunks * walk.places < device.units * device.threads_per_unit // 4
        ):
            walk = replace(walk, rows=walk.rows // 2)
        for steps, prefetch in ((4, True), (2, True), (1, True), (1, False)):
            longer = replace(walk, steps=steps, prefetch=prefetch)
            if _fits(longer) and (steps == 1 or longer.registers <= 112):
                return {name: getattr(longer, name) for name in _KNOBS}
    return None


def direct_valid(threads: int) -> bool:
    return _whole_warps(threads)
