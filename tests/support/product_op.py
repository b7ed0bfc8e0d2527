"""A user's op that autocast lowers, since its reference is a matrix product."""

import tilelang.language as T
from torch import Tensor

import autotune


def product_kernel(a, b):
    (rows, inner), columns = a.shape, b.shape[1]

    @T.prim_func
    def main(
        a: T.Tensor((rows, inner), a.dtype),
        b: T.Tensor((inner, columns), a.dtype),
        out: T.Tensor((rows, columns), a.dtype),
    ):
        with T.Kernel(1, threads=32):
            for row, column in T.Parallel(rows, columns):
                out[row, column] = 0
                for step in T.serial(inner):
                    out[row, column] += a[row, step] * b[step, column]

    return main


@autotune.op(
    autotune.Template(product_kernel, space={}),
    backward=lambda grad_out, a, b: {"a": product(grad_out, b.T), "b": product(a.T, grad_out)},
)
def product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b
