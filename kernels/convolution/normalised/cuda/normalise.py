"""The batch norm's second pass. A thread stays on one vector of channels, whose coefficients it keeps in registers."""

from collections.abc import Sequence

import tilelang.language as T

from ....batch_norm.formulas import Forward
from ....batch_norm.tensors import widened
from ....pieces.buffers import alias, opaque
from ....pieces.hopper.tiling import Tiling
from ....pieces.sizes import ceil_div
from ....pieces.types import Buffer
from ....pieces.vectors import Vectors

_THREADS = 256
_LOADS = 8  # that a thread has in flight


@T.macro
def normalise(
    tiling: Tiling, formulas: Forward, coefficients: Sequence[Buffer], convolved: Buffer, residual: Buffer, out: Buffer
) -> None:
    norm, width = formulas.problem, 16 // formulas.problem.x.itemsize
    sources = [Vectors(each, norm.x, width) for each in (convolved, residual)[: 1 + norm.residual]]
    vectors, across, steps = norm.x.numel // width, norm.channels // width, _LOADS // len(sources)
    team = ceil_div(_THREADS, across) * across  # of threads, which take whole rows
    tiles = ceil_div(vectors, team * steps)
    with T.Kernel(tiling.blocks_for(tiles * team, _THREADS), threads=_THREADS) as block:
        T.annotate_min_blocks_per_sm(2 if norm.recomputes else 3)  # a smooth activation would spill with 3
        thread = widened(norm, block) * _THREADS + T.get_thread_binding()
        # Backwards, since the rows that were convolved last are still in L2.
        tile = opaque(tiles - 1 - thread // team)
        first = tile * (team * steps) + thread % team
        held = [each.registers(steps) for each in sources]
        own, floats = T.alloc_local((len(coefficients), width), "float32"), T.alloc_local((width,), "float32")
        for step in T.unroll(steps):
            if T.And(tile >= 0, first + step * team < vectors):
                for index in tuple(range(len(sources))):
                    sources[index].load(held[index], step, first + step * team)
        T.pdl_sync()
        for index in tuple(range(len(coefficients))):
            for lane in T.vectorized(width):
                own[index, lane] = alias(coefficients[index], (across, width), "float32")[thread % across, lane]
        for step in T.unroll(steps):
            if T.And(tile >= 0, first + step * team < vectors):
                for lane in T.unroll(width):
                    operands = [each.element(words, step, lane) for each, words in zip(sources, held, strict=True)]
                    floats[lane] = formulas.apply([own[index, lane] for index in range(len(coefficients))], operands)[0]
                Vectors(out, norm.x, width).store(first + step * team, floats)
