"""The values of a bag's sparse gradient on a CPU: each task gives one lookup its share of its bag's gradient."""

import tilelang.language as T

from autotune import Workload

from ...pieces.halves import as_stored
from ...pieces.signatures import ABSENT
from ...pieces.types import PrimFunc
from ..lookups import Lookups
from ..problem import Problem
from .loops import parallel_if
from .rows import SOURCE, load, store


def spread(workload: Workload, grain: int) -> PrimFunc:
    problem = Problem.of(workload)
    dim, dtype, index_dtype = problem.dim, problem.dtype, problem.index_dtype
    stored_dtype = as_stored(workload["grad_out"]).dtype
    count, bags = T.dynamic("count"), T.dynamic("bags")

    @T.prim_func
    def main(
        grad_out: T.Tensor((bags, dim), stored_dtype),
        input: T.Tensor((count,), index_dtype),
        bag_of: T.Tensor((count,), index_dtype),
        sizes: T.Tensor((bags,), index_dtype),
        per_sample_weights: T.Tensor((count,), stored_dtype) if problem.weighted else ABSENT,
        values: T.Tensor((count, dim), stored_dtype),
    ) -> None:
        with T.attr(0, "pragma_import_c", SOURCE):
            lookups = Lookups(problem, input, per_sample_weights, bags, bag_of, sizes)
            tasks, work = lookups.count, lookups.elements
            for position in parallel_if(work >= grain, tasks):
                bag = T.alloc_var("int32", init=lookups.bag(position))
                factor = T.alloc_var("float32", init=lookups.factor(position))
                used = T.alloc_var("int32", init=T.cast(lookups.has_gradient(position), "int32"))
                # Selected, and not multiplied by 0: padding must get zeros even from an infinite gradient.
                for column in T.serial(dim):
                    value = T.alloc_var("float32", init=load(grad_out, bag, column, dtype) * factor)
                    store(values, (position, column), T.Select(used != 0, value, T.float32(0)), dtype)

    return main
