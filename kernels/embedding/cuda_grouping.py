"""Two ways to bring each row's lookups side by side on CUDA.

Both fill a *slot* for each lookup: `keys[last, slot]` is its row, `sources[slot]` its row of `grad_out`, and
`factors[slot]` its share of that. `ranges[row]` is the row's first slot and the one past its last. A lookup that has
no gradient gets the key `rows`. `keys` and `places` have two halves, since each step reads one and writes the other.
"""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ..sizes import WARP, ceil_div
from .cuda_team import SOURCE, as_float, require
from .lookups import Lookups, wide

_THREADS = 256
_MOST_DIGIT_BITS = 10
_STEPS = 32
TILE = _STEPS * WARP  # keys that one warp sorts


@T.macro
def _each_lookup(lookups: Lookups, task: Any) -> None:
    with T.Kernel(ceil_div(lookups.count, _THREADS), threads=_THREADS) as block:
        T.import_source(SOURCE)
        position = T.alloc_var("int32", init=block * _THREADS + T.get_thread_binding())
        if position < lookups.count:
            task(position)


@T.macro
def _key(lookups: Lookups, position: Any) -> Any:
    index = lookups.buffers["input"][position]
    require(T.Or(lookups.is_row(index), T.Not(lookups.has_bag(position))), "bad_index")
    key = T.alloc_var("int32")
    key = T.Select(lookups.contributes(position), T.cast(index, "int32"), lookups.problem.rows)
    return key


@T.macro
def _fill_slot(lookups: Lookups, slot: Any, position: Any) -> None:
    lookups.buffers["sources"][slot] = lookups.bag(position)
    if lookups.problem.scaled:
        lookups.buffers["factors"][slot] = lookups.factor(position, as_float)


@T.macro
def _scan_warp(value: Any, before: Any, total: Any) -> None:
    """Sets `before[0]` to `total[0]` plus the values of the lower lanes, and adds the warp's sum to `total[0]`."""
    running = T.alloc_var("int32", init=value)
    other = T.alloc_var("int32")
    for level in T.unroll(WARP.bit_length() - 1):
        other = T.shfl_up(running, 1 << level)
        running += T.Select(T.get_thread_binding() % WARP >= 1 << level, other, 0)
    before[0] = total[0] + running - value
    other = T.shfl_sync(running, WARP - 1)
    total[0] += other


@T.macro
def _counter() -> Any:
    counter = T.alloc_local((1,), "int32")
    counter[0] = 0
    return counter


def group_by_counting(lookups: Lookups) -> int:
    """Atomics rank a row's lookups, and hand out the slots. Returns `last`."""
    rows, buffers = lookups.problem.rows, lookups.buffers
    keys, ranks, ranges = buffers["keys"], buffers["places"], buffers["ranges"]

    @T.macro
    def rank(position: Any) -> None:
        key = _key(lookups, position)
        keys[0, position] = key
        keys[1, position] = rows
        if key < rows:
            ranks[0, position] = T.atomic_add(ranges[wide(key), 1], 1, return_prev=True)

    @T.macro
    def reserve() -> None:
        """The first lookup of each row takes slots for all. One atomic serves a warp, on the spare last range."""
        with T.Kernel(ceil_div(lookups.count, _THREADS), threads=_THREADS) as block:
            position = T.alloc_var("int32", init=block * _THREADS + T.get_thread_binding())
            key = T.alloc_var("int32", init=rows)
            length = T.alloc_var("int32", init=0)
            base = T.alloc_var("int32", init=0)
            before, total = _counter(), _counter()
            if position < lookups.count:
                key = keys[0, position]
            if T.And(key < rows, ranks[0, T.min(position, lookups.count - 1)] == 0):
                length = ranges[wide(key), 1]
            _scan_warp(length, before, total)
            if T.get_thread_binding() % WARP == 0:
                base = T.atomic_add(ranges[wide(rows), 0], total[0], return_prev=True)
            base = T.shfl_sync(base, 0)
            if length > 0:
                ranges[wide(key), 0] = base + before[0]
                ranges[wide(key), 1] = base + before[0] + length

    @T.macro
    def place(position: Any) -> None:
        key = T.alloc_var("int32", init=keys[0, position])
        if key < rows:
            slot = T.alloc_var("int32", init=ranges[wide(key), 0] + ranks[0, position])
            keys[1, slot] = key
            _fill_slot(lookups, slot, position)

    _each_lookup(lookups, rank)
    reserve()
    _each_lookup(lookups, place)
    return 1


def radix_digits(rows: int) -> tuple[int, int]:
    """The passes that sort keys up to `rows`, and the bits of each."""
    passes = ceil_div(rows.bit_length(), _MOST_DIGIT_BITS)
    return passes, max(ceil_div(rows.bit_length(), passes), WARP.bit_length() - 1)


class RadixPass:
    """One stable pass: count each tile's digits, sum those counts across the tiles, and move every key."""

    def __init__(self, lookups: Lookups, turn: int, bits: int) -> None:
        self.count, self.tiles, self.digits = lookups.count, ceil_div(lookups.count, TILE), 1 << bits
        self.shift, self.source, self.target = turn * bits, turn % 2, 1 - turn % 2
        self.keys, self.places = lookups.buffers["keys"], lookups.buffers["places"]
        self.tallies, self.totals = lookups.buffers["tallies"], lookups.buffers["totals"]

    def _digit(self, key: Any) -> Any:
        return (key >> self.shift) & (self.digits - 1)

    @inline
    def tally(self) -> None:
        threads = min(self.digits, _THREADS)
        with T.Kernel(self.tiles, threads=threads) as tile:
            thread = T.get_thread_binding()
            seen = T.alloc_shared((self.digits,), "int32", scope="shared")
            for part in T.unroll(self.digits // threads):
                seen[part * threads + thread] = 0
            T.sync_threads()
            for part in T.unroll(TILE // threads):
                position = T.alloc_var("int32", init=tile * TILE + part * threads + thread)
                if position < self.count:
                    digit = T.alloc_var("int32", init=self._digit(self.keys[self.source, position]))
                    T.atomic_add(seen[digit], 1)
            T.sync_threads()
            for part in T.unroll(self.digits // threads):
                self.tallies[part * threads + thread, tile] = seen[part * threads + thread]

    @inline
    def accumulate(self) -> None:
        with T.Kernel(self.digits, threads=WARP) as digit:
            before, total = _counter(), _counter()
            for step in T.serial(ceil_div(self.tiles, WARP)):
                tile = T.alloc_var("int32", init=step * WARP + T.get_thread_binding())
                tally = T.alloc_var("int32", init=0)
                if tile < self.tiles:
                    tally = self.tallies[digit, tile]
                _scan_warp(tally, before, total)
                if tile < self.tiles:
                    self.tallies[digit, tile] = before[0]
            if T.get_thread_binding() == 0:
                self.totals[digit] = total[0]

    @inline
    def move(self) -> None:
        with T.Kernel(self.tiles, threads=WARP) as tile:
            lane = T.get_thread_binding()
            cursors = T.alloc_shared((self.digits,), "int32", scope="shared")
            held = T.alloc_local((_STEPS, 2), "int32")
            for step in T.unroll(_STEPS):
                position = T.alloc_var("int32", init=T.min(tile * TILE + step * WARP + lane, self.count - 1))
                held[step, 0] = self.keys[self.source, position]
                held[step, 1] = self.places[self.source, position]
            before, total = _counter(), _counter()
            for part in T.unroll(self.digits // WARP):
                _scan_warp(self.totals[part * WARP + lane], before, total)
                cursors[part * WARP + lane] = before[0] + self.tallies[part * WARP + lane, tile]
            for step in T.unroll(_STEPS):
                present = T.alloc_var("bool", init=tile * TILE + step * WARP + lane < self.count)
                self._move_step(cursors, present, held[step, 0], held[step, 1])

    @inline
    def _move_step(self, cursors: Any, present: Any, key: Any, place: Any) -> None:
        """Lanes with the same digit take adjacent slots, in the order of the lanes."""
        digit = T.alloc_var("int32", init=self._digit(key))
        peers = T.alloc_var("uint32", init=T.match_any_sync(T.Select(present, digit, -1)))
        lower_lanes = (T.uint32(1) << T.cast(T.get_thread_binding(), "uint32")) - T.uint32(1)
        rank = T.alloc_var("int32", init=T.cast(T.popcount(peers & lower_lanes), "int32"))
        T.sync_warp()
        slot = T.alloc_var("int32", init=cursors[digit] + rank)
        T.sync_warp()
        if present:
            self.keys[self.target, slot] = key
            self.places[self.target, slot] = place
            if rank == 0:
                cursors[digit] = slot + T.cast(T.popcount(peers), "int32")


def group_by_sorting(lookups: Lookups) -> int:
    """A radix sort, so each row's lookups stay in order. Returns `last`."""
    keys, places, ranges = (lookups.buffers[name] for name in ("keys", "places", "ranges"))
    passes, bits = radix_digits(lookups.problem.rows)
    last = passes % 2

    @T.macro
    def start(position: Any) -> None:
        keys[0, position] = _key(lookups, position)
        places[0, position] = position

    @T.macro
    def finish(slot: Any) -> None:
        key = T.alloc_var("int32", init=keys[last, slot])
        if T.Or(slot == 0, keys[last, T.max(slot - 1, 0)] != key):
            ranges[wide(key), 0] = slot
        if T.Or(slot == lookups.count - 1, keys[last, T.min(slot + 1, lookups.count - 1)] != key):
            ranges[wide(key), 1] = slot + 1
        _fill_slot(lookups, slot, places[last, slot])

    _each_lookup(lookups, start)
    for turn in range(passes):
        radix = RadixPass(lookups, turn, bits)
        radix.tally()
        radix.accumulate()
        radix.move()
    _each_lookup(lookups, finish)
    return last
