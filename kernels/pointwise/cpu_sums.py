"""`sum_to_shape` on the CPU, in float64. A task has one sum in `block` parts, or `block` neighbouring sums."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.halves import as_stored, narrow, widen
from ..pieces.program import Buffers, alias, opaque, program
from .cpu import with_flags
from .layout import extent, offset
from .sum_geometry import Reduction


class Task:
    def __init__(self, reduction: Reduction, buffers: Buffers, block: int) -> None:
        self.reduction, self.block, self.scale, self.dtype = reduction, block, buffers["scale"], reduction.source.dtype
        stored = as_stored(reduction.source).dtype
        self.source = alias(buffers["input"], (extent(reduction.source),), stored)
        self.out = alias(buffers["out"], (reduction.sums,), stored)
        self.totals = T.alloc_local((block,), "float64")
        nearest = reduction.term_offset if reduction.along else reduction.sum_start
        self.step = nearest[0].stride if reduction.run > 1 else 0

    @inline
    def _clear(self) -> None:
        for lane in T.serial(self.block):
            self.totals[lane] = T.float64(0)

    @inline
    def _add(self, start: Any, lanes: int) -> None:
        for lane in T.serial(lanes):
            self.totals[lane] += T.cast(widen(self.source[start + lane * self.step], self.dtype), "float64")

    @inline
    def _write(self, index: Any, total: Any) -> None:
        scaled = opaque(T.cast(total, "float32") * self.scale)
        self.out[offset(self.reduction.place, index)] = narrow(scaled, self.dtype)

    @inline
    def one_sum(self, index: Any) -> None:
        reduction, block = self.reduction, self.block
        self._clear()
        for run in T.serial(T.cast(reduction.length // reduction.run, index.dtype)):
            start = offset(reduction.sum_start, index) + offset(reduction.term_offset, run * reduction.run)
            for chunk in T.serial(T.cast(reduction.run // block, index.dtype)):
                self._add(start + chunk * block * self.step, block)
            self._add(start + reduction.run // block * block * self.step, reduction.run % block)
        for lane in T.serial(block - 1):
            self.totals[0] += self.totals[lane + 1]
        self._write(index, self.totals[0])

    @inline
    def neighbours(self, first: Any, lanes: int) -> None:
        self._clear()
        for term in T.serial(T.cast(self.reduction.length, first.dtype)):
            self._add(offset(self.reduction.sum_start, first) + offset(self.reduction.term_offset, term), lanes)
        for lane in T.serial(lanes):
            self._write(first + lane, self.totals[lane])


@T.macro
def _launch(reduction: Reduction, block: int, parallel: bool, buffers: Buffers) -> None:
    dtype, runs = "int64" if reduction.is_large else "int32", reduction.sums // reduction.run
    chunks, rest = divmod(reduction.run, block)
    count = reduction.sums if reduction.along else runs * chunks
    if count:
        with T.Kernel(T.cast(count if parallel else 1, dtype)) as outer:
            task = Task(reduction, buffers, block)
            for inner in T.serial(T.cast(1 if parallel else count, dtype)):
                if reduction.along:
                    task.one_sum(outer + inner)
                else:
                    task.neighbours((outer + inner) // chunks * reduction.run + (outer + inner) % chunks * block, block)
    if rest and not reduction.along:
        with T.Kernel(1):
            last = Task(reduction, buffers, block)
            for run in T.serial(T.cast(runs, dtype)):
                last.neighbours(run * reduction.run + chunks * block, rest)


def sums(input: TensorSpec, shape: tuple[int, ...], block: int, parallel: bool) -> Any:
    tensors = {"input": as_stored(input), "out": as_stored(TensorSpec(shape, input.dtype))}
    function = program(
        tensors, ["scale"], lambda buffers: _launch(Reduction.of(input, shape), block, parallel, buffers)
    )
    return with_flags(function, 64)  # converting to float64 is arithmetic, not memory traffic
