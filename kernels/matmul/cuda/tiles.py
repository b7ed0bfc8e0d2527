"""How `mma` and `fma` bring a step of an operand into shared memory."""

import math

import tilelang.language as T

from ...pieces.types import Buffer, Index
from ..operands import oriented, runs_of
from ..problem import VECTOR_BYTES, Matrix


def tile_shape(matrix: Matrix, down: int, across: int, padding: int = 0) -> tuple[int, int]:
    """A tile lies as its matrix does, with `padding` elements after each run."""
    height, width = oriented(matrix, down, across)
    return height, width + padding


@T.macro
def load_tile(matrix: Matrix, tensor: Buffer, tile: Buffer, down: Index, across: Index, padding: int = 0) -> None:
    """From row `down` and column `across` on. What lies outside the matrix reads as zero."""
    height, width = int(tile.shape[0]), int(tile.shape[1]) - padding
    # TileLang would let a vector straddle the end of a run, and then fail to guard it.
    vector = 1 if matrix.width % math.gcd(matrix.pitch, 8 * VECTOR_BYTES // tile.dtype.bits) else None
    run, start = oriented(matrix, down, across)
    source = runs_of(matrix, tensor)[run : run + height, start : start + width]
    T.copy(source, tile[:, :width], coalesced_width=vector, disable_tma=True)
