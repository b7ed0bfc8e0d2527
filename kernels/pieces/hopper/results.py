"""The epilogue. Each warp finishes its own rows, so it waits for no other.

It writes them to shared memory one *slab* at a time: 16 rows of up to 128 bytes. TMA stores a slab while the warp goes
on, to its next slab or its next job.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple, Protocol

import tilelang.language as T

from ..buffers import alias, row_of
from ..sizes import WARP, ceil_div
from ..types import Buffer, Expr, Index
from . import tma
from .product import STEP_BYTES, View
from .tiling import BAND_ROWS, SLAB_BYTES, SLAB_ROWS, Tiling

_SOURCE = """
#ifndef HOPPER_RESULTS
#define HOPPER_RESULTS
static __device__ __forceinline__ unsigned pair_of_float16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
static __device__ __forceinline__ unsigned pair_of_bfloat16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
static __device__ __forceinline__ void store_matrices(void* row, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"((unsigned)__cvta_generic_to_shared(row)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
static __device__ __forceinline__ void store_floats(void* target, float first, float second) {
  *(float2*)target = make_float2(first, second);
}
static __device__ __forceinline__ void copy_vector(void* target, const void* source) {
  *(uint4*)target = *(const uint4*)source;
}
#endif
"""
_SWAPPED_SOURCE = """
#ifndef HOPPER_SWAPPED_RESULTS
#define HOPPER_SWAPPED_RESULTS
static __device__ __forceinline__ void store_transposes(void* row, unsigned a, unsigned b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               :: "r"((unsigned)__cvta_generic_to_shared(row)), "r"(a), "r"(b) : "memory");
}
#endif
"""
_SWAPPED_SLAB_ROWS = SLAB_BYTES // (2 * SLAB_ROWS)


class Input(NamedTuple):
    """A tensor that an epilogue reads, with its strides along the result's rows and columns."""

    tensor: Buffer
    down: int
    across: int

    def at(self, shape: Sequence[Index], row: Index, column: Index) -> Expr:
        span = (shape[-2] - 1) * self.down + (shape[-1] - 1) * self.across + 1
        return alias(self.tensor, (span,), self.tensor.dtype)[row * self.down + column * self.across]


class Tally(Protocol):
    """Sums over the rows of the one output, as it is stored. Each of the warps that multiply makes these calls."""

    def start(self) -> None: ...

    def add(self, word_at: Callable[[Index, Expr], Expr], first_row: Index, slab: Index) -> None:
        """`word_at(row, word)` reads a slab, which is number `slab` across the tile."""

    def finish(self, row: Index, column: Index, warp: Expr, ring: Buffer) -> None:
        """The block's first tile was at `row` and `column`. Once all the warps are here, the ring is free."""


class Epilogue(NamedTuple):
    """`function` maps an element's sums, one for each factor, and its `inputs` to its `outputs`, all in float32.

    The outputs have one shape, `(layers, rows, columns)`. Only the shares of a split product have several layers.
    """

    outputs: Sequence[Buffer]
    inputs: Sequence[Input] = ()
    function: Callable[..., Sequence[Expr]] = lambda *sums: sums
    tally: Tally | None = None  # needs a tiling that is staged and not split, and has no phases
    source: str = ""  # C code that `function` calls

    @property
    def shape(self) -> Sequence[Index]:
        return [int(size) if hasattr(size, "value") else size for size in self.outputs[0].shape]

    def values(self, sums: Sequence[Expr], given: Sequence[Expr]) -> Sequence[Expr]:
        return self.function(*sums, *(T.cast(each, "float32") for each in given))


class Place(NamedTuple):
    """Of a warp's first sum."""

    row: Index
    column: Index
    share: Index
    phase: Index


def source(tiling: Tiling) -> str:
    return _SOURCE + _SWAPPED_SOURCE * (tiling.swap and tiling.is_staged)


def slab_length(tiling: Tiling, dtype: str) -> int:
    """In columns."""
    return 32 if dtype == "float32" or tiling.width % 64 else 64


def as_output(tensor: Buffer, rows: Index, columns: int) -> Buffer:
    return alias(tensor, (1, rows, columns), tensor.dtype)


@T.macro
def prefetch(tiling: Tiling, epilogue: Epilogue, place: Place) -> None:
    """Before the products, so that the epilogue finds its inputs in a cache."""
    lane, (_, rows, columns) = T.get_thread_binding() % WARP, epilogue.shape
    for each in epilogue.inputs if tiling.is_staged and not tiling.swap else ():
        line = STEP_BYTES // T.dtype(each.tensor.dtype).bytes
        if each.down == 0:
            if lane * line < tiling.width:
                T.prefetch_l1(each.at(epilogue.shape, 0, T.min(place.column + lane * line, columns - 1)))
        else:
            for band in T.unroll(tiling.bands):
                for part in T.unroll(ceil_div(tiling.width, 2 * line)):
                    row, column = place.row + band * BAND_ROWS + lane // 2, place.column + (2 * part + lane % 2) * line
                    T.prefetch_l2(each.at(epilogue.shape, T.min(row, rows - 1), T.min(column, columns - 1)))


@T.macro
def store(
    tiling: Tiling, epilogue: Epilogue, place: Place, sums: Buffer, slabs: Buffer, warp: Expr, stored: Buffer
) -> None:
    """Finishes a warp's part of a tile. wgmma.py says where each of its sums lies."""
    for band in T.unroll(tiling.bands):
        start = place._replace(row=place.row + band * BAND_ROWS)
        if tiling.is_staged and not tiling.swap:
            _store_slabs(tiling, epilogue, start, sums, band, slabs, warp, stored)
        elif tiling.is_staged and str(epilogue.outputs[0].dtype) != "float32":
            for first in tuple(range(0, tiling.width, _SWAPPED_SLAB_ROWS)):
                _store_swapped_slab(tiling, epilogue, start, sums, band, first, slabs, warp, stored)
        else:
            _store_elements(tiling, epilogue, start, sums, band)


def _sums_at(tiling: Tiling, sums: Buffer, band: Index, index: Index) -> list[Expr]:
    return [sums[band, factor * tiling.width // 2 + index] for factor in range(tiling.product.factors)]


@T.macro
def finish(epilogue: Epilogue, layer: Index, row: Index, column: Index, totals: Sequence[Sequence[Expr]]) -> None:
    """Stores neighbouring elements of each output, from the sums of each, as far as they lie inside it."""
    (_, rows, columns), count = epilogue.shape, len(totals)
    values = T.alloc_local((len(epilogue.outputs), count), epilogue.outputs[0].dtype)
    if T.And(row < rows, column < columns):
        for lane, sums in enumerate(totals):
            given = [each.at(epilogue.shape, row, T.min(column + lane, columns - 1)) for each in epilogue.inputs]
            for index, value in enumerate(epilogue.values(sums, given)):
                values[index, lane] = T.cast(value, values.dtype)
        for index in tuple(range(len(epilogue.outputs))):
            _store_run(epilogue.outputs[index], layer, row, column, values, index)


@T.macro
def _store_run(output: Buffer, layer: Index, row: Index, column: Index, values: Buffer, index: int) -> None:
    count, columns = int(values.shape[1]), int(output.shape[2])
    for lane in T.unroll(count) if columns % count else T.vectorized(count):
        if column + lane < columns if columns % count else True:
            output[layer, row, column + lane] = values[index, lane]


@T.macro
def _store_elements(tiling: Tiling, epilogue: Epilogue, place: Place, sums: Buffer, band: Index) -> None:
    lane = T.get_thread_binding() % WARP
    for index in T.unroll(tiling.width // 2):
        spot = place.row + lane // 4 + index // 2 % 2 * 8, place.column + index // 4 * 8 + lane % 4 * 2 + index % 2
        finish(epilogue, place.share, *(spot[::-1] if tiling.swap else spot), [_sums_at(tiling, sums, band, index)])


@T.macro
def _store_slabs(
    tiling: Tiling,
    epilogue: Epilogue,
    place: Place,
    sums: Buffer,
    band: Index,
    slabs: Buffer,
    warp: Expr,
    stored: Buffer,
) -> None:
    lane, (layers, rows, columns) = T.get_thread_binding() % WARP, epilogue.shape
    dtype = str(epilogue.outputs[0].dtype)
    length = slab_length(tiling, dtype)
    view = View((columns, rows, layers), (columns, T.cast(rows, "int64") * columns))
    values = T.alloc_local((len(epilogue.outputs), length // 2), "float32")
    for slab in T.unroll(tiling.width // length):
        column = place.column + slab * length
        for pair in T.unroll(length // 4):
            spot = place.row + lane // 4 + pair % 2 * 8, column // 2 + pair // 2 * 4 + lane % 4
            given = _read_pairs(tiling, epilogue, *spot)
            for half in T.unroll(2):
                totals = _sums_at(tiling, sums, band, slab * (length // 2) + 2 * pair + half)
                for index, value in enumerate(epilogue.values(totals, [each[half] for each in given])):
                    values[index, 2 * pair + half] = value
        for index in tuple(range(len(epilogue.outputs))):
            which = T.truncmod(stored[0], tiling.slabs)
            if not tiling.product.phases:
                T.tma_store_wait(tiling.slabs - 1)  # the last copy from this slab has read it
            T.sync_warp()
            _write_slab(row_of(values, index), dtype, slabs, warp, which)
            if tiling.product.phases:
                T.sync_warp()
                _scatter(tiling, epilogue.outputs[index], place._replace(column=column), length, slabs, warp, which)
            else:
                T.fence_proxy_async()  # so that TMA sees what the threads wrote
                T.sync_warp()
                if lane == 0:
                    target = tma.tensor_map(epilogue.outputs[index], view, SLAB_ROWS, length)
                    tma.store(slabs[warp, which, 0], target, (column, place.row, place.share))
                    T.tma_store_arrive()
                if epilogue.tally:
                    word_at = partial(_word_at, slabs, warp, which, length * tiling.product.itemsize // 16)
                    epilogue.tally.add(word_at, place.row, slab)
            stored[0] += 1


@T.macro
def _store_swapped_slab(
    tiling: Tiling,
    epilogue: Epilogue,
    place: Place,
    sums: Buffer,
    band: Index,
    first: int,
    slabs: Buffer,
    warp: Expr,
    stored: Buffer,
) -> None:
    """The tile's columns from `first` on are the rows of this slab, which has 16 columns of the result."""
    lane, (layers, rows, columns) = T.get_thread_binding() % WARP, epilogue.shape
    dtype, height = str(epilogue.outputs[0].dtype), min(tiling.width - first, _SWAPPED_SLAB_ROWS)
    view = View((columns, rows, layers), (columns, T.cast(rows, "int64") * columns))
    values = T.alloc_local((len(epilogue.outputs), height // 2), "float32")
    for index in T.unroll(height // 2):
        row = T.min(place.column + first + index // 4 * 8 + lane % 4 * 2 + index % 2, rows - 1)
        column = T.min(place.row + lane // 4 + index // 2 % 2 * 8, columns - 1)
        given = [each.at(epilogue.shape, row, column) for each in epilogue.inputs]
        for output, value in enumerate(epilogue.values(_sums_at(tiling, sums, band, first // 2 + index), given)):
            values[output, index] = value
    for output in tuple(range(len(epilogue.outputs))):
        which, pairs = T.truncmod(stored[0], tiling.slabs), _pairs(row_of(values, output), dtype)
        T.tma_store_wait(tiling.slabs - 1)
        T.sync_warp()
        for part in tuple(range(height // 8)):
            start = T.access_ptr(slabs[warp, which, _word(8 * part + lane % 8, lane // 8 % 2, 2)], "w", 4)
            T.call_extern("handle", "store_transposes", start, *pairs[2 * part : 2 * part + 2])
        T.fence_proxy_async()
        T.sync_warp()
        if lane == 0:
            target = tma.tensor_map(epilogue.outputs[output], view, height, SLAB_ROWS)
            tma.store(slabs[warp, which, 0], target, (place.row, place.column + first, 0))
            T.tma_store_arrive()
        stored[0] += 1


def _pairs(values: Sequence[Expr], dtype: str) -> list[Expr]:
    both = zip(values[::2], values[1::2], strict=True)
    return [T.call_pure_extern("uint32", f"pair_of_{dtype}", *each) for each in both]


def _read_pairs(tiling: Tiling, epilogue: Epilogue, row: Expr, pair: Expr) -> list[Buffer]:
    """Of each input, the elements in columns `2 * pair` and the next. Outside the result, the nearest inside it."""
    _, rows, columns = epilogue.shape
    if epilogue.inputs and columns % (tiling.width * tiling.cluster_shape[1]):
        pair = T.min(pair, columns // 2 - 1)
    return [_read_pair(each, epilogue.shape, T.min(row, rows - 1), 2 * pair) for each in epilogue.inputs]


@T.macro
def _read_pair(source: Input, shape: Sequence[Index], row: Expr, column: Expr) -> Buffer:
    pair = T.alloc_local((2,), source.tensor.dtype)
    for half in T.vectorized(2) if source.across == 1 and source.down % 2 == 0 else T.unroll(2):
        pair[half] = source.at(shape, row, column + half)
    return pair


def _word(row: Expr, vector: Expr, vectors: int) -> Expr:
    """Where a 16-byte vector of a slab starts. This is TMA's swizzle, which spreads a column over all the banks."""
    return (row * vectors + (vector ^ (row * vectors // 8 % vectors))) * 4


def _word_at(slabs: Buffer, warp: Expr, which: Expr, vectors: int, row: Index, word: Expr) -> Expr:
    return slabs[warp, which, _word(row, word // 4, vectors) + word % 4]


@T.macro
def _write_slab(values: Sequence[Expr], dtype: str, slabs: Buffer, warp: Expr, which: Expr) -> None:
    lane = T.get_thread_binding() % WARP
    if dtype == "float32":
        for pair, both in enumerate(zip(values[::2], values[1::2], strict=True)):
            word = _word(lane // 4 + pair % 2 * 8, pair // 2 * 2 + lane % 4 // 2, 8) + lane % 2 * 2
            T.call_extern("handle", "store_floats", T.access_ptr(slabs[warp, which, word], "w", 2), *both)
    else:
        pairs = _pairs(values, dtype)
        for part in tuple(range(len(pairs) // 4)):
            word = _word(lane % 16, 2 * part + lane // 16, len(values) // 4)
            row = T.access_ptr(slabs[warp, which, word], "w", 4)
            T.call_extern("handle", "store_matrices", row, *pairs[4 * part : 4 * part + 4])


@T.macro
def _scatter(tiling: Tiling, output: Buffer, place: Place, length: int, slabs: Buffer, warp: Expr, which: Expr) -> None:
    """The rows of a phase are not evenly spaced in the result, so threads store them, a vector each."""
    product, lane = tiling.product, T.get_thread_binding() % WARP
    assert product.phases
    per_vector = 16 // product.itemsize
    vectors = length // per_vector
    for part in T.unroll(SLAB_ROWS * vectors // WARP):
        within, column = (part * WARP + lane) // vectors, place.column + lane % vectors * per_vector
        row, limits = product.phases.result_row(place.row + within, place.phase)
        if reduce(T.And, [index < limit for index, limit in limits], column < product.columns):
            source = T.access_ptr(slabs[warp, which, _word(within, lane % vectors, vectors)], "r", 4)
            T.call_extern("handle", "copy_vector", T.access_ptr(output[0, row, column], "w", per_vector), source)
