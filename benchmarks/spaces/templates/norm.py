"""A norm of each row that reads it twice: layer norm if `centred`, and else RMS norm. Tiles must divide the sizes."""

import tilelang.language as T
import torch

import autotune

EPS = 1e-5
SPACE = {
    "rows": [1, 2, 4, 8, 16, 32],
    "columns": [64, 128, 256, 512, 768, 1024, 2048, 4096],
    "threads": [32, 64, 128, 256, 512, 1024],
    "kept": [False, True],  # the second pass reads shared memory
}


def two_passes(x, centred, rows, columns, threads, kept):
    (m, n), dtype = x.shape, x.dtype

    @T.prim_func
    def main(x: T.Tensor((m, n), dtype), weight: T.Tensor((n,), dtype), out: T.Tensor((m, n), dtype)):
        with T.Kernel(m // rows, threads=threads) as group:
            tile = T.alloc_fragment((rows, columns), "float32")
            squares = T.alloc_fragment((rows, columns), "float32")
            mean = T.alloc_fragment((rows,), "float32")
            scale = T.alloc_fragment((rows,), "float32")
            if kept:
                copy = T.alloc_shared((rows, n), dtype)
            if centred:
                sums = T.alloc_fragment((rows, columns), "float32")
                T.clear(sums)
            T.clear(squares)
            for step in T.serial(n // columns):
                T.copy(x[group * rows, step * columns], tile)
                for i, j in T.Parallel(rows, columns):
                    if centred:
                        sums[i, j] += tile[i, j]
                    squares[i, j] += tile[i, j] * tile[i, j]
                    if kept:
                        copy[i, step * columns + j] = tile[i, j]
            if centred:
                T.reduce_sum(sums, mean, dim=1)
            else:
                T.clear(mean)
            T.reduce_sum(squares, scale, dim=1)
            for i in T.Parallel(rows):
                mean[i] /= n
                scale[i] = T.rsqrt(scale[i] / n - mean[i] * mean[i] + EPS)
            for step in T.serial(n // columns):
                T.copy(copy[0, step * columns] if kept else x[group * rows, step * columns], tile)
                for i, j in T.Parallel(rows, columns):
                    tile[i, j] = (tile[i, j] - mean[i]) * scale[i] * weight[step * columns + j]
                T.copy(tile, out[group * rows, step * columns])

    return main


def fits(x, device, rows, columns, threads, kept):
    m, n = x.shape
    divides = m % rows == n % columns == rows * columns % threads == 0
    has_room = not kept or rows * n * x.itemsize < device.shared_bytes_per_block
    return divides and has_room and rows * columns <= 128 * threads


@autotune.op(autotune.Template(two_passes, space=SPACE, valid=fits, device="cuda"))
def plain_norm(x: torch.Tensor, weight: torch.Tensor, centred: bool = False) -> torch.Tensor:
    norm = torch.nn.functional.layer_norm if centred else torch.nn.functional.rms_norm
    return norm(x, weight.shape, weight, eps=EPS)
