"""Which tile a block takes in each turn, and which part of the depth. The turns of all the blocks are the *waves*."""

from typing import NamedTuple

import tilelang.language as T

from ..buffers import once
from ..sizes import ceil_div
from ..types import Expr, Index
from .tiling import Tiling


class Job(NamedTuple):
    """A block's part of a job."""

    row: Index
    column: Index
    share: Index
    phase: Index
    first_step: Index
    steps: Index


def turns(tiling: Tiling, block: Expr) -> Expr:
    count = tiling.jobs
    if tiling.splits_tail:
        tail = tiling.tail(T.min, T.max)
        count = tail.first + tail.tiles * tail.shares
    return ceil_div(count - block // tiling.cluster, tiling.clusters)


def job(tiling: Tiling, block: Expr, turn: Expr) -> Job:
    product, cluster = tiling.product, block // tiling.cluster
    tile, share, phase, first_step, steps = turn * tiling.clusters + cluster, 0, 0, 0, tiling.steps
    if product.phases:  # they differ in length, so each block takes them all in rotation
        count = product.phases.count
        tile, phase = tile // count, natural((tile + tile // count // max(tiling.clusters // count, 1)) % count)
        steps = once(product.phases.steps(phase))
    elif tiling.splits > 1:
        share, tile = _divided(tile, tiling.jobs_down * tiling.jobs_across)
        first_step = share * steps
        # A depth that varies may end before the share starts. One step of zeros then clears its sums.
        steps = once(T.max(T.min(steps, product.steps - first_step), 1))
    elif tiling.splits_tail:
        tail = tiling.tail(T.min, T.max)
        shares = once(T.Select(tile < tail.first, 1, tail.shares))
        part = natural(T.truncdiv(T.max(tile - tail.first, 0), T.max(tail.tiles, 1)))
        tile, first_step = once(tile - part * tail.tiles), natural(T.truncdiv(part * steps, shares))
        steps = once(T.truncdiv((part + 1) * steps, shares) - first_step)
    return Job(*corner(tiling, tile, block), share, phase, first_step, steps)


def corner(tiling: Tiling, tile: Expr, block: Expr) -> tuple[Expr, Expr]:
    """Tiles run down strips of `swizzle`, so that those in flight together share more of their operands in L2."""
    below, beside = tiling.cluster_shape
    if tiling.swizzle == 1:
        down, across = _divided(tile, tiling.jobs_across)
    else:
        strip, within = _divided(tile, tiling.swizzle * tiling.jobs_across)
        across, down = _divided(within, T.min(tiling.swizzle, tiling.jobs_down - strip * tiling.swizzle))
        down += strip * tiling.swizzle
    row, column = natural(down * below + block % below), natural(across * beside + block % beside)
    return row * tiling.rows, column * tiling.width


def _divided(index: Expr, size: Index) -> tuple[Expr, Expr]:
    quotient = natural(T.truncdiv(index, size))
    return quotient, index - quotient * size


def natural(index: Expr) -> Expr:
    """Computed once, and known not to be negative, which spares each division of it a test of its sign."""
    return T.max(once(index), 0)
