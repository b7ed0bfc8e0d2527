"""Plain TileLang kernels, one in each style. They know nothing of autotune; glue.py makes ops of them."""

import itertools

import tilelang
import tilelang.language as T


def gemm_configs(M, N, K):
    return [
        {"block_M": block_M, "block_N": block_N, "stages": stages, "threads": 2 * block_M}
        for block_M, block_N, stages in itertools.product((64, 128), (128, 256), (2, 4))
        if block_N <= max(N, 128)
    ]


@tilelang.autotune(configs=gemm_configs)
@tilelang.jit(out_idx=[-1])
def gemm(M, N, K, block_M=128, block_N=128, stages=3, threads=256):
    """On Hopper this pipeline becomes TMA loads that feed wgmma."""
    depth = 64

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (column, row):
            left = T.alloc_shared((block_M, depth), "float16")
            right = T.alloc_shared((depth, block_N), "float16")
            total = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                T.copy(A[row * block_M, k * depth], left)
                T.copy(B[k * depth, column * block_N], right)
                T.gemm(left, right, total)
            T.copy(total, C[row * block_M, column * block_N])

    return main


@tilelang.jit(pass_configs={"tl.disable_warp_specialized": True})
def split_k_gemm(M, N, K, splits, tile):
    """Each block adds its share of K into C, which must start as zeros."""
    depth = 32
    steps = K // (splits * depth)

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), splits, threads=128) as (column, row, share):
            left = T.alloc_shared((tile, depth), "float16")
            right = T.alloc_shared((depth, tile), "float16")
            total = T.alloc_fragment((tile, tile), "float32")
            T.clear(total)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[row * tile, (share * steps + k) * depth], left)
                T.copy(B[(share * steps + k) * depth, column * tile], right)
                T.gemm(left, right, total)
            for i, j in T.Parallel(tile, tile):
                T.atomic_add(C[row * tile + i, column * tile + j], total[i, j])

    return main


@tilelang.jit
def gather_rows(source, which, rows: int = 4):
    """The eager style: sizes come from the tensors, and the kernel makes its own output."""
    V, D, R = T.const("V, D, R")
    source: T.Tensor[[V, D], T.float32]
    which: T.Tensor[[R], T.int32]
    picked = T.empty((R, D), T.float32)
    with T.Kernel(T.ceildiv(R, rows), threads=128) as group:
        for i, j in T.Parallel(rows, D):
            picked[group * rows + i, j] = source[which[group * rows + i], j]
    return picked


def make_transpose(height, width):
    """A factory: it fixes the sizes, and returns a jit kernel that takes the knobs."""

    @tilelang.jit(out_idx=[0])
    def transpose(tile):
        @T.prim_func
        def main(Y: T.Tensor((width, height), "float32"), X: T.Tensor((height, width), "float32")):
            with T.Kernel(T.ceildiv(height, tile), T.ceildiv(width, tile), threads=128) as (row, column):
                for i, j in T.Parallel(tile, tile):
                    Y[column * tile + i, row * tile + j] = X[row * tile + j, column * tile + i]

        return main

    return transpose
