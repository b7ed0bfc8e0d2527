"""`sum_to_shape`, in float64 and in a fixed order.

The compiler may not reorder additions, so it vectorises only totals that are independent. A task therefore keeps
`block` of them side by side: parts of one sum where its terms are neighbours in memory, and else neighbouring sums.
"""

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.buffers import alias, opaque, own_buffers_if
from ...pieces.halves import as_stored, narrow, widen
from ...pieces.signatures import tensor
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..layout import offset
from ..reduction import Reduction
from .options import with_flags


def sums(input: TensorSpec, shape: tuple[int, ...], block: int, parallel: bool) -> PrimFunc:
    reduction = Reduction.of(input, shape)
    kernel = row_sums if reduction.along else column_sums
    # The widest registers, since converting to float64 is arithmetic and not memory traffic.
    return with_flags(kernel(reduction, shape, block, parallel), vector_bytes=64)


def row_sums(reduction: Reduction, shape: tuple[int, ...], block: int, parallel: bool) -> PrimFunc:
    """A task is one sum. Its terms lie in runs, and each run is added in chunks of `block`."""
    stored, tasks, step = as_stored(reduction.source), reduction.sums, reduction.step
    runs = reduction.length // reduction.run
    chunks, rest = divmod(reduction.run, block)
    index_type = "int64" if reduction.is_large else "int32"

    @T.prim_func
    def main(input: tensor(stored), out: T.Tensor(shape, stored.dtype), scale: T.float32) -> None:
        # TileLang gives the grid to OpenMP. Where threads would cost more than they save, the loop has the tasks.
        with T.Kernel(T.cast(tasks if parallel else 1, index_type)) as outer:
            totals = Totals(reduction, input, out, block)
            for inner in T.serial(T.cast(1 if parallel else tasks, index_type)):
                row = outer + inner
                totals.clear()
                for run in T.serial(T.cast(runs, index_type)):
                    start = offset(reduction.sum_start, row) + offset(reduction.term_offset, run * reduction.run)
                    for chunk in T.serial(T.cast(chunks, index_type)):
                        totals.add(start + chunk * block * step, block)
                    totals.add(start + chunks * block * step, rest)
                for lane in T.serial(block - 1):
                    totals.values[0] += totals.values[lane + 1]
                totals.write(row, totals.values[0], scale)

    return main


def column_sums(reduction: Reduction, shape: tuple[int, ...], block: int, parallel: bool) -> PrimFunc:
    """The sums lie in runs, and a task is a chunk of `block` of them."""
    stored, runs = as_stored(reduction.source), reduction.sums // reduction.run
    chunks, rest = divmod(reduction.run, block)
    tasks = runs * chunks
    index_type = "int64" if reduction.is_large else "int32"

    @T.macro
    def sum_columns(totals: Totals, first: Index, lanes: int, scale: Expr) -> None:
        totals.clear()
        for term in T.serial(T.cast(reduction.length, index_type)):
            totals.add(offset(reduction.sum_start, first) + offset(reduction.term_offset, term), lanes)
        for lane in T.serial(lanes):
            totals.write(first + lane, totals.values[lane], scale)

    @T.prim_func
    def main(input: tensor(stored), out: T.Tensor(shape, stored.dtype), scale: T.float32) -> None:
        if tasks:
            with T.Kernel(T.cast(tasks if parallel else 1, index_type)) as outer:
                totals = Totals(reduction, input, out, block)
                for inner in T.serial(T.cast(1 if parallel else tasks, index_type)):
                    first = (outer + inner) // chunks * reduction.run + (outer + inner) % chunks * block
                    sum_columns(totals, first, block, scale)

        if rest:  # the sums after each run's last whole chunk
            with T.Kernel(1):
                totals = Totals(reduction, input, out, block)
                for run in T.serial(T.cast(runs, index_type)):
                    sum_columns(totals, run * reduction.run + chunks * block, rest, scale)

    return main


class Totals:
    """A task's `block` running totals."""

    def __init__(self, reduction: Reduction, input: Buffer, out: Buffer, block: int) -> None:
        own_buffers_if(not isinstance(reduction.length, int))
        self.reduction, self.block, self.dtype = reduction, block, reduction.source.dtype
        self.input = alias(input, (reduction.source.extent,), input.dtype)
        self.out = alias(out, (reduction.sums,), out.dtype)
        self.values = T.alloc_local((block,), "float64")

    @inline
    def clear(self) -> None:
        for lane in T.serial(self.block):
            self.values[lane] = T.float64(0)

    @inline
    def add(self, start: Index, lanes: int) -> None:
        """Adds `lanes` neighbours of the input, one to each total. This is the loop that is vectorised."""
        for lane in T.serial(lanes):
            self.values[lane] += T.cast(widen(self.input[start + lane * self.reduction.step], self.dtype), "float64")

    @inline
    def write(self, index: Index, total: Expr, scale: Expr) -> None:
        scaled = opaque(T.cast(total, "float32") * scale)  # `narrow` reads it several times
        self.out[offset(self.reduction.place, index)] = narrow(scaled, self.dtype)
