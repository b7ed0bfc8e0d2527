"""The op of the cache beside it. Its template must not be edited: the stored hashes are of this text."""

import tilelang.language as T
import torch

import autotune


def shift_kernel(x, negated, block):
    size = x.numel

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32"), amount: T.float32):
        with T.Kernel(1, threads=32):
            for tile in T.serial(size // block):
                for i in T.Parallel(block):
                    out[tile * block + i] = (-1 if negated else 1) * x[tile * block + i] + amount

    return main


# A block of 48 leaves some elements unwritten, so that the logs hold a failure too.
@autotune.op(autotune.Template(shift_kernel, space={"block": [8, 16, 48]}, device="cpu"), scalars=["amount"])
def stored_shift(x: torch.Tensor, amount: float = 1.0, negated: bool = False) -> torch.Tensor:
    return (-x if negated else x) + amount
