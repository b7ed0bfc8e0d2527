"""`autotune.nn.Conv2d`, and what `patch` does with convolutions."""

import copy

import pytest
import torch
from helpers import served_by
from torch import nn
from torch.testing import assert_close

import autotune

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def check_patched(theirs, x, source):
    ours = autotune.patch(copy.deepcopy(theirs))
    assert isinstance(ours, autotune.nn.Conv2d)
    out, served = served_by(lambda: ours(x))
    assert served == {source: 1}
    results = [
        (result, *torch.autograd.grad(result.square().sum(), [*layer.parameters()]))
        for result, layer in ((out, ours), (theirs(x), theirs))
    ]
    assert_close(*results, rtol=1e-2, atol=1e-2)
    return ours


def test_a_patched_layer_trains_on_kernels(device):
    layer = nn.Conv2d(4, 6, (2, 3), padding="same", groups=2, device=device)
    check_patched(layer, torch.randn(2, 4, 7, 6, device=device), "default")


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (2, 1)])
def test_padding_modes_here_and_in_programs_that_run_without_python(mode, padding):
    theirs, x = nn.Conv2d(4, 6, (2, 3), padding=padding, padding_mode=mode), torch.randn(4, 7, 6)
    with autotune.configure(on_miss="torch", allow_torch=True):
        ours = check_patched(theirs, x, "torch")
    for program in (torch.jit.script(ours), torch.jit.trace(ours, x, check_trace=False), torch.fx.symbolic_trace(ours)):
        assert_close(served_by(lambda program=program: program(x)), (theirs(x), {}))


def test_a_subclass_keeps_its_own_convolution():
    class Centred(nn.Conv2d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, weight - weight.mean(), bias)

    with autotune.configure(on_miss="torch", allow_torch=True):
        check_patched(Centred(4, 6, 3), torch.randn(2, 4, 7, 6), "torch")


def test_a_lazy_layer_waits_for_its_first_call(capsys):
    layer = autotune.patch(nn.LazyConv2d(6, 3), verbose=True)
    assert "not swapped: LazyConv2d: it is lazy" in capsys.readouterr().err
    layer(torch.randn(2, 4, 7, 6))
    assert type(autotune.patch(layer)) is autotune.nn.Conv2d
