"""Rounds float32 operands on their way to the tensor cores, which would truncate them and so shrink every sum."""

from typing import Any

import tilelang.language as T
from tilelang.cuda.intrinsics.macro.mma_macro_generator import TensorCoreIntrinEmitter
from tilelang.language.meta import inline
from tilelang.layout import make_swizzled_layout
from tvm.ir import Op

from ..sizes import WARP
from .cuda_tiling import Tiling
from .problem import Matrix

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
def tma_copy(matrix: Matrix, tensor: Any, run: Any, start: Any, ring: Any, stage: Any, barrier: Any, mask: Any) -> None:
    """As `T.tma_copy` into a stage of wgmma's operand, but through a TFLOAT32 map, for which TMA itself rounds.

    TileLang gives the map of a `tfloat32` buffer the type FLOAT32.
    """
    height, width = int(ring.shape[1]), int(ring.shape[2])
    if T.shuffle_elect(WARP):
        T.mbarrier_expect_tx(barrier[stage], 4 * height * width)
        if mask is None or T.block_rank_in_cluster() == 0:
            for part in T.unroll(width // _box_width(ring)):
                _load_box(matrix, tensor, run, start, ring, stage, part, barrier[stage], mask)


def _box_width(ring: Any) -> int:
    """A swizzled run has at most 128 bytes, so a deeper stage is several boxes, one after another."""
    return min(int(ring.shape[2]), 32)


def _load_box(
    matrix: Matrix, tensor: Any, run: Any, start: Any, ring: Any, stage: Any, part: Any, barrier: Any, mask: Any
) -> Any:
    height, width, box = int(ring.shape[1]), int(ring.shape[2]), _box_width(ring)
    tensor_map = T.create_tma_descriptor(
        *(_TFLOAT32, 2, tensor.data),
        *(matrix.width, matrix.height, T.int64(4), T.int64(4 * matrix.pitch)),
        *(box, height, 1, 1),
        *(0, _SWIZZLES[4 * box], _PROMOTE_128_BYTES, 0),
    )
    target = ring.access_ptr("w", offset=(stage * width + part * box) * height, extent=box * height)
    name, receivers = ("tl.tma_load", ()) if mask is None else ("tl.tma_load_multicast", (mask,))
    return T.call_intrin("handle", Op.get(name), tensor_map, barrier, target, *receivers, start + part * box, run, 0)


class Warps:
    """`T.gemm` as mma.sync, with each operand rounded between its load and its products."""

    def __init__(self, tiling: Tiling, sums: Any) -> None:
        problem, warps = tiling.problem, tiling.threads // WARP
        # Square parts need the fewest loads and roundings.
        down = min(
            (count for count in (1, 2, 4, 8) if count <= warps),
            key=lambda count: tiling.rows // count + tiling.columns * count // warps,
        )
        self.sums, self.parts = sums, tiling.depth // 8
        self.emitter = TensorCoreIntrinEmitter(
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

    def arrange(self, left: Any, right: Any) -> None:
        T.import_source(_SOURCE)
        layouts = {each: make_swizzled_layout(each) for each in (left, right)}
        T.annotate_layout(layouts | {self.sums: self.emitter.make_mma_store_layout(self.sums)})

    @inline
    def multiply(self, left: Any, right: Any) -> None:
        rows = T.alloc_local((self.emitter.warp_rows * self.emitter.local_size_a,), "float32")
        columns = T.alloc_local((self.emitter.warp_cols * self.emitter.local_size_b,), "float32")
        for part in T.serial(self.parts):
            self.emitter.ldmatrix_a(rows, left, part)
            self.emitter.ldmatrix_b(columns, right, part)
            _round(rows)
            _round(columns)
            self.emitter.mma(rows, columns, self.sums, part)


@T.macro
def _round(values: Any) -> None:
    for index in T.unroll(values.shape[0]):
        values[index] = T.call_pure_extern("float32", "matmul_tf32", values[index])
