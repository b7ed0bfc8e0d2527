"""Where the elements of a product's tiles lie in its tensors, and how a block's threads fetch them."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.program import assign
from ...sizes import WARP, ceil_div
from .gather_geometry import Tile
from .memory import divide, half_or_zero, kept, start_copy, within
from .product import Axes, Product, View, evaluate


class Batch:
    """The coordinates that a whole block shares: its group, and its phases in a strided input gradient."""

    def __init__(self, product: Product, index: Any) -> None:
        self.product, self.dtype = product, "int64" if product.large else "int32"
        self.coordinates: dict[str, Any] = {"one": 1}
        self.limits: dict[str, Any] = {}
        for phases in product.phases.values():
            index, own = divide(index, phases.count)
            phase = self.wide(own)
            self.coordinates |= {axis: self.wide(value) for axis, value in phases.coordinates(phase).items()}
            self.limits |= {axis: self.wide(value) for axis, value in phases.limits(phase).items()}
        self.coordinates["group"] = self.wide(index)

    def wide(self, index: Any) -> Any:
        return kept(index, self.dtype)

    def split(self, axes: Axes, index: Any) -> dict[str, Any]:
        coordinates, moving = dict.fromkeys(axes, 0), self.product.moving(axes)
        for axis in reversed(moving[1:]):
            index, coordinates[axis] = divide(index, self.product.extents[axis], self.dtype)
        return coordinates | dict.fromkeys(moving[:1], index)


class Places:
    """What each of `count` indices along `axes` adds to a view's offset and bounded forms, and whether it exists."""

    def __init__(self, batch: Batch, view: View, axes: Axes, count: int, has_origin: bool) -> None:
        self.batch, self.view, self.axes, self.count, self.has_origin = batch, view, axes, count, has_origin
        self.parts = T.alloc_local((count, 1 + len(view.bounds)), batch.dtype)
        self.exists = T.alloc_local((count,), "bool")

    def _describe(self, index: Any) -> tuple[list[Any], Any]:
        batch = self.batch
        own = batch.split(self.axes, index)
        coordinates = own | batch.coordinates if self.has_origin else own
        forms = (self.view.offset, *(form for form, _ in self.view.bounds))
        limited = [own[axis] < limit for axis, limit in batch.limits.items() if axis in own]
        exists = reduce(T.And, limited, index < batch.product.size(self.axes))
        return [T.cast(evaluate(form, coordinates), batch.dtype) for form in forms], exists

    @inline
    def locate(self, index_of: Callable[[Any], Any]) -> None:
        for slot in T.unroll(self.count):
            described = self._describe(index_of(slot))
            assign(self.parts, slot, described[0])
            self.exists[slot] = described[1]


class Sweep:
    """A thread's vectors in a tile of `lines`. Neighbouring lanes take neighbouring vectors of a line."""

    def __init__(
        self,
        batch: Batch,
        view: View,
        axes: Sequence[Axes],
        shape: Sequence[int],
        vector: int,
        thread: Any,
        threads: int,
    ) -> None:
        self.view, self.lines, self.vector, self.thread = view, shape[0], vector, thread
        # Lines of the depth are located at every step, so a thread takes few of them.
        fewest = max(threads // shape[0], WARP // vector, 8) if axes[0] == batch.product.depth else WARP
        self.across = min(shape[1] // vector, fewest, WARP)
        self.down = threads // self.across
        self.by_line = Places(batch, view, axes[0], ceil_div(shape[0], self.down), True)
        self.by_position = Places(batch, view, axes[1], shape[1] // vector // self.across, False)

    def line(self, slot: Any) -> Any:
        return self.thread // self.across + slot * self.down

    def position(self, slot: Any) -> Any:
        return (self.thread % self.across + slot * self.across) * self.vector

    def locate_lines(self, first: Any) -> None:
        self.by_line.locate(lambda slot: first + self.line(slot))

    def locate_positions(self, first: Any) -> None:
        self.by_position.locate(lambda slot: first + self.position(slot))

    def _sum(self, line: Any, position: Any, part: int) -> Any:
        return self.by_line.parts[line, part] + self.by_position.parts[position, part]

    def offset(self, line: Any, position: Any) -> Any:
        return self._sum(line, position, 0)

    def inside(self, line: Any, position: Any) -> Any:
        bounds = [within(self._sum(line, position, part), size) for part, (_, size) in enumerate(self.view.bounds, 1)]
        return reduce(T.And, bounds, T.And(self.by_line.exists[line], self.by_position.exists[position]))

    @inline
    def each(self, visit: Callable[[Any, Any], None]) -> None:
        if self.down <= self.lines or self.line(0) < self.lines:
            for line in T.unroll(self.by_line.count):
                for position in T.unroll(self.by_position.count):
                    visit(line, position)


class Operand:
    """Fetches one operand's tiles. Single 16-bit elements are too small to copy in the background."""

    def __init__(self, batch: Batch, tile: Tile, tensor: Any, first: Any, thread: Any, threads: int) -> None:
        self.tile, self.tensor, side = tile, tensor, tile.side
        order = (batch.product.depth, side.axes) if side.transposed else (side.axes, batch.product.depth)
        self.sweep = sweep = Sweep(batch, side.view, order, (tile.lines, tile.length), side.vector, thread, threads)
        (sweep.locate_positions if side.transposed else sweep.locate_lines)(first)
        if not tile.asynchronous:
            self.held = T.alloc_local((sweep.by_line.count, sweep.by_position.count), "uint32")

    def locate(self, depth: Any) -> None:
        (self.sweep.locate_lines if self.tile.side.transposed else self.sweep.locate_positions)(depth)

    def request(self, shared: Any, start: Any) -> None:
        self.sweep.each(lambda line, position: self._request(shared, start, line, position))

    def deliver(self, shared: Any, start: Any) -> None:
        if not self.tile.asynchronous:
            self.sweep.each(lambda line, position: self._deliver(shared, start, line, position))

    def _target(self, start: Any, line: Any, position: Any) -> Any:
        return start + self.sweep.line(line) * self.tile.pitch + self.sweep.position(position)

    @inline
    def _request(self, shared: Any, start: Any, line: Any, position: Any) -> None:
        source, inside = self.sweep.offset(line, position), self.sweep.inside(line, position)
        if self.tile.asynchronous:
            start_copy(shared, self._target(start, line, position), self.tensor, source, self.sweep.vector, inside)
        else:
            self.held[line, position] = half_or_zero(inside, self.tensor[source])

    @inline
    def _deliver(self, shared: Any, start: Any, line: Any, position: Any) -> None:
        shared[self._target(start, line, position)] = T.reinterpret(
            T.cast(self.held[line, position], "uint16"), shared.dtype
        )
