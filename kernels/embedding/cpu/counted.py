"""A table's dense gradient on a CPU: one thread sorts the lookups by row, and then each task sums a row in float64.

So no two threads write the same row, the order of each sum is fixed, and the table needs no pass to zero it.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import opaque
from ...pieces.halves import as_stored, narrow
from ...pieces.signatures import ABSENT
from ...pieces.types import PrimFunc
from ..lookups import Lookups, size_value, wide
from ..problem import Problem
from .loops import parallel_if
from .rows import SOURCE, Prefetcher, load


def counted(workload: Workload, ahead: int, grain: int) -> PrimFunc:
    problem = Problem.of(workload)
    dim, dtype, index_dtype, is_max = problem.dim, problem.dtype, problem.index_dtype, problem.mode == "max"
    stored_dtype = as_stored(workload["grad_out"]).dtype
    count = T.dynamic("count")
    bags = T.dynamic("bags") if problem.has_bags else count
    rows = T.dynamic("rows")  # given the number, TileLang overflows int32 as it analyses the stores to a large table

    @T.prim_func
    def main(
        grad_out: T.Tensor((bags, dim), stored_dtype),
        input: T.Tensor((count,), index_dtype),
        bag_of: T.Tensor((count,), index_dtype) if problem.has_bags else ABSENT,
        sizes: T.Tensor((bags,), index_dtype) if problem.has_bags else ABSENT,
        argmax: T.Tensor((bags, dim), index_dtype) if is_max else ABSENT,
        per_sample_weights: T.Tensor((count,), stored_dtype) if problem.weighted else ABSENT,
        grad_weight: T.Tensor((rows, dim), stored_dtype),
        starts: T.Tensor((problem.rows + 1,), "int32"),  # scratch, at first zeros: where each row's slots begin
        slots: T.Tensor((count, 2), "int32"),  # scratch: a lookup's position and its bag
        bad_index: T.Tensor((1,), "int32"),
    ) -> None:
        with T.attr(0, "pragma_import_c", SOURCE):
            lookups = Lookups(problem, input, per_sample_weights, bags, bag_of, sizes)
            prefetcher = Prefetcher(grad_out, dim, problem, ahead)

            # A counting sort. First count each row's lookups, and find where its slots end.
            for each in T.serial(lookups.count):
                if lookups.has_gradient(each):
                    starts[input[each]] += 1
                elif T.And(lookups.has_bag(each), T.Not(lookups.is_row(input[each]))):
                    bad_index[0] = 1
            total = T.alloc_var("int32", init=0)
            for row in T.serial(problem.rows + 1):
                total += starts[row]
                starts[row] = total

            # Fill them from the back, which keeps their order, and leaves `starts` at each row's first slot.
            position = T.alloc_var("int32", init=lookups.count)
            for _ in T.serial(lookups.count):
                position -= 1
                if lookups.has_gradient(position):
                    slot = T.alloc_var("int32", init=starts[input[position]] - 1)
                    starts[input[position]] = slot
                    slots[wide(slot), 0] = position
                    slots[wide(slot), 1] = lookups.bag(position)

            tasks, work = size_value(rows), lookups.elements + wide(rows) * dim
            for row in parallel_if(work >= grain, tasks):
                sums = T.alloc_local((dim,), "float64")
                first = T.alloc_var("int32", init=starts[row])
                length = T.alloc_var("int32", init=starts[row + 1] - first)
                previous = T.alloc_var("int32", init=-1)
                if length > 0:  # most rows of a large table are only to be zeroed
                    for column in T.serial(dim):
                        sums[column] = T.float64(0)
                for step in T.serial(length):
                    # If that slot was never filled, only a hint is wasted.
                    later = slots[wide(T.min(first + step + ahead, lookups.count - 1)), 1]
                    bag = T.alloc_var("int32", init=prefetcher.fetch(later, passing=slots[wide(first + step), 1]))
                    factor = T.alloc_var("float32", init=lookups.factor(slots[wide(first + step), 0]))
                    if problem.by_frequency:
                        factor /= T.cast(length, "float32")
                    if not is_max or bag != previous:  # a row wins once, however often it is in the bag
                        for column in T.serial(dim):
                            if not is_max or argmax[wide(bag), wide(column)] == row:
                                sums[column] += T.cast(load(grad_out, bag, column, dtype) * factor, "float64")
                    previous = bag
                for column in T.serial(dim):
                    element = T.alloc_var(stored_dtype, init=T.cast(0, stored_dtype))
                    if length > 0:
                        element = narrow(opaque(T.cast(sums[column], "float32")), dtype)
                    grad_weight[wide(row), wide(column)] = element

    return main
