"""The weight's gradient from the sums of single threads, added in a fixed order.

Each block leaves its totals in scratch memory and a second launch adds them, unless one block has all the terms.
"""

import tilelang.language as T

from ....pieces.buffers import widened_if, zeros
from ....pieces.sizes import WARP, ceil_div
from ....pieces.types import Buffer, Index
from .configs import Teams

_SHARED_FLOATS = 4096  # what shared memory takes is lost to the L1 cache
_MERGED_AT_ONCE = 16


@T.macro
def add_up(teams: Teams, sums: Buffer, totals: Buffer, split: Index, first: Index) -> None:
    """Adds the `sums` of the threads that have the same chunk, into `totals[split]`. `first` is the block's chunk."""
    thread, count = T.get_thread_binding(), int(sums.shape[0])
    lanes = WARP if teams.group == 1 else 1  # a warp with one chunk can shuffle
    for level in tuple(range(lanes.bit_length() - 1)):
        for entry in T.unroll(count):
            sums[entry] += T.shfl_xor(sums[entry], 1 << level)
    holders = teams.threads // lanes
    rounds = ceil_div(count * holders, _SHARED_FLOATS)
    share = ceil_div(count, rounds)
    held = T.alloc_shared((holders, share | 1), "float32", scope="shared")  # an odd pitch avoids bank conflicts
    total = T.alloc_local((1,), "float32")
    for part in T.unroll(rounds):
        if part > 0:
            T.sync_threads()
        if thread % lanes == 0:
            for entry in T.unroll(share):
                if part * share + entry < count:
                    held[thread // lanes, entry] = sums[part * share + entry]
        T.sync_threads()
        for turn in T.serial(ceil_div(share * teams.group, teams.threads)):
            member, own = (turn * teams.threads + thread) // share, (turn * teams.threads + thread) % share
            if member < teams.group and part * share + own < count:
                total[0] = 0
                for other in T.serial(teams.depth // lanes):
                    total[0] += held[other * teams.group + member, own]
                chunk, entry, value = first + member, part * share + own, total[0]
                if chunk < teams.chunks:
                    totals[split, chunk * count + entry] = T.cast(value, totals.dtype)


@T.macro
def merge(partials: Buffer, totals: Buffer, is_large: bool) -> None:
    """The second launch, which adds the rows of `partials` into the one row of `totals`."""
    splits, count = int(partials.shape[0]), int(partials.shape[1])
    depth = min(1 << (ceil_div(splits, _MERGED_AT_ONCE) - 1).bit_length(), 64)
    teams = Teams(count, max(256 // depth, 8), depth)  # eight floats fill a sector
    at_once = min(ceil_div(splits, depth), _MERGED_AT_ONCE)
    with T.Kernel(teams.groups, threads=teams.threads) as block:
        thread, index = T.get_thread_binding(), widened_if(is_large, block)
        first, row = index % teams.groups * teams.group, index // teams.groups
        sums = zeros(1, "float32")
        if first + thread % teams.group < count:
            entry, place = first + thread % teams.group, row * depth + thread // teams.group
            for turn in T.serial(ceil_div(splits, depth * at_once)):
                fetched = zeros(at_once, "float32")  # all loads are under way before the first is needed
                for step in T.unroll(at_once):
                    split = (turn * at_once + step) * depth + place
                    if split < splits:
                        fetched[step] = partials[split, entry]
                for step in T.unroll(at_once):
                    sums[0] += fetched[step]
        add_up(teams, sums, totals, row, first)
