"""One step of a product on the tensor cores, with the sums in a plain local buffer.

`T.wgmma_gemm` ties a fragment to fixed threads, so two warpgroups could not take turns in the same code.

Of each band of 64 rows a warp has 16. A thread's sum `i` lies in row `lane // 4 + i // 2 % 2 * 8` of those, and in
column `i // 4 * 8 + lane % 4 * 2 + i % 2`.
"""

from typing import NamedTuple

import tilelang.language as T

from ..sizes import WARP, ceil_div
from ..types import Buffer, Expr, Index
from .product import STEP_BYTES
from .tiling import BAND_ROWS, Tiling

_PARTS = 4  # an instruction takes 32 bytes of the depth
_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}
_SWIZZLES = {128: 1, 64: 2, 32: 3}

_SOURCE = """
#ifndef {name}_DEFINED
#define {name}_DEFINED
static __device__ __forceinline__ void {name}(float* sums, unsigned left, unsigned right, bool adds) {{
  asm volatile("{{.reg .pred adds; .reg .b64 left, right; setp.ne.b32 adds, %{adds}, 0;"
               "mov.b64 left, {{%{left}, {left_form}}}; mov.b64 right, {{%{right}, {right_form}}};"
               "wgmma.mma_async.sync.aligned.{shape} {{{registers}}}, left, right, adds, 1, 1{transposes};}}"
               : {sums} : "r"(left), "r"(right), "r"((int)adds));
}}
#endif
"""


class _Layout(NamedTuple):
    """Of an operand in a stage, as wgmma's 64-bit descriptor gives it. Addresses count in 16 bytes."""

    along_depth: bool
    run_bytes: int

    @property
    def high_word(self) -> int:
        """The swizzle, and the distance between groups of eight runs."""
        return _SWIZZLES[self.run_bytes] << 30 | 8 * self.run_bytes // 16

    def low_word(self, address: Expr, part: Index) -> Expr:
        """The address of a part of the depth, and the distance between boxes, each of 64 runs."""
        if self.along_depth:
            return address + part * 2 + (1 << 16)
        return address + part * self.run_bytes + (64 * self.run_bytes // 16 << 16)


def _layouts(tiling: Tiling) -> list[_Layout]:
    if tiling.transposes:
        return [_Layout(True, STEP_BYTES)] * 2
    extents = zip(tiling.operands, (tiling.rows, tiling.width), strict=True)
    return [
        _Layout(each.along_depth, tiling.run_length(each, size) * tiling.product.itemsize) for each, size in extents
    ]


def _instruction(tiling: Tiling) -> tuple[str, str]:
    """A device function's name and source."""
    (left, right), count, kind = _layouts(tiling), tiling.columns // 2, _TYPES[tiling.product.dtype]
    forms = (f"{'k' if each.along_depth else 'mn'}{each.run_bytes}" for each in (left, right))
    name = "_".join(["multiply", kind, str(tiling.columns), *forms])
    return name, _SOURCE.format(
        name=name,
        shape=f"m64n{tiling.columns}k{tiling.product.step_depth // _PARTS}.f32.{kind}.{kind}",
        registers=", ".join(f"%{index}" for index in range(count)),
        sums=", ".join(f'"+f"(sums[{index}])' for index in range(count)),
        left=count,
        right=count + 1,
        adds=count + 2,
        left_form=left.high_word,
        right_form=right.high_word,
        transposes="" if kind == "tf32" else f", {int(not left.along_depth)}, {int(not right.along_depth)}",
    )


def source(tiling: Tiling) -> str:
    return _instruction(tiling)[1]


def address_of(ring: Buffer) -> Expr:
    """Within the block. The bits above these have its rank in the cluster."""
    return T.call_pure_extern("int32", "smem_ptr_to_uint", T.access_ptr(ring[0, 0], "r")) >> 4 & 0x3FFF


@T.macro
def multiply(
    tiling: Tiling, sums: Buffer, rings: tuple[Expr, Expr], stage: Expr, first_band: Index, adds: Expr
) -> None:
    """Starts the products of one stage. `rings` are the operands' addresses. Unless `adds`, the sums start anew."""
    name, (left, right) = _instruction(tiling)[0], _layouts(tiling)
    left_stage = rings[0] + (stage * tiling.rows + first_band * BAND_ROWS) * (STEP_BYTES // 16)
    right_stage = rings[1] + stage * tiling.columns * (STEP_BYTES // 16)
    T.warpgroup_arrive()
    for part in T.unroll(_PARTS):
        for band in T.unroll(tiling.bands):
            T.call_extern(
                "handle",
                name,
                T.access_ptr(sums[band, 0], "rw", tiling.columns // 2),
                left.low_word(left_stage + band * (BAND_ROWS * STEP_BYTES // 16), part),
                right.low_word(right_stage, part),
                T.Or(adds, part > 0),
            )
    T.warpgroup_commit_batch()


@T.macro
def transpose(tiling: Tiling, rings: tuple[Buffer, Buffer], stage: Expr, warp: Expr) -> None:
    """Turns a stage's float32 boxes so that runs lie along the depth. They are square, so a warp does one in place."""
    warps, lane = tiling.team * 4, T.get_thread_binding() % WARP
    column = T.alloc_local((WARP,), "float32")
    for ring, operand, extent, skipped in zip(
        rings, tiling.operands, (tiling.rows, tiling.columns), (0, tiling.rows // WARP), strict=True
    ):
        for turn in T.unroll(0 if operand.along_depth else ceil_div(extent // WARP, warps)):
            box = turn * warps + T.truncmod(warp + (-skipped) % warps, warps)  # the warps that the left one spared
            if box < extent // WARP:
                for run in T.unroll(WARP):
                    column[run] = ring[stage, (box * WARP + run) * WARP + (lane // 4 ^ run % 8) * 4 + lane % 4]
                T.sync_warp()
                for vector in T.unroll(WARP // 4):
                    for index in T.vectorized(4):
                        ring[stage, (box * WARP + lane) * WARP + (vector ^ lane % 8) * 4 + index] = column[
                            vector * 4 + index
                        ]
    T.fence_proxy_async()  # so that wgmma sees what the threads wrote
    T.sync_threads(1 + warp // 4 if tiling.alternate else 1, warps * WARP)
