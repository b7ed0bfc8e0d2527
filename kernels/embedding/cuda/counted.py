"""A table's dense gradient on CUDA, with its lookups grouped by counting them with integer atomics.

Three small launches group the lookups, however large the table is. But atomics leave a row's lookups in any order, so
the last bits of its sum vary from run to run. `radix` keeps the order.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT
from ...pieces.sizes import WARP, ceil_div
from ...pieces.types import PrimFunc
from ..lookups import Lookups, wide
from ..problem import Problem
from .assertions import SOURCE
from .configs import Layout
from .grouping import THREADS, checked_key, counter, fill_slot, scan_warp
from .row_sums import partial_rows, sum_rows


def counted(workload: Workload, chunks: int, unroll: int, piece: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
    rows, dim, dtype, index_dtype = problem.rows, problem.dim, problem.dtype, problem.index_dtype
    count = T.dynamic("count")
    bags = T.dynamic("bags") if problem.has_bags else count

    @T.prim_func
    def main(
        grad_out: T.Tensor((bags, dim), dtype),
        input: T.Tensor((count,), index_dtype),
        bag_of: T.Tensor((count,), index_dtype) if problem.has_bags else ABSENT,
        sizes: T.Tensor((bags,), index_dtype) if problem.has_bags else ABSENT,
        per_sample_weights: T.Tensor((count,), dtype) if problem.weighted else ABSENT,
        grad_weight: T.Tensor((rows, dim), dtype),
        # Scratch buffers; see grouping.py and row_sums.py.
        ranges: T.Tensor((rows + 1, 2), "int32"),  # starts as zeros
        keys: T.Tensor((2, count), "int32"),  # the first half goes by position, and the second by slot
        places: T.Tensor((2, count), "int32"),  # in the first half, each lookup's place among those of its row
        sources: T.Tensor((count,), "int32"),
        partials: T.Tensor((partial_rows(count, piece), dim), "float32"),
        factors: T.Tensor((count,), "float32") if problem.scaled else ABSENT,
    ) -> None:
        lookups = Lookups(problem, input, per_sample_weights, bags, bag_of, sizes)
        blocks = ceil_div(lookups.count, THREADS)

        # Count each row's lookups. The count before its own is a lookup's place in the row.
        with T.Kernel(blocks, threads=THREADS) as block:
            T.import_source(SOURCE)
            thread = T.alloc_var("int32", init=block * THREADS + T.get_thread_binding())
            if thread < lookups.count:
                position = thread
                key = checked_key(lookups, position)
                keys[0, position] = key
                keys[1, position] = rows  # some slots will stay empty
                if key < rows:
                    places[0, position] = T.atomic_add(ranges[wide(key), 1], 1, return_prev=True)

        # The first lookup of each row reserves slots for all of them, from a counter in the spare last range.
        with T.Kernel(blocks, threads=THREADS) as block:
            position = T.alloc_var("int32", init=block * THREADS + T.get_thread_binding())
            key = T.alloc_var("int32", init=rows)
            length = T.alloc_var("int32", init=0)
            base = T.alloc_var("int32", init=0)
            before, total = counter(), counter()
            if position < lookups.count:
                key = keys[0, position]
            if T.And(key < rows, places[0, T.min(position, lookups.count - 1)] == 0):
                length = ranges[wide(key), 1]
            # Atomics on one address take turns, so a warp makes only one.
            scan_warp(length, before, total)
            if T.get_thread_binding() % WARP == 0:
                base = T.atomic_add(ranges[wide(rows), 0], total[0], return_prev=True)
            base = T.shfl_sync(base, 0)
            if length > 0:
                ranges[wide(key), 0] = base + before[0]
                ranges[wide(key), 1] = base + before[0] + length

        # Each lookup fills its slot.
        with T.Kernel(blocks, threads=THREADS) as block:
            T.import_source(SOURCE)
            thread = T.alloc_var("int32", init=block * THREADS + T.get_thread_binding())
            if thread < lookups.count:
                position = thread
                key = T.alloc_var("int32", init=keys[0, position])
                if key < rows:
                    slot = T.alloc_var("int32", init=ranges[wide(key), 0] + places[0, position])
                    keys[1, slot] = key
                    fill_slot(sources, factors, slot, lookups, position)

        sum_rows(
            lookups,
            layout,
            unroll,
            piece,
            grad_out=grad_out,
            argmax=ABSENT,
            keys=keys,
            half=1,
            ranges=ranges,
            sources=sources,
            factors=factors,
            partials=partials,
            grad_weight=grad_weight,
        )

    return main
