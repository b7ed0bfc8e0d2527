"""A table's dense gradient on CUDA, with its lookups grouped by a radix sort.

The sort is stable, so every run adds a row's lookups in the same order. That is what deterministic mode needs, and
max mode too, for which the lookups of one bag must be adjacent. Each digit of the row's number costs three launches.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT
from ...pieces.sizes import WARP, ceil_div
from ...pieces.types import Buffer, Expr, PrimFunc
from ..lookups import Lookups, wide
from ..problem import Problem
from .assertions import SOURCE
from .configs import Layout
from .grouping import THREADS, checked_key, counter, fill_slot, scan_warp
from .row_sums import partial_rows, sum_rows

_MOST_DIGIT_BITS = 10
_STEPS = 32
_TILE = _STEPS * WARP  # keys that one warp sorts


def radix(workload: Workload, chunks: int, unroll: int, piece: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
    rows, dim, dtype, index_dtype = problem.rows, problem.dim, problem.dtype, problem.index_dtype
    count = T.dynamic("count")
    bags = T.dynamic("bags") if problem.has_bags else count

    # As few passes as will do, with at least a digit for each lane of a warp.
    passes = ceil_div(rows.bit_length(), _MOST_DIGIT_BITS)
    bits = max(ceil_div(rows.bit_length(), passes), WARP.bit_length() - 1)
    shifts, digits, last = range(0, passes * bits, bits), 1 << bits, passes % 2

    @T.prim_func
    def main(
        grad_out: T.Tensor((bags, dim), dtype),
        input: T.Tensor((count,), index_dtype),
        bag_of: T.Tensor((count,), index_dtype) if problem.has_bags else ABSENT,
        sizes: T.Tensor((bags,), index_dtype) if problem.has_bags else ABSENT,
        argmax: T.Tensor((bags, dim), index_dtype) if problem.mode == "max" else ABSENT,
        per_sample_weights: T.Tensor((count,), dtype) if problem.weighted else ABSENT,
        grad_weight: T.Tensor((rows, dim), dtype),
        # Scratch buffers; see also grouping.py and row_sums.py.
        tallies: T.Tensor((digits, ceil_div(count, _TILE)), "int32"),
        totals: T.Tensor((digits,), "int32"),
        ranges: T.Tensor((rows + 1, 2), "int32"),  # starts as zeros
        keys: T.Tensor((2, count), "int32"),
        places: T.Tensor((2, count), "int32"),  # the position in `input` that each key came from
        sources: T.Tensor((count,), "int32"),
        partials: T.Tensor((partial_rows(count, piece), dim), "float32"),
        factors: T.Tensor((count,), "float32") if problem.scaled else ABSENT,
    ) -> None:
        lookups = Lookups(problem, input, per_sample_weights, bags, bag_of, sizes)
        blocks = ceil_div(lookups.count, THREADS)

        with T.Kernel(blocks, threads=THREADS) as block:
            T.import_source(SOURCE)
            thread = T.alloc_var("int32", init=block * THREADS + T.get_thread_binding())
            if thread < lookups.count:
                position = thread
                keys[0, position] = checked_key(lookups, position)
                places[0, position] = position

        # From the lowest digit up. Each pass moves the keys and their places to the other half.
        for turn, shift in enumerate(shifts):
            _tally_digits(lookups, keys, turn % 2, shift, digits, tallies)
            _scan_tallies(lookups, digits, tallies, totals)
            _move_keys(lookups, keys, places, turn % 2, shift, digits, tallies, totals)

        # A row's range begins and ends where the sorted keys change.
        with T.Kernel(blocks, threads=THREADS) as block:
            T.import_source(SOURCE)
            thread = T.alloc_var("int32", init=block * THREADS + T.get_thread_binding())
            if thread < lookups.count:
                slot = thread
                key = T.alloc_var("int32", init=keys[last, slot])
                if T.Or(slot == 0, keys[last, T.max(slot - 1, 0)] != key):
                    ranges[wide(key), 0] = slot
                if T.Or(slot == lookups.count - 1, keys[last, T.min(slot + 1, lookups.count - 1)] != key):
                    ranges[wide(key), 1] = slot + 1
                fill_slot(sources, factors, slot, lookups, places[last, slot])

        sum_rows(
            lookups,
            layout,
            unroll,
            piece,
            grad_out=grad_out,
            argmax=argmax,
            keys=keys,
            half=last,
            ranges=ranges,
            sources=sources,
            factors=factors,
            partials=partials,
            grad_weight=grad_weight,
        )

    return main


def _tiles(lookups: Lookups) -> Expr:
    return ceil_div(lookups.count, _TILE)


@T.macro
def _tally_digits(lookups: Lookups, keys: Buffer, half: int, shift: int, digits: int, tallies: Buffer) -> None:
    """`tallies[digit, tile]` becomes the number of the tile's keys that have this digit."""
    threads = min(digits, THREADS)
    with T.Kernel(_tiles(lookups), threads=threads) as tile:
        thread = T.get_thread_binding()
        seen = T.alloc_shared((digits,), "int32", scope="shared")
        for part in T.unroll(digits // threads):
            seen[part * threads + thread] = 0
        T.sync_threads()
        for part in T.unroll(_TILE // threads):
            position = T.alloc_var("int32", init=tile * _TILE + part * threads + thread)
            if position < lookups.count:
                digit = T.alloc_var("int32", init=(keys[half, position] >> shift) & (digits - 1))
                T.atomic_add(seen[digit], 1)
        T.sync_threads()
        for part in T.unroll(digits // threads):
            tallies[part * threads + thread, tile] = seen[part * threads + thread]


@T.macro
def _scan_tallies(lookups: Lookups, digits: int, tallies: Buffer, totals: Buffer) -> None:
    """Each tally becomes the sum of those of the tiles before it, and `totals[digit]` that of all tiles."""
    with T.Kernel(digits, threads=WARP) as digit:
        before, total = counter(), counter()
        for step in T.serial(ceil_div(_tiles(lookups), WARP)):
            tile = T.alloc_var("int32", init=step * WARP + T.get_thread_binding())
            tally = T.alloc_var("int32", init=0)
            if tile < _tiles(lookups):
                tally = tallies[digit, tile]
            scan_warp(tally, before, total)
            if tile < _tiles(lookups):
                tallies[digit, tile] = before[0]
        if T.get_thread_binding() == 0:
            totals[digit] = total[0]


@T.macro
def _move_keys(
    lookups: Lookups, keys: Buffer, places: Buffer, half: int, shift: int, digits: int, tallies: Buffer, totals: Buffer
) -> None:
    """One warp moves a tile's keys, a step of 32 at a time, which keeps their order."""
    with T.Kernel(_tiles(lookups), threads=WARP) as tile:
        lane = T.get_thread_binding()
        cursors = T.alloc_shared((digits,), "int32", scope="shared")  # the tile's next slot for each digit
        loaded = T.alloc_local((_STEPS, 2), "int32")  # all at once, so that no step waits for memory
        for step in T.unroll(_STEPS):
            position = T.alloc_var("int32", init=T.min(tile * _TILE + step * WARP + lane, lookups.count - 1))
            loaded[step, 0] = keys[half, position]
            loaded[step, 1] = places[half, position]

        # A key comes after all those with a lower digit, and those of earlier tiles with the same one.
        before, total = counter(), counter()
        for part in T.unroll(digits // WARP):
            scan_warp(totals[part * WARP + lane], before, total)
            cursors[part * WARP + lane] = before[0] + tallies[part * WARP + lane, tile]

        for step in T.unroll(_STEPS):
            in_bounds = T.alloc_var("bool", init=tile * _TILE + step * WARP + lane < lookups.count)
            present, key, place = in_bounds, loaded[step, 0], loaded[step, 1]
            digit = T.alloc_var("int32", init=(key >> shift) & (digits - 1))
            # Lanes with the same digit take adjacent slots, in the order of the lanes.
            peers = T.alloc_var("uint32", init=T.match_any_sync(T.Select(present, digit, -1)))
            lower_lanes = (T.uint32(1) << T.cast(lane, "uint32")) - T.uint32(1)
            rank = T.alloc_var("int32", init=T.cast(T.popcount(peers & lower_lanes), "int32"))
            T.sync_warp()
            slot = T.alloc_var("int32", init=cursors[digit] + rank)
            T.sync_warp()
            if present:
                keys[1 - half, slot] = key
                places[1 - half, slot] = place
                if rank == 0:
                    cursors[digit] = slot + T.cast(T.popcount(peers), "int32")
