"""The template and the space that tuner_speed.py gives to both tuners."""

import itertools

import tilelang.language as T
import torch

import autotune

KNOBS = {"rows": [1, 2, 4, 8], "columns": [256, 512, 1024, 2048, 4096], "threads": [64, 128, 256, 512, 1024]}
CONFIGS = [dict(zip(KNOBS, values, strict=True)) for values in itertools.product(*KNOBS.values())]


def kernel(M, N, rows, columns, threads):
    @T.prim_func
    def main(x: T.Tensor((M, N), "float16"), out: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as group:
            tile = T.alloc_fragment((rows, columns), "float32")
            squares = T.alloc_fragment((rows, columns), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.clear(squares)
            for step in T.serial(T.ceildiv(N, columns)):
                T.copy(x[group * rows, step * columns], tile)
                for i, j in T.Parallel(rows, columns):
                    squares[i, j] += tile[i, j] * tile[i, j]
            T.reduce_sum(squares, total, dim=1)
            for step in T.serial(T.ceildiv(N, columns)):
                T.copy(x[group * rows, step * columns], tile)
                for i, j in T.Parallel(rows, columns):
                    tile[i, j] *= T.rsqrt(total[i] / N + 1e-6)
                T.copy(tile, out[group * rows, step * columns])

    return main


def reference(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[1:], eps=1e-6)


rms_norm = autotune.op(
    autotune.Template(kernel, space=KNOBS, params=lambda x: {"M": x.shape[0], "N": x.shape[1]}, device="cuda"),
    name="rms_norm",
)(reference)
