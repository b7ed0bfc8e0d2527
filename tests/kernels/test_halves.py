"""The CPU's 16-bit conversions, on every value."""

import pytest
import tilelang.language as T
import torch
from autotune_kernels.pieces.halves import narrow, widen

import autotune


def convert_kernel(half, wide):
    halves, floats, dtype = half.numel, wide.numel, half.dtype

    @T.prim_func
    def main(
        half: T.Tensor((halves,), "uint16"),
        wide: T.Tensor((floats,), "float32"),
        widened: T.Tensor((halves,), "float32"),
        narrowed: T.Tensor((floats,), "uint16"),
    ):
        with T.Kernel(1):
            for i in T.serial(halves):
                widened[i] = widen(half[i], dtype)
            for i in T.serial(floats):
                narrowed[i] = narrow(wide[i], dtype)

    return main


@autotune.op(autotune.Template(convert_kernel, space={}), outputs=["widened", "narrowed"])
def convert(half, wide):
    return half.float(), wide.to(half.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_equal_torchs(dtype):
    half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ties = (half.float()[1:].double() + half.float()[:-1]).div(2).float()
    any_bits = torch.randint(-(2**31), 2**31, (100_000,), dtype=torch.int32).view(torch.float32)
    wide = torch.cat(
        [half.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), any_bits, torch.tensor([65520.0])]
    )
    torch.testing.assert_close(convert(half, wide), (half.float(), wide.to(dtype)), rtol=0, atol=0, equal_nan=True)
