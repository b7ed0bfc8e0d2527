"""`embedding_bag` on a CPU: one thread checks the offsets and the indices, and then each task pools a bag.

It also saves what the backward pass needs: each lookup's bag, each bag's size, and in max mode the rows that won.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import zeros
from ...pieces.halves import as_stored
from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import Buffer, PrimFunc
from ..lookups import Bags, Lookups, wide
from ..problem import Problem
from ..quantizer import Quantizer
from .loops import parallel_if
from .rows import SOURCE, Table, check_indices, store


def pool(workload: Workload, ahead: int, grain: int) -> PrimFunc:
    problem = Problem.of(workload)
    dim, index_dtype, is_max = problem.dim, problem.index_dtype, problem.mode == "max"
    stored = as_stored(problem.table)
    offsets_spec = workload["offsets"]
    count, bag_count, edges = T.dynamic("count"), T.dynamic("bags"), T.dynamic("edges")

    @T.prim_func
    def main(
        input: T.Tensor((count,), index_dtype),
        weight: tensor(stored),  # (rows, dim)
        offsets: T.Tensor((edges,), offsets_spec.dtype) if offsets_spec else ABSENT,
        per_sample_weights: T.Tensor((count,), stored.dtype) if problem.weighted else ABSENT,
        scale: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        zero_point: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        out: T.Tensor((bag_count, dim), stored.dtype),
        bag_of: T.Tensor((count,), index_dtype),
        sizes: T.Tensor((bag_count,), index_dtype),
        argmax: T.Tensor((bag_count, dim), index_dtype) if is_max else ABSENT,
        bad_offsets: T.Tensor((1,), "int32"),
        bad_index: T.Tensor((1,), "int32"),
        eps: T.float32 if problem.quantizes else ABSENT,
    ) -> None:
        with T.attr(0, "pragma_import_c", SOURCE):
            lookups, table = Lookups(problem, input, per_sample_weights), Table(weight, problem, ahead)
            bags = Bags(lookups, bag_count, offsets)

            # The offsets are checked in 64 bits, since a bad one could look good in 32.
            done = T.alloc_var("int32", init=0)
            for bag in T.serial(bags.count):
                begin = T.alloc_var("int64", init=bags.edge(bag))
                end = T.alloc_var("int64", init=bags.edge(bag + 1))
                if bags.is_valid(bag, begin, end):
                    done = T.cast(end, "int32")
                    for position in T.serial(T.cast(begin, "int32"), done):
                        bag_of[position] = T.cast(bag, index_dtype)
                else:
                    bad_offsets[0] = 1
            # The rest belong to no bag, so their indices may be anything.
            for position in T.serial(done, lookups.count):
                bag_of[position] = T.cast(bags.count, index_dtype)
            check_indices(lookups, done, bad_index)

            tasks, work = bags.count, lookups.elements
            for bag in parallel_if(work >= grain, tasks):
                pooled = zeros(dim, "float32")
                winners: Buffer = zeros(dim, "int32") if is_max else ABSENT
                size = T.alloc_var("int32", init=0)
                begin = T.alloc_var("int32", init=T.cast(bags.edge(bag), "int32"))
                end = T.alloc_var("int32", init=T.cast(bags.edge(bag + 1), "int32"))

                for step in T.serial(T.Select(bad_offsets[0] == 0, end - begin, 0)):
                    quantizer = Quantizer(problem, scale, zero_point, eps)
                    row = T.alloc_var("int32", init=table.look_up(lookups, begin + step))
                    table.calibrate(quantizer, row)
                    factor = T.alloc_var("float32", init=lookups.factor(begin + step) if problem.weighted else 1)
                    if problem.padding < 0 or row != problem.padding:
                        for column in T.serial(dim):
                            value = quantizer.apply(table[row, column])
                            if not is_max:
                                pooled[column] += value * factor
                            elif T.Or(size == 0, value > pooled[column]):
                                winners[column] = row
                                pooled[column] = value
                        size += 1

                sizes[bag] = T.cast(size, index_dtype)
                divisor = T.cast(T.max(size, 1), "float32")
                for column in T.serial(dim):
                    result = pooled[column] / divisor if problem.mode == "mean" else pooled[column]
                    store(out, (bag, column), result, problem.dtype)
                    if is_max:
                        winner = winners[column] | -T.cast(size == 0, "int32")  # -1 in an empty bag
                        argmax[wide(bag), wide(column)] = T.cast(winner, index_dtype)

    return main
