"""An op whose result shows which config has run: each adds its own tiny mark, far below the tolerance."""

import tilelang.language as T
import torch

import autotune

STEP = 2.0**-30


def marked_kernel(x, block, mark, fault):
    if fault == "raises":
        raise ValueError("this tile is not my size\none\ntwo\nthree\nfour")
    size, added = x.numel, (100 * block + mark) * STEP

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
        with T.Kernel(size // block, threads=32) as tile:
            for i in T.Parallel(block):
                out[tile * block + i] = (3 if fault == "wrong" else 2) * x[tile * block + i] + added
                if fault == "does_not_compile":
                    for_each = [T.call_extern("float32", f"missing_{name}") for name in "abcd"]
                    out[i] = for_each[0] + for_each[1] + for_each[2] + for_each[3]
                elif fault == "crashes":
                    beyond = T.Tensor((2**44 + 1,), "float32", out.data)
                    beyond[2**44] = 1

    return main


@autotune.op(
    autotune.Template(
        marked_kernel,
        space={"block": [4, 8], "mark": [1, 2], "fault": ["none"]},
        valid=lambda x, block: x.numel % block == 0,
    ),
    backward=lambda grad_out: {"x": 2 * grad_out},
    winners="marked_winners",
)
def marked(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def block_and_mark(function, size=64, device="cpu"):
    return divmod(round(function(torch.zeros(size, device=device))[0].item() / STEP), 100)
