"""A task's totals: a band of each of its channels and phases, on the way from registers to the result."""

import tilelang.language as T

from ...pieces.types import Buffer, Expr, Index
from .configs import PlaneSizes
from .tensors import Floats, clear
from .vectors import lanes_at


@T.macro
def new_totals(sizes: PlaneSizes) -> Buffer:
    """If all the source's channels are packed at once, each total is written once and needs no clearing."""
    totals = T.alloc_local((sizes.totals,), "float32")
    if sizes.depth < sizes.sources:
        clear(totals, sizes.totals)
    return totals


@T.macro
def add_to_totals(sizes: PlaneSizes, totals: Buffer, start: Index, register: Buffer) -> None:
    if sizes.depth < sizes.sources:
        register[0] += totals[lanes_at(start)]
    totals[lanes_at(start)] = register[0]


@T.macro
def write_totals(
    sizes: PlaneSizes, totals: Buffer, biases: Floats | None, results: Floats, first: tuple[Index, ...]
) -> None:
    """In the order of the result's memory, from the sample, channel and row that are `first`."""
    band, length, (rows, columns) = sizes.band, sizes.band.length, sizes.phases
    merged = T.alloc_local(totals.shape, "float32") if columns > 1 else totals
    if columns > 1:  # the phases of a row take turns
        for plane, x, phase in T.grid(sizes.chunk * rows, length, columns):
            merged[(plane * length + x) * columns + phase] = totals[(plane * columns + phase) * length + x]
    if results.spec.strides:
        for row, column, channel in T.grid(band.height, band.columns.size, sizes.chunk):
            _write_one(sizes, merged, biases, results, first, (channel, row, column))
    else:
        for channel, row, column in T.grid(sizes.chunk, band.height, band.columns.size):
            _write_one(sizes, merged, biases, results, first, (channel, row, column))


@T.macro
def _write_one(
    sizes: PlaneSizes,
    totals: Buffer,
    biases: Floats | None,
    results: Floats,
    first: tuple[Index, ...],
    own: tuple[Expr, ...],
) -> None:
    (channel, row, column), (rows, columns) = own, sizes.phases
    line = (channel * rows + row % rows) * sizes.band.length + row // rows * sizes.band.pitch
    value = T.alloc_var("float32", init=totals[line * columns + column])
    if biases:
        value += biases.at(first[1] + channel)
    results.store((first[0], first[1] + channel, first[2] + row, column), value)
