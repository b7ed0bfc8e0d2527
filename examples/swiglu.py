"""An op of your own, in one file. Tune it with `autotune tune examples/swiglu.yaml`, then run this file."""

import tilelang.language as T
import torch

import autotune


def swiglu_kernel(gate, block, threads):
    """Gets what it names: an argument of the op (its shape and dtype, not its values), and the knobs."""
    size, dtype = gate.numel, gate.dtype

    @T.prim_func
    def main(gate: T.Tensor((size,), dtype), up: T.Tensor((size,), dtype), out: T.Tensor((size,), dtype)):
        with T.Kernel(T.ceildiv(size, block), threads=threads) as tile:
            for i in T.Parallel(block):
                x = T.cast(gate[tile * block + i], "float32")
                out[tile * block + i] = x / (1 + T.exp(-x)) * up[tile * block + i]

    return main


@autotune.op(
    autotune.Template(
        swiglu_kernel,
        # Threads mean nothing on a CPU, so there is only one value to try there.
        space=lambda device: {
            "block": [512, 2048, 8192],
            "threads": [128, 256, 512] if device.kind == "cuda" else [128],
        },
        covers=lambda gate, up: (gate.shape, gate.dtype) == (up.shape, up.dtype),
        valid=lambda block, threads: block >= 2 * threads,
        default={"block": 2048, "threads": 128},
    )
)
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The reference: every candidate must match it."""
    return torch.nn.functional.silu(gate) * up


if __name__ == "__main__":
    gate, up = torch.randn(2, 512, 1024, device="cuda" if torch.cuda.is_available() else "cpu")
    print(autotune.explain(swiglu, gate, up))
    print(swiglu(gate, up).shape)
