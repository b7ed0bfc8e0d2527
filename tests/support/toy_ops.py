"""Small ops that between them use everything that an op can declare."""

import tilelang.language as T
import torch
from torch import Tensor

import autotune
from autotune import Template, TensorSpec


def scale_kernel(x, device, block, laps):
    """On a CPU it sleeps for each lap after the first, so which configs are slower is certain and not measured."""
    size = x.numel

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32"), factor: T.float32):
        with T.Kernel(1, threads=64):
            if laps > 1 and device.kind == "cpu":
                T.call_extern("int32", "usleep", 500 * laps)
            for tile in T.serial(size // block):
                for i in T.Parallel(block):
                    out[tile * block + i] = T.sin(x[tile * block + i]) * factor

    return main


@autotune.op(
    Template(
        scale_kernel,
        space={"block": [8, 32, 128], "laps": [1, 20]},
        valid=lambda x, block: x.numel % block == 0,
        covers=lambda x: x.dtype == "float32",
        default={"block": 8, "laps": 20},
    ),
    scalars=["factor"],
    backward=lambda grad_out, x, factor: {"x": grad_out * x.cos() * factor},
)
def scaled_sine(x: Tensor, factor: float = 2.0) -> Tensor:
    return x.sin() * factor


def row_sums_kernel(x, bias, halved, chunk):
    (rows, width), biased = x.shape, bias is not None

    @T.prim_func
    def main(
        x: T.Tensor((rows, width), "float32"),
        bias: T.Tensor((rows,), "float32"),
        sums: T.Tensor((rows,), "float32"),
        total: T.Tensor((1,), "float32"),
        partial: T.Tensor((T.ceildiv(rows, chunk),), "float32"),
    ):
        with T.Kernel(1, threads=32):
            for _ in T.Parallel(1):
                for row in T.serial(rows):
                    sums[row] = bias[row] if biased else 0
                    for column in T.serial(width):
                        sums[row] += x[row, column] * (0.5 if halved else 1.0)
                    partial[row // chunk] += sums[row]
                for part in T.serial(T.ceildiv(rows, chunk)):
                    total[0] += partial[part]

    return main


@autotune.op(
    Template(row_sums_kernel, space=[{"chunk": 4}, {"chunk": 16}], scratch=["partial"], zeroed=["partial", "total"]),
    dynamic={"x": {0: "rows"}, "bias": {0: "rows"}},
    outputs={"sums": lambda x: TensorSpec(x.shape[:1], x.dtype), "total": lambda x: TensorSpec((1,), x.dtype)},
    modes=["deterministic"],
    tolerance={"total": (1e-4, 1e-3)},
    cost=lambda x: (x.nbytes, x.numel),
)
def row_sums(x: Tensor, bias: Tensor | None = None, *, halved: bool = False) -> tuple[Tensor, Tensor]:
    sums = x.sum(1) * (0.5 if halved else 1) + (0 if bias is None else bias)
    return sums, torch.sum(sums, 0, keepdim=True)
