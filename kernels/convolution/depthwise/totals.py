"""The weight's gradient from the sums of single threads, added in a fixed order.

Each block leaves its totals in scratch memory and a second launch adds them, unless one block has all the terms.
"""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ...pieces.program import Buffers, alias, program, widened_if, zeros
from ...sizes import WARP, ceil_div
from .geometry import Teams
from .stencil import Stencil

Accumulate = Callable[[Buffers, Any, Any, Any], None]
"""Gets the buffers, a chunk of the weights, the thread's number among those that have it, and the sums to add to."""

_SHARED_FLOATS = 4096  # what shared memory takes is lost to the L1 cache
_MERGED_AT_ONCE = 16


@T.macro
def _add_up(teams: Teams, sums: Any, record: Callable[[Any, Any, Any], None]) -> None:
    """Gives `record` each total of the block, after its chunk in the group and its place in the chunk."""
    thread, count = T.get_thread_binding(), int(sums.shape[0])
    lanes = WARP if teams.group == 1 else 1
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
                record(member, part * share + own, total[0])


@T.macro
def _launch(teams: Teams, splits: int, is_large: bool, accumulate: Callable[..., None], totals: Any) -> None:
    """`totals` has a row for each split."""
    count = int(totals.shape[1]) // teams.chunks
    with T.Kernel(teams.groups * splits, threads=teams.threads) as block:
        thread, index = T.get_thread_binding(), widened_if(is_large, block)
        first, split = index % teams.groups * teams.group, index // teams.groups
        sums = zeros(count, "float32")
        if first + thread % teams.group < teams.chunks:
            accumulate(first + thread % teams.group, split * teams.depth + thread // teams.group, sums)
        _add_up(teams, sums, lambda member, *rest: _record(teams, totals, split, first + member, *rest))


@T.macro
def _record(teams: Teams, totals: Any, split: Any, chunk: Any, entry: Any, total: Any) -> None:
    if chunk < teams.chunks:
        totals[split, chunk * (int(totals.shape[1]) // teams.chunks) + entry] = T.cast(total, totals.dtype)


@T.macro
def _merge(partials: Any, depth: int, entry: Any, first: Any, sums: Any) -> None:
    splits = int(partials.shape[0])
    at_once = min(ceil_div(splits, depth), _MERGED_AT_ONCE)
    for turn in T.serial(ceil_div(splits, depth * at_once)):
        fetched = zeros(at_once, "float32")
        for step in T.unroll(at_once):
            split = (turn * at_once + step) * depth + first
            if split < splits:
                fetched[step] = partials[split, entry]
        for step in T.unroll(at_once):
            sums[0] += fetched[step]


def summing_program(stencil: Stencil, teams: Teams, splits: int, accumulate: Accumulate) -> Any:
    """`splits` blocks share each group of chunks."""
    tensors = stencil.problem.tensors
    count = tensors["grad_weight"].numel
    is_large = stencil.is_large or splits * count >= 2**30
    depth = min(1 << (ceil_div(splits, _MERGED_AT_ONCE) - 1).bit_length(), 64)
    merging = Teams(count, max(256 // depth, 8), depth)  # eight floats fill a sector

    def body(buffers: Buffers) -> None:
        result = alias(buffers["grad_weight"], (1, count), stencil.problem.dtype)
        partials = buffers.get("partials", result)
        _launch(teams, splits, is_large, lambda *rest: accumulate(buffers, *rest), partials)
        if splits > 1:
            _launch(merging, 1, is_large, lambda *rest: _merge(partials, depth, *rest), result)

    return program(tensors | ({"partials": TensorSpec((splits, count), "float32")} if splits > 1 else {}), (), body)
