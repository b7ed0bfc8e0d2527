"""The `gather` strategy, for any problem: a tiled matrix product that fetches its elements where they lie."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.program import Buffers
from ...sizes import WARP
from .gather_geometry import Tiling, tiling_of
from .limits import BLOCK
from .memory import SOURCE, flat_program, kept, load, or_zero, store
from .merge import merge
from .places import Batch, Operand, Sweep
from .product import evaluate
from .warps import Accumulators, Fragments, element_at


class Block:
    """One tile of the result, over one split of the depth."""

    def __init__(self, tiling: Tiling, buffers: Buffers, index: Any, thread: Any) -> None:
        self.tiling, self.buffers, self.thread = tiling, buffers, thread
        self.product = product = tiling.product
        self.dtype = product.problem.dtype
        down, across = tiling.grid
        # The shorter side goes round first, so that the blocks that share the larger operand run together.
        tile, rest = index % (down * across), index // (down * across)
        row, column = (tile % down, tile // down) if down < across else (tile // across, tile % across)
        self.split = rest % tiling.splits
        self.batch = batch = Batch(product, rest // tiling.splits)
        self.firsts = batch.wide(row) * tiling.rows, batch.wide(column) * tiling.columns
        self.tiles = tiling.tiles
        self.operands = [
            Operand(batch, tile, buffers[tile.side.view.name], first, thread, tiling.threads)
            for tile, first in zip(self.tiles, self.firsts, strict=True)
        ]
        self.shared = T.alloc_shared((tiling.shared_bytes // product.itemsize,), self.dtype)
        rows, columns = tiling.warp_tile
        self.down, self.across = rows // BLOCK, columns // BLOCK
        warp, warps_across = thread // WARP, tiling.columns // columns
        self.corner = warp // warps_across * rows, warp % warps_across * columns
        self.sums = Accumulators(self.down * self.across, thread)

    def _start(self, step: Any, side: int) -> Any:
        left, right = self.tiles
        return step % self.tiling.stages * (left.size + right.size) + side * left.size

    def locate(self, step: Any) -> None:
        depth = (self.batch.wide(self.split) * self.tiling.steps + step) * self.tiling.depth
        for operand in self.operands:
            operand.locate(depth)

    def request(self, step: Any) -> None:
        for side, operand in enumerate(self.operands):
            operand.request(self.shared, self._start(step, side))

    def deliver(self, step: Any) -> None:
        for side, operand in enumerate(self.operands):
            operand.deliver(self.shared, self._start(step, side))

    def _in_tile(self, block: Any, element: Any) -> tuple[Any, Any]:
        row = self.corner[0] + block // self.across * BLOCK + self.sums.row(element)
        return row, self.corner[1] + block % self.across * BLOCK + self.sums.column(element)

    def initial(self, block: Any, element: Any) -> Any:
        problem = self.product.problem
        if not problem.bias:
            return T.float32(0)
        side = int(problem.channels_last)
        out = self.firsts[side] + self._in_tile(block, element)[side]
        channel = evaluate(self.product.out_channel, self.batch.coordinates | {"out": out})
        wanted = T.And(self.split == 0, out < self.product.extents["out"])
        return T.cast(or_zero(wanted, self.buffers["bias"][channel]), "float32")

    def _element(self, step: Any, side: int, depth: Any) -> Any:
        tile, start = self.tiles[side], self._start(step, side)
        return lambda row: self.shared[
            start + element_at(self.corner[side] + row, depth, tile.pitch, tile.side.transposed)
        ]

    def _fragments(self, step: Any, side: int, count: int) -> tuple[Fragments, Any]:
        pieces = Fragments(self.dtype, count, side == 0, self.tiles[side].pitch, self.tiles[side].side.transposed)
        return pieces, self._start(step, side) + pieces.at(self.corner[side], 0) + pieces.lane_start(self.sums.lane)

    @inline
    def multiply(self, step: Any) -> None:
        if self.dtype == "float32" and not self.product.problem.tf32:
            for depth in T.unroll(self.tiling.depth, unroll_factor=4):
                self.sums.multiply_exactly(self.across, self._element(step, 0, depth), self._element(step, 1, depth))
        else:
            left, left_start = self._fragments(step, 0, self.down)
            right, right_start = self._fragments(step, 1, self.across)
            for part in T.unroll(self.tiling.depth // left.depth):
                for row in T.unroll(self.down):
                    left.load(row, self.shared, left_start + left.at(row * BLOCK, part * left.depth))
                for column in T.unroll(self.across):
                    right.load(column, self.shared, right_start + right.at(column * BLOCK, part * left.depth))
                for block in T.unroll(self.sums.count):
                    self.sums.multiply(block, left, block // self.across, right, block % self.across)

    @inline
    def finish(self) -> None:
        """The sums pass through shared memory, so that each warp writes whole runs."""
        tiling, product = self.tiling, self.product
        staged = T.view(self.shared, (tiling.shared_bytes // 4,), "float32")
        T.sync_threads()
        for pair in T.unroll(self.sums.count * 4):
            row, column = self._in_tile(pair // 4, pair % 4 * 2)
            self._stage(staged, (row * tiling.sums_pitch + column) // 2, pair)
        T.sync_threads()
        vector = min(product.vector(product.result, product.columns), 4 if tiling.splits > 1 else 8)
        axes, shape = (product.rows, product.columns), (tiling.rows, tiling.columns)
        sweep = Sweep(self.batch, product.result, axes, shape, vector, self.thread, tiling.threads)
        sweep.locate_lines(self.firsts[0])
        sweep.locate_positions(self.firsts[1])
        sweep.each(lambda line, position: self._write(staged, sweep, line, position))

    def _stage(self, staged: Any, vector: Any, pair: Any) -> None:
        store(staged, vector, 2, lambda index: self.sums.values[pair * 2 + index])

    @inline
    def _write(self, staged: Any, sweep: Sweep, line: Any, position: Any) -> None:
        name, width = self.product.result.name, sweep.vector
        if sweep.inside(line, position):
            values = load(
                staged, (sweep.line(line) * self.tiling.sums_pitch + sweep.position(position)) // width, width
            )
            vector = kept(sweep.offset(line, position) >> (width.bit_length() - 1), self.batch.dtype)
            if self.tiling.splits > 1:
                before = self.split * (self.product.tensors[name].numel // width)
                store(self.buffers["partials"], before + vector, width, lambda index: values[index])
            else:
                store(self.buffers[name], vector, width, lambda index: values[index])


@T.macro
def _launch(tiling: Tiling, buffers: Buffers) -> None:
    ahead, steps, result = tiling.stages - 1, tiling.steps, tiling.product.result.name
    with T.Kernel(tiling.blocks, threads=tiling.threads) as index:
        T.import_source(SOURCE)
        block = Block(tiling, buffers, index, T.get_thread_binding())
        block.sums.fill(block.initial)
        block.locate(0)
        for step in T.unroll(ahead):
            block.request(step)
            T.ptx_commit_group()
            block.locate(step + 1)
            block.deliver(step)
        for step in T.unroll(steps, unroll_factor=1):
            T.ptx_wait_group(ahead - 1)
            T.sync_threads()
            if step + ahead < steps:
                block.request(step + ahead)
            T.ptx_commit_group()
            block.locate(step + ahead + 1)  # here its divisions overlap the loads and the products
            block.multiply(step)
            if step + ahead < steps:
                block.deliver(step + ahead)
        block.finish()
    if tiling.splits > 1:
        merge(buffers["partials"], tiling.splits, buffers[result], tiling.product.tensors[result].numel)


def gather(workload: Any, rows: int, columns: int, depth: int, warps: int, stages: int, splits: int) -> Any:
    tiling = tiling_of(workload, rows, columns, depth, warps, stages, splits)
    tensors = dict(tiling.product.tensors)
    if splits > 1:
        tensors["partials"] = TensorSpec((splits * tensors[tiling.product.result.name].numel,), "float32")
    return flat_program(tensors, lambda buffers: _launch(tiling, buffers))
