"""Rounds float32 operands on their way to the tensor cores, which would truncate them and so shrink every sum."""

import tilelang.language as T
from tilelang.cuda.intrinsics.macro.mma_macro_generator import TensorCoreIntrinEmitter
from tilelang.layout import make_swizzled_layout
from tvm.ir import Op

from ...pieces.sizes import WARP
from ...pieces.types import Buffer, Expr, Index
from ..problem import Matrix
from .configs import Tiling

# Of the driver's CUtensorMapDataType, CUtensorMapSwizzle (by the bytes in a run) and CUtensorMapL2promotion.
_TFLOAT32, _SWIZZLES, _PROMOTE_128_BYTES = 11, {64: 2, 128: 3}, 2

# Before Hopper, adding half of TF32's last place turns the truncation into rounding. It is as quick as `cvt.rna`, which
# makes an infinity of some NaNs.
_SOURCE = """
#ifndef MATMUL_TF32
#define MATMUL_TF32
static __device__ __forceinline__ float matmul_tf32(float value) {
#if __CUDA_ARCH__ >= 900
  unsigned rounded;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return __uint_as_float(rounded);
#else
  return fmaf(__uint_as_float(__float_as_uint(value) & 0xff800000u), 0x1p-11f, value);
#endif
}
#endif
"""


@T.macro
def tma_copy(
    matrix: Matrix,
    operand: Buffer,
    run: Index,
    start: Index,
    ring: Buffer,
    stage: Index,
    filled: Buffer,
    receivers: int | None,
) -> None:
    """As `T.tma_copy` into a stage of wgmma's operand, but through a TFLOAT32 map, for which TMA itself rounds.

    TileLang gives the map of a `tfloat32` buffer the type FLOAT32.
    """
    height, width = int(ring.shape[1]), int(ring.shape[2])
    box = min(width, 32)  # a swizzled run has at most 128 bytes, so a deeper stage is several boxes, one after another
    name, mask = ("tl.tma_load", ()) if receivers is None else ("tl.tma_load_multicast", (receivers,))
    if T.shuffle_elect(WARP):
        T.mbarrier_expect_tx(filled[stage], 4 * height * width)
        if receivers is None or T.block_rank_in_cluster() == 0:
            for part in T.unroll(width // box):
                T.call_intrin(
                    "handle",
                    Op.get(name),
                    _tensor_map(matrix, operand, height, box),
                    filled[stage],
                    ring.access_ptr("w", offset=(stage * width + part * box) * height, extent=box * height),
                    *mask,
                    *(start + part * box, run, 0),
                )


def _tensor_map(matrix: Matrix, operand: Buffer, box_height: int, box_width: int) -> Expr:
    return T.create_tma_descriptor(
        *(_TFLOAT32, 2, operand.data),
        *(matrix.width, matrix.height, T.int64(4), T.int64(4 * matrix.pitch)),
        *(box_width, box_height, 1, 1),
        *(0, _SWIZZLES[4 * box_width], _PROMOTE_128_BYTES, 0),
    )


@T.macro
def gemm(tiling: Tiling, left_tile: Buffer, right_tile: Buffer, sums: Buffer) -> None:
    """`T.gemm` as mma.sync, with each operand rounded between its load and its products."""
    emitter = _emitter(tiling)
    T.import_source(_SOURCE)
    layouts = {tile: make_swizzled_layout(tile) for tile in (left_tile, right_tile)}
    T.annotate_layout(layouts | {sums: emitter.make_mma_store_layout(sums)})
    rows = T.alloc_local((emitter.warp_rows * emitter.local_size_a,), "float32")
    columns = T.alloc_local((emitter.warp_cols * emitter.local_size_b,), "float32")
    for part in T.serial(tiling.depth // 8):
        emitter.ldmatrix_a(rows, left_tile, part)
        emitter.ldmatrix_b(columns, right_tile, part)
        _round(rows)
        _round(columns)
        emitter.mma(rows, columns, sums, part)


@T.macro
def _round(values: Buffer) -> None:
    for index in T.unroll(values.shape[0]):
        values[index] = T.call_pure_extern("float32", "matmul_tf32", values[index])


def _emitter(tiling: Tiling) -> TensorCoreIntrinEmitter:
    """Divides the tile among the warps. Square parts need the fewest loads and roundings."""
    problem, warps = tiling.problem, tiling.threads // WARP
    down = min(
        (count for count in (1, 2, 4, 8) if count <= warps),
        key=lambda count: tiling.rows // count + tiling.columns * count // warps,
    )
    return TensorCoreIntrinEmitter(
        a_dtype="float32",
        b_dtype="float32",
        accum_dtype="float32",
        a_transposed=problem.left.transposed,
        b_transposed=problem.right.transposed,
        block_row_warps=down,
        block_col_warps=warps // down,
        warp_row_tiles=tiling.rows // down,
        warp_col_tiles=tiling.columns * down // warps,
        chunk=tiling.depth,
        thread_var=T.get_thread_binding(),
    )
