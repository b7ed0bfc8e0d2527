"""The `depthwise_window` strategy: a thread walks down the source, with its weights and open results in registers.

Each element is loaded and converted once in a thread. Threads share the edges of their windows through the L1 cache.
"""

import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.program import Buffers, program, widened_if
from ...pieces.vectors import Vectors
from ...sizes import ceil_div
from .geometry import Teams, Walk
from .rows import Rows, Stream, coordinates
from .stencil import WIDEST_ACCESS, Stencil, digits
from .totals import summing_program


class Window:
    """One thread's walk. `ring` holds the rows of the result that the current step reaches."""

    def __init__(self, walk: Walk, buffers: Buffers, chunk: Any, place: Any) -> None:
        self.walk, self.down = walk, walk.stencil.down
        stencil = walk.stencil
        chunk, tile, strip, image = coordinates(stencil.is_large, [chunk, *digits(place, walk.tiles, walk.strips)])
        channels = (chunk // (stencil.multiplier // walk.fan) * walk.channels, chunk * walk.outputs)
        source, result = channels[::-1] if stencil.transposed else channels
        self.first_step = strip * (walk.turns * walk.steps) + walk.route.start
        self.sources = Rows(buffers[stencil.names[0]], walk.source, image, source, tile)
        self.results = Rows(buffers[stencil.names[1]], walk.result, image, result, tile)
        self.stream = Stream(self.sources, walk, self.first_step, self.down.stride, self.down.lead)
        self.ring = T.alloc_local((self.down.open_results, walk.tile, walk.result.channels), "float32")

    def _channels(self, output: Any) -> tuple[Any, Any]:
        """The thread's channels of the source and the result that go with one of its output channels."""
        pair = (output // self.walk.fan, output)
        return pair[::-1] if self.walk.stencil.transposed else pair

    @inline
    def multiply(self, registers: Any, step: Any, weights: Any) -> None:
        """All products of a step. They add to the ring or, for the weight's gradient, to `weights`."""
        walk, across = self.walk, self.walk.stencil.across
        for taken, row, slot in self.down.links:
            for tap in T.unroll(across.taps):
                for column in T.unroll(walk.tile):
                    position = across.position(column, tap) - walk.source.origin * across.spread
                    if position % across.spread == 0:
                        for output in T.unroll(walk.outputs):
                            source, result = self._channels(output)
                            held = step * self.down.stride + taken
                            value = self.sources.element(registers, held, position // across.spread, source)
                            weight = output * walk.stencil.taps + walk.stencil.tap(row, tap)
                            if walk.stencil.problem.direction == "weight":
                                weights[weight] += value * self.ring[slot, column, result]
                            else:
                                self.ring[slot, column, result] += value * weights[weight]

    @inline
    def shift(self, rows: int, fresh: Callable[[Any, Any], Any]) -> None:
        """Drops the ring's first rows. New ones are filled by column and channel."""
        kept = self.down.open_results - rows
        for slot in T.unroll(self.down.open_results):
            for column in T.unroll(self.walk.tile):
                for channel in T.unroll(self.walk.result.channels):
                    if slot < kept:
                        self.ring[slot, column, channel] = self.ring[slot + rows, column, channel]
                    else:
                        self.ring[slot, column, channel] = fresh(column, channel)


@T.macro
def _parameters(walk: Walk, buffers: Buffers, name: str, chunk: Any) -> Any:
    """A chunk's weights or biases, as float32."""
    spec = walk.stencil.problem.tensors[name]
    count = spec.numel // walk.chunks
    width = math.gcd(WIDEST_ACCESS // spec.itemsize, count)
    vectors = Vectors(buffers[name], spec, width)
    loaded, values = vectors.registers(count // width), T.alloc_local((count,), "float32")
    for vector in T.unroll(count // width):
        vectors.load(loaded, vector, chunk * (count // width) + vector)
        for lane in T.unroll(width):
            values[vector * width + lane] = vectors.element(loaded, vector, lane)
    return values


def _blank(walk: Walk, buffers: Buffers, chunk: Any) -> Callable[[Any, Any], Any]:
    if not walk.stencil.problem.bias:
        return lambda column, channel: T.float32(0)
    biases = _parameters(walk, buffers, "bias", chunk)
    return lambda column, channel: biases[channel]


def _chunk_and_place(walk: Walk, index: Any) -> tuple[Any, Any]:
    """Adjacent threads are adjacent in memory."""
    if walk.stencil.problem.channels_last:
        return index % walk.chunks, index // walk.chunks
    in_plane = walk.tiles * walk.strips
    part, chunk, image = digits(index, in_plane, walk.chunks)
    return chunk, image * in_plane + part


@T.macro
def _convolve(walk: Walk, buffers: Buffers) -> None:
    down, count = walk.stencil.down, walk.chunks * walk.places
    with T.Kernel(ceil_div(count, walk.threads), threads=walk.threads) as block:
        index = widened_if(walk.stencil.is_large, block) * walk.threads + T.get_thread_binding()
        if index < count:
            chunk, place = _chunk_and_place(walk, index)
            window = Window(walk, buffers, chunk, place)
            earlier = window.stream.before(down.lag) if down.lag else None
            window.stream.begin()
            weights, blank = _parameters(walk, buffers, "weight", chunk), _blank(walk, buffers, chunk)
            window.shift(down.open_results, blank)
            if down.lag:
                for step in T.unroll(down.lag):
                    window.multiply(earlier, step, weights)
                    window.shift(down.spread, blank)
            for turn in T.serial(walk.turns):
                window.stream.fetch(turn)
                for step in T.unroll(walk.steps):
                    window.multiply(window.stream.current, step, weights)
                    for slot in T.unroll(down.spread):
                        row = (window.first_step + turn * walk.steps + step) * down.spread + slot
                        window.results.store(row, window.ring, slot)
                    window.shift(down.spread, blank)


def _enter(window: Window, registers: Any, slot: Any) -> None:
    window.shift(1, lambda column, channel: window.results.element(registers, slot, column, channel))


@T.macro
def _correlate(walk: Walk, buffers: Buffers, chunk: Any, place: Any, sums: Any) -> None:
    lag = walk.stencil.down.lag
    if place < walk.places:
        window = Window(walk, buffers, chunk, place)
        gradients = Stream(window.results, walk, window.first_step, 1, lag)
        earlier = gradients.before(lag) if lag else None
        gradients.begin()
        window.stream.begin()
        window.shift(lag + 1, lambda column, channel: T.float32(0))
        if lag:
            for step in T.unroll(lag):
                _enter(window, earlier, step)
        for turn in T.serial(walk.turns):
            gradients.fetch(turn)
            window.stream.fetch(turn)
            for step in T.unroll(walk.steps):
                _enter(window, gradients.current, step)
                window.multiply(window.stream.current, step, sums)


def window(workload: Any, threads: int, channels: int, columns: int, rows: int, steps: int, prefetch: bool) -> Any:
    stencil = Stencil.of(workload)
    walk, problem = Walk(stencil, threads, channels, columns, rows, steps, prefetch), stencil.problem
    if problem.direction != "weight":
        return program(problem.tensors, (), lambda buffers: _convolve(walk, buffers))
    teams = Teams.of(walk.chunks, threads, problem.channels_last)
    return summing_program(stencil, teams, ceil_div(walk.places, teams.depth), lambda *rest: _correlate(walk, *rest))
