"""How a block of the `gather` strategy finds the elements of its tiles, and brings them into shared memory.

An element's offset is a part that depends on its line plus a part that depends on its position in the line. Each takes
divisions, so a thread works them out once for each of its lines and positions, and only adds them for each element.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import tilelang.language as T
from tilelang.language.meta import inline

from ....pieces.buffers import assign
from ....pieces.sizes import WARP, ceil_div
from ....pieces.types import Buffer, Expr, Index
from .gather_configs import Tile, Tiling
from .memory import as_half, divide, half_or_zero, kept, start_copy, within
from .product import Axes, View, evaluate
from .warps import element_at


class Job:
    """What a block's index stands for: a tile, a split of the depth, a group, and a strided input gradient's phases."""

    def __init__(self, tiling: Tiling, index: Expr) -> None:
        self.product = product = tiling.product
        self.index_dtype = "int64" if product.large else "int32"
        down, across = tiling.grid
        # The shorter side goes round first, so that the blocks that share the larger operand run together.
        tile, rest = index % (down * across), index // (down * across)
        row, column = (tile % down, tile // down) if down < across else (tile // across, tile % across)
        self.split, rest = rest % tiling.splits, rest // tiling.splits
        self.coordinates: dict[str, Index] = {"one": 1}
        self.limits: dict[str, Index] = {}
        for phases in product.phases.values():
            rest, own = divide(rest, phases.count)
            phase = self.wide(own)
            self.coordinates |= {axis: self.wide(value) for axis, value in phases.coordinates(phase).items()}
            self.limits |= {axis: self.wide(value) for axis, value in phases.limits(phase).items()}
        self.coordinates["group"] = self.wide(rest)
        self.corner = self.wide(row) * tiling.rows, self.wide(column) * tiling.columns

    def wide(self, index: Index) -> Expr:
        return kept(index, self.index_dtype)

    def unravel(self, axes: Axes, index: Index) -> dict[str, Index]:
        coordinates: dict[str, Index] = dict.fromkeys(axes, 0)
        moving = self.product.moving(axes)
        for axis in reversed(moving[1:]):
            index, coordinates[axis] = divide(index, self.product.extents[axis], self.index_dtype)
        return coordinates | dict.fromkeys(moving[:1], index)


class Places:
    """What each of `count` indices along `axes` adds to a view's offset and bounded forms, and whether it exists."""

    def __init__(self, job: Job, view: View, axes: Axes, count: int, has_origin: bool) -> None:
        self.job, self.view, self.axes, self.count, self.has_origin = job, view, axes, count, has_origin
        self.parts = T.alloc_local((count, 1 + len(view.bounds)), job.index_dtype)
        self.exists = T.alloc_local((count,), "bool")

    def _describe(self, index: Index) -> tuple[list[Expr], Expr]:
        job = self.job
        own = job.unravel(self.axes, index)
        coordinates = own | job.coordinates if self.has_origin else own
        forms = (self.view.offset, *(form for form, _ in self.view.bounds))
        limited = [own[axis] < limit for axis, limit in job.limits.items() if axis in own]
        exists = reduce(T.And, limited, index < job.product.size(self.axes))
        return [T.cast(evaluate(form, coordinates), job.index_dtype) for form in forms], exists

    @inline
    def locate(self, index_of: Callable[[Expr], Expr]) -> None:
        for slot in T.unroll(self.count):
            described = self._describe(index_of(slot))
            assign(self.parts, slot, described[0])
            self.exists[slot] = described[1]


class Sweep:
    """A thread's vectors in a tile, by line `i` and position `j`. Neighbouring lanes take neighbouring positions."""

    def __init__(
        self, job: Job, view: View, axes: Sequence[Axes], shape: Sequence[int], vector: int, thread: Expr, threads: int
    ) -> None:
        self.view, self.height, self.vector, self.thread = view, shape[0], vector, thread
        # Lines of the depth are located at every step, so a thread takes few of them.
        fewest = max(threads // shape[0], WARP // vector, 8) if axes[0] == job.product.depth else WARP
        self.across = min(shape[1] // vector, fewest, WARP)
        self.down = threads // self.across
        self.lines = Places(job, view, axes[0], ceil_div(shape[0], self.down), True)
        self.positions = Places(job, view, axes[1], shape[1] // vector // self.across, False)

    def line(self, i: Index) -> Expr:
        return self.thread // self.across + i * self.down

    def position(self, j: Index) -> Expr:
        return (self.thread % self.across + j * self.across) * self.vector

    @property
    def has_lines(self) -> bool | Expr:
        """A small tile leaves some threads without."""
        return self.down <= self.height or self.line(0) < self.height

    def locate_lines(self, first: Index) -> None:
        self.lines.locate(lambda i: first + self.line(i))

    def locate_positions(self, first: Index) -> None:
        self.positions.locate(lambda j: first + self.position(j))

    def _sum(self, i: Index, j: Index, part: int) -> Expr:
        return self.lines.parts[i, part] + self.positions.parts[j, part]

    def offset(self, i: Index, j: Index) -> Expr:
        """In the tensor."""
        return self._sum(i, j, 0)

    def in_shared(self, i: Index, j: Index, pitch: int, start: Index = 0) -> Expr:
        return start + self.line(i) * pitch + self.position(j)

    def inside(self, i: Index, j: Index) -> Expr:
        """Whether it is neither padding nor past the edge of the matrix."""
        bounds = [within(self._sum(i, j, part), size) for part, (_, size) in enumerate(self.view.bounds, 1)]
        return reduce(T.And, bounds, T.And(self.lines.exists[i], self.positions.exists[j]))


class Stage(NamedTuple):
    """The room for one tile."""

    shared: Buffer
    start: Index


class Operand:
    """Fetches one operand's tiles. Single 16-bit elements are too small for `cp.async`, and wait in registers."""

    def __init__(self, job: Job, tile: Tile, tensor: Buffer, first: Expr, thread: Expr, threads: int) -> None:
        self.tile, self.tensor, side = tile, tensor, tile.side
        order = (job.product.depth, side.axes) if side.transposed else (side.axes, job.product.depth)
        self.sweep = sweep = Sweep(job, side.view, order, (tile.lines, tile.length), side.vector, thread, threads)
        (sweep.locate_positions if side.transposed else sweep.locate_lines)(first)
        if not tile.asynchronous:
            self.held = T.alloc_local((sweep.lines.count, sweep.positions.count), "uint32")

    def locate(self, depth: Expr) -> None:
        (self.sweep.locate_lines if self.tile.side.transposed else self.sweep.locate_positions)(depth)

    @inline
    def request(self, stage: Stage) -> None:
        sweep = self.sweep
        if sweep.has_lines:
            for i in T.unroll(sweep.lines.count):
                for j in T.unroll(sweep.positions.count):
                    start = stage.start
                    source, inside = sweep.offset(i, j), sweep.inside(i, j)
                    if self.tile.asynchronous:
                        target = sweep.in_shared(i, j, self.tile.pitch, start)
                        start_copy(stage.shared, target, self.tensor, source, sweep.vector, inside)
                    else:
                        self.held[i, j] = half_or_zero(inside, self.tensor[source])

    @inline
    def deliver(self, stage: Stage) -> None:
        sweep, pitch, dtype = self.sweep, self.tile.pitch, stage.shared.dtype
        if sweep.has_lines:
            for i in T.unroll(sweep.lines.count):
                for j in T.unroll(sweep.positions.count):
                    start = stage.start
                    stage.shared[sweep.in_shared(i, j, pitch, start)] = as_half(self.held[i, j], dtype)


class Stages:
    """Both operands' tiles in shared memory, for `stages` steps that take turns. Side 0 is the left one."""

    def __init__(self, tiling: Tiling, job: Job, left: Buffer, right: Buffer, thread: Expr) -> None:
        self.tiling, self.job = tiling, job
        self.sides = [
            Operand(job, tile, tensor, first, thread, tiling.threads)
            for tile, tensor, first in zip(tiling.tiles, (left, right), job.corner, strict=True)
        ]
        self.shared = T.alloc_shared((tiling.shared_bytes // job.product.itemsize,), job.product.problem.dtype)

    def start(self, step: Index, side: int) -> Index:
        left, right = self.tiling.tiles
        return step % self.tiling.stages * (left.size + right.size) + side * left.size

    def term(self, step: Index, row: Expr, column: Expr, depth: Expr) -> Expr:
        """One product of an element of each side."""
        left, right = (
            self.shared[self.start(step, side) + element_at(line, depth, tile.pitch, tile.side.transposed)]
            for side, (tile, line) in enumerate(zip(self.tiling.tiles, (row, column), strict=True))
        )
        return left * right

    def locate(self, step: Index) -> None:
        """Works out the addresses that the next `request` uses."""
        depth = (self.job.wide(self.job.split) * self.tiling.steps + step) * self.tiling.depth
        for operand in self.sides:
            operand.locate(depth)

    def request(self, step: Index) -> None:
        """Starts the loads of a step."""
        for side, operand in enumerate(self.sides):
            operand.request(Stage(self.shared, self.start(step, side)))

    def deliver(self, step: Index) -> None:
        """Puts what was loaded into registers into shared memory."""
        for side, operand in enumerate(self.sides):
            if not operand.tile.asynchronous:
                operand.deliver(Stage(self.shared, self.start(step, side)))
