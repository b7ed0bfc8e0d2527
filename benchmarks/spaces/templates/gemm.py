"""A tiled product as a kernel author first writes it, with a space that nobody has pruned."""

import tilelang.language as T
import torch

import autotune

SPACE = {
    "block_m": [64, 128, 256],
    "block_n": [64, 128, 256],
    "block_k": [32, 64, 128],
    "stages": [1, 2, 3, 4],
    "threads": [128, 256],
    "swizzle": [False, True],
}


def tiled(a, b, block_m, block_n, block_k, stages, threads, swizzle):
    (m, k), n, dtype = a.shape, b.shape[0], a.dtype

    @T.prim_func
    def main(a: T.Tensor((m, k), dtype), b: T.Tensor((n, k), dtype), out: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=threads) as (column, row):
            left = T.alloc_shared((block_m, block_k), dtype)
            right = T.alloc_shared((block_n, block_k), dtype)
            total = T.alloc_fragment((block_m, block_n), "float32")
            T.use_swizzle(8, enable=swizzle)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
                T.copy(a[row * block_m, step * block_k], left)
                T.copy(b[column * block_n, step * block_k], right)
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, out[row * block_m, column * block_n])

    return main


def fits(a, device, block_m, block_n, block_k, stages, threads):
    shared_bytes = (block_m + block_n) * block_k * stages * a.itemsize
    return shared_bytes < device.shared_bytes_per_block and block_m * block_n <= 256 * threads


@autotune.op(autotune.Template(tiled, space=SPACE, valid=fits, device="cuda"))
def plain_gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b.T
