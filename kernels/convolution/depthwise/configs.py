"""Which configs of the window are valid, and which one an untuned call gets. No TileLang here."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from ...sizes import WARP
from .geometry import Walk
from .stencil import Stencil

_KNOBS = ("threads", "channels", "columns", "rows", "steps", "prefetch")
_MOST_REGISTERS = 208  # of 255; addresses and converted elements take the rest
_MOST_PRODUCTS = 6000  # in unrolled code
_WIDEST_WINDOW = 64
_SHORTEST_STRIP = 4


def _fits(walk: Walk) -> bool:
    stencil, problem = walk.stencil, walk.stencil.problem
    if max(problem.stride) > _WIDEST_WINDOW or not 0 < len(walk.source.window) <= _WIDEST_WINDOW:
        return False
    adjacent = problem.channels_last and walk.fan == stencil.multiplier and problem.in_channels % walk.channels == 0
    if walk.channels > 1 and not adjacent:
        return False
    return walk.registers <= _MOST_REGISTERS and walk.products * (walk.steps + stencil.down.lag) <= _MOST_PRODUCTS


def _is_oversized(walk: Walk) -> bool:
    """Whether a smaller config does the same work."""
    if walk.columns > 1 and walk.tile >= 2 * walk.stencil.across.result:
        return True
    if walk.rows > _SHORTEST_STRIP and walk.rows >= 2 * len(walk.route):
        return True
    return walk.steps > min(walk.rows, len(walk.route)) or (walk.prefetch and walk.turns == 1)


def valid(workload: Any, threads: int, channels: int, columns: int, rows: int, steps: int, prefetch: bool) -> bool:
    if not 0 < threads <= 256 or threads % WARP or min(channels, columns, rows, steps) < 1:
        return False
    walk = Walk(Stencil.of(workload), threads, channels, columns, rows, steps, prefetch)
    return _fits(walk) and not _is_oversized(walk)


def _favourite(stencil: Stencil) -> Walk:
    """What wins on large tensors on an H100.

    Short strips keep the card's accesses close together. Long ones pay where there are many weights to load or to sum.
    """
    problem = stencil.problem
    if stencil.taps > 16:
        return Walk(stencil, 128, channels=2, columns=4, rows=32, steps=2, prefetch=True)
    if problem.direction == "weight":
        return Walk(
            stencil, 128, channels=2, columns=4, rows=32 if problem.channels_last else 16, steps=4, prefetch=False
        )
    if stencil.transposed and (stencil.multiplier > 1 or stencil.down.spread > 1):
        return Walk(stencil, 128, channels=1, columns=4, rows=8, steps=8, prefetch=False)
    return Walk(stencil, 128, channels=2, columns=2 if problem.channels_last else 4, rows=8, steps=2, prefetch=True)


def _halvings(size: int) -> list[int]:
    return [size >> shift for shift in range(size.bit_length())]


def default(workload: Any, device: Any) -> dict[str, Any] | None:
    """The favourite, made smaller until it fits in registers and gives each multiprocessor eight warps."""
    favourite = _favourite(Stencil.of(workload))
    for columns, channels in itertools.product(_halvings(favourite.columns), _halvings(favourite.channels)):
        for steps in _halvings(favourite.steps):
            walk = replace(favourite, channels=channels, columns=columns, steps=steps)
            while walk.rows > _SHORTEST_STRIP and (
                walk.rows >= 2 * len(walk.route) or walk.chunks * walk.places < device.units * 8 * WARP
            ):
                walk = replace(walk, rows=walk.rows // 2)
            walk = replace(walk, prefetch=walk.prefetch and walk.turns > 1)
            if _fits(walk) and not _is_oversized(walk):
                return {name: getattr(walk, name) for name in _KNOBS}
    return None
