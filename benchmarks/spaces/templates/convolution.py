"""A convolution as a product over patches. Images are (N, H, W, C), and filters (height, width, C, outputs)."""

import tilelang.language as T
import torch

import autotune

SPACE = {
    "block_m": [64, 128, 256],
    "block_n": [64, 128, 256],
    "block_k": [32, 64],
    "stages": [1, 2, 3, 4],
    "threads": [128, 256],
    "staged": [False, True],  # the result goes out through shared memory
}


def patches(x, w, stride, padding, block_m, block_n, block_k, stages, threads, staged):
    shape, dtype = x.shape, x.dtype
    size, _, channels, n = w.shape
    height, width = ((side + 2 * padding - size) // stride + 1 for side in shape[1:3])
    m, k = shape[0] * height * width, size * size * channels

    @T.prim_func
    def main(x: T.Tensor(shape, dtype), w: T.Tensor((k, n), dtype), out: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=threads) as (column, row):
            pixels = T.alloc_shared((block_m, block_k), dtype)
            filters = T.alloc_shared((block_k, block_n), dtype)
            total = T.alloc_fragment((block_m, block_n), "float32")
            T.clear(total)
            for step in T.Pipelined(k // block_k, num_stages=stages):
                T.im2col(x, pixels, row, step, size, stride, 1, padding)
                T.copy(w[step * block_k, column * block_n], filters)
                T.gemm(pixels, filters, total)
            if staged:
                staging = T.alloc_shared((block_m, block_n), dtype)
                T.copy(total, staging)
                T.copy(staging, out[row * block_m, column * block_n])
            else:
                T.copy(total, out[row * block_m, column * block_n])

    return main


def fits(x, device, block_m, block_n, block_k, stages, threads):
    shared_bytes = (block_m + block_n) * block_k * stages * x.itemsize
    has_room = shared_bytes < device.shared_bytes_per_block and block_m * block_n <= 256 * threads
    return has_room and x.shape[3] % block_k == 0


@autotune.op(autotune.Template(patches, space=SPACE, valid=fits, device="cuda"))
def plain_convolution(x: torch.Tensor, w: torch.Tensor, stride: int = 1, padding: int = 0) -> torch.Tensor:
    out = torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, stride, padding)
    return out.permute(0, 2, 3, 1).contiguous()
