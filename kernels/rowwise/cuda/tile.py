"""A thread's share of a row, in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import tilelang.language as T

from autotune import TensorSpec

from ...pieces.types import Buffer, Expr, Index
from ...pieces.vectors import Vectors
from ..row import Element, Schedule, Term, store, when


class Place(NamedTuple):
    """Where one of a thread's vectors lies."""

    exists: Expr | bool
    index: Expr  # among the matrix's vectors
    position: Expr  # among the row's
    column: Expr  # of its first element


Places = Callable[[Index], Place]
"""By step."""


def vectors_of(schedule: Schedule, tensor: Buffer, width: int) -> Vectors:
    """Its indices have 64 bits, so that any number of rows will do."""
    count = tensor.shape[0] if len(tensor.shape) == 1 else T.cast(schedule.outer, "int64") * int(tensor.shape[-1])
    return Vectors(tensor, TensorSpec((count,), schedule.dtype_of(tensor)), width)


def unknown_zero(schedule: Schedule) -> Expr:
    """The compiler cannot foresee it, so it keeps nothing that it knew of a value to which this is added."""
    return T.call_pure_extern("int32", "rowwise_sign", schedule.outer)


class Tile:
    """`steps` vectors of each matrix. Where they do not line up with a parameter's, that is read singly."""

    def __init__(
        self,
        schedule: Schedule,
        matrices: Sequence[Buffer],
        parameters: Sequence[Buffer],
        width: int,
        steps: int,
        holds_parameters: bool = False,
    ) -> None:
        self.schedule, self.width, self.steps, self.holds_parameters = schedule, width, steps, holds_parameters
        self.matrices = {each.name: vectors_of(schedule, each, width) for each in matrices}
        self.parameters = {each.name: vectors_of(schedule, each, width) for each in parameters}
        self.registers = {name: each.registers(steps) for name, each in {**self.matrices, **self.parameters}.items()}

    def each_step(self, places: Places) -> Iterator[tuple[Expr, Place]]:
        with T.unroll(self.steps) as step:
            place = places(step)
            with when(place.exists):
                yield step, place

    def load(self, places: Places) -> None:
        for step, place in self.each_step(places):
            for name, vectors in self.matrices.items():
                vectors.load(self.registers[name], step, place.index)

    def disguise(self) -> None:
        """Keeps the compiler from reusing the floats that it has made of the words."""
        zero = T.cast(unknown_zero(self.schedule), "uint32")
        for name, vectors in self.matrices.items():
            if vectors.paired:
                with T.unroll(self.steps) as step, T.unroll(vectors.words) as word:
                    store(self.registers[name], [step, word], self.registers[name][step, word] + zero)

    def load_parameters(self, places: Places) -> None:
        for step, place in self.each_step(places):
            self._load_parameters(step, place)

    def _load_parameters(self, step: Expr, place: Place) -> None:
        for name, vectors in self.parameters.items():
            vectors.load(self.registers[name], step, place.position)

    def _read(self, step: Expr, lane: Expr, column: Expr, tensor: Buffer) -> Expr:
        vectors = self.matrices.get(tensor.name) or self.parameters.get(tensor.name)
        if vectors is None:
            return T.cast(tensor[column], "float32")
        return vectors.element(self.registers[tensor.name], step, lane)

    def _each_lane(self, step: Expr, place: Place) -> Iterator[tuple[Expr, Element]]:
        if not self.holds_parameters:  # the compiler drops those loads that this pass does not need
            self._load_parameters(step, place)
        with T.unroll(self.width) as lane:
            column = place.column + lane
            yield lane, Element(partial(self._read, step, lane, column), column)

    def elements(self, places: Places) -> Iterator[Element]:
        for step, place in self.each_step(places):
            for _, at in self._each_lane(step, place):
                yield at

    def evaluate(self, places: Places, terms: Sequence[Term]) -> Iterator[tuple[Expr, Place, list[Buffer]]]:
        """For each step, a vector of each term's values."""
        vectors = [T.alloc_local((self.width,), "float32") for _ in terms]
        for step, place in self.each_step(places):
            for lane, at in self._each_lane(step, place):
                for values, term in zip(vectors, terms, strict=True):
                    store(values, [lane], term(at))
            yield step, place, vectors

    def write(self, tensor: Buffer, place: Place, floats: Buffer) -> None:
        vectors = vectors_of(self.schedule, tensor, self.width)
        if vectors.words < 4:
            vectors.store(place.index, floats)
            return
        rounded = T.alloc_local((self.width,), vectors.dtype)
        with T.vectorized(self.width) as lane:
            store(rounded, [lane], T.cast(floats[lane], vectors.dtype))
        target = T.access_ptr(vectors.as_elements[place.index, 0], "w", self.width)
        T.evaluate(T.call_extern("void", "rowwise_store", target, T.access_ptr(rounded[0], "r", self.width)))


class Stages:
    """A ring of a thread's later tiles, in shared memory. It reads only what it has copied, so it needs no barrier."""

    def __init__(self, tile: Tile, statistics: Sequence[Buffer], stages: int, threads: int) -> None:
        self.tile, self.statistics, self.thread = tile, statistics, T.get_thread_binding()
        self.staged = {
            name: T.alloc_shared((stages, tile.steps, threads, vectors.words), vectors.word)
            for name, vectors in tile.matrices.items()
        }
        self.staged |= {each.name: T.alloc_shared((stages, threads), "float32") for each in statistics}

    def fetch(self, stage: Index, places: Places, row: Expr) -> None:
        for step, place in self.tile.each_step(places):
            for name, vectors in self.tile.matrices.items():
                _copy(self.staged[name][stage, step, self.thread, 0], vectors.as_words[place.index, 0], vectors.words)
        for each in self.statistics:
            _copy(self.staged[each.name][stage, self.thread], each[(row, *[0] * (len(each.shape) - 1))], 1)

    def take(self, stage: Expr, places: Places) -> dict[str, Expr]:
        """Fills the tile, and gives the row's statistics."""
        for step, _ in self.tile.each_step(places):
            for name, vectors in self.tile.matrices.items():
                with T.vectorized(vectors.words) as word:
                    store(self.tile.registers[name], [step, word], self.staged[name][stage, step, self.thread, word])
        return {each.name: T.bind(self.staged[each.name][stage, self.thread]) for each in self.statistics}


def _copy(target: Expr, source: Expr, count: int) -> None:
    T.evaluate(T.ptx_cp_async(T.access_ptr(target, "w", count), T.access_ptr(source, "r", count), count))
