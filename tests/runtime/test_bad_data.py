"""`Template(raises=...)`: how a CPU kernel reports bad data."""

import pytest
import tilelang.language as T
import torch
from torch import Tensor

import autotune

pytestmark = pytest.mark.quick


def root_kernel(x, flags):
    size = x.numel

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32"), negative: T.Tensor((flags,), "int32")):
        for index in T.serial(size):
            out[index] = T.sqrt(x[index])
            if x[index] < 0:
                negative[0] = 1

    return main


@autotune.op(autotune.Template(root_kernel, device="cpu", raises={"negative": ValueError("x is negative")}))
def checked_root(x: Tensor, flags: int = 1) -> Tensor:
    return x.sqrt()


def test_only_the_calls_that_set_the_flag_raise():
    errors = []
    for _ in range(2):
        with pytest.raises(ValueError, match="x is negative") as caught:
            checked_root(torch.tensor([4.0, -1.0]))
        errors.append(caught.value)
        assert checked_root(torch.tensor([4.0, 9.0])).tolist() == [2, 3]
    assert errors[0] is not errors[1]


def test_the_flag_is_one_element():
    with pytest.raises(autotune.DefinitionError, match="must declare negative with one element"):
        checked_root(torch.ones(2), flags=3)


def test_it_is_refused_on_cuda():
    with pytest.raises(autotune.DefinitionError, match="would wait for the card"):
        autotune.Template(root_kernel, raises={"negative": ValueError()})
