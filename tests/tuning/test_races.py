"""A fault that shows in only a few runs."""

import pytest
import tilelang.language as T
import torch
from torch import Tensor

import autotune

# Only a check fills the output with poison, so timing does not move the count.
GLITCH = """
static int checks;
extern "C" float glitch(float held) { return (held != held || held > 1e30f) && ++checks % 50 == 0; }
"""


def doubling(fault):
    @T.prim_func
    def main(x: T.Tensor((8,), "float32"), out: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=1, prelude=GLITCH if fault == "seldom" else f"// {fault}\n"):
            error = T.alloc_var("float32", init=float(fault == "always"))
            if fault == "seldom":
                error = T.call_extern("float32", "glitch", out[0])
            for i in T.serial(8):
                out[i] = 2 * x[i] + error

    return main


@pytest.mark.parametrize("has_reference", [True, False])
def test_once_a_config_is_wrong_the_finalists_are_checked_many_times(has_reference, cache):
    template = autotune.Template(doubling, space={"fault": ["seldom", "always", "none", "nor this"]}, device="cpu")

    @autotune.op(template, has_reference=has_reference)
    def doubled(x: Tensor) -> Tensor:
        return 2 * x

    result = doubled.tune(torch.randn(8), progress=False)
    statuses = {trial.config["fault"]: trial.status for trial in result.trials}
    assert statuses == {"seldom": "wrong", "always": "wrong", "none": "ok", "nor this": "ok"}
