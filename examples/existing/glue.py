"""Ops made of kernels that already exist. Tune them with `autotune tune examples/existing/manifest.yaml`."""

import torch
from tilelang_kernels import gather_rows, gemm, make_transpose, split_k_gemm

import autotune
from autotune import Template


def gemm_sizes(a, b):
    return {"M": a.shape[0], "N": b.shape[1], "K": a.shape[1]}


# The space is the kernel's own `configs`.
@autotune.op(Template(gemm, params=gemm_sizes, device="cuda"))
def matmul(a, b):
    return a @ b


@autotune.op(
    Template(
        split_k_gemm,
        params=gemm_sizes,
        space={"splits": [1, 4, 16], "tile": [64, 128]},
        valid=lambda a, splits: a.shape[1] % (32 * splits) == 0,
        zeroed=["out"],
        device="cuda",
    )
)
def skinny_matmul(a, b):
    return a.float() @ b.float()


@autotune.op(
    Template(gather_rows, space={"rows": [1, 4, 16]}),
    name="gather",
    inputs=lambda table, index: {"index": torch.randint_like(index, len(table))},
    tolerance=0,
)
def gather_valid(table, index):
    return table[index]


def gather(table, index):
    """The kernel takes int32 row numbers, and gives zeros for a bad one. PyTorch wraps negative ones, and raises."""
    return gather_valid(table, torch.arange(len(table), dtype=torch.int32, device=table.device)[index])


@autotune.op(
    Template(
        make_transpose, params=lambda x: {"height": x.shape[0], "width": x.shape[1]}, space={"tile": [16, 32, 64]}
    ),
    tolerance=0,
)
def transpose(x):
    return x.t().contiguous()
