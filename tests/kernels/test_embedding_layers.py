"""The four embedding layers, beside PyTorch's."""

import copy
import pickle

import pytest
import torch
from conformance import prebuild
from helpers import served_by
from torch import nn
from torch.ao import quantization
from torch.ao.nn import qat
from torch.ao.quantization.quantization_mappings import get_embedding_static_quant_module_mappings
from torch.testing import assert_close

import autotune

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

ROWS, DIM = 29, 20
EIGHT_BITS, FOUR_BITS = quantization.default_embedding_qat_qconfig, quantization.default_embedding_qat_qconfig_4bit
LAYERS = {
    "Embedding": lambda: nn.Embedding(ROWS, DIM, padding_idx=1),
    "EmbeddingBag": lambda: nn.EmbeddingBag(ROWS, DIM, mode="sum"),
    "QATEmbedding": lambda: qat.Embedding(ROWS, DIM, padding_idx=1, qconfig=EIGHT_BITS),
    "QATEmbeddingBag": lambda: qat.EmbeddingBag(ROWS, DIM, mode="sum", qconfig=FOUR_BITS),
}
QAT = ["QATEmbedding", "QATEmbeddingBag"]


@pytest.fixture
def without_builds():
    with autotune.configure(on_miss="torch", allow_torch=True):
        yield


def pair(name, device="cpu"):
    theirs = LAYERS[name]().to(device)
    return theirs, autotune.patch(copy.deepcopy(theirs))


def batch(layer):
    """For a bag, with weights that need a gradient."""
    device = layer.weight.device
    if isinstance(layer, nn.Embedding):
        return (torch.randint(ROWS, (3, 4, 5), device=device),)
    input, offsets = torch.randint(ROWS, (120,), device=device)[::2], torch.tensor([0, 9, 9, 31], device=device)
    return input, offsets, torch.randn(60, device=device, requires_grad=True)


def results(layer, inputs):
    out = layer(*inputs)
    gradient = torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape)
    return out, torch.autograd.grad(out, [layer.weight, *inputs[2:]], gradient)


def check_same(theirs, ours):
    inputs = batch(theirs)
    assert_close(results(ours, inputs), results(theirs, inputs), rtol=1e-4, atol=1e-4)


def change_weights(*layers):
    """Doubling is exact, and so is the update of PyTorch's observer that follows it."""
    with torch.no_grad():
        for layer in layers:
            layer.weight.mul_(2)


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize("name", LAYERS)
def test_a_patched_layer_is_ours_and_so_are_its_copies(name):
    theirs, ours = pair(name)
    check_same(theirs, ours)
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(each) is getattr(autotune.nn, name)
        assert served_by(lambda: check_same(theirs, each))[1] == {"torch": 1}  # noqa: B023
        assert_close(each.state_dict(), theirs.state_dict())


def test_layers_run_on_kernels_in_every_state_of_qat(device):
    def run(check):
        for name in LAYERS:
            theirs, ours = pair(name, device)
            check(theirs, ours)
            for switch in (None, quantization.disable_observer, quantization.disable_fake_quant) * (name in QAT):
                if switch:
                    theirs.apply(switch), ours.apply(switch)
                change_weights(theirs, ours)  # past the range of frozen scales
                check(theirs, ours)

    prebuild(lambda: run(lambda _, ours: results(ours, batch(ours))), device)
    assert served_by(lambda: run(check_same))[1].keys() == {"default"}


def test_levels_are_exactly_pytorchs(device):
    """Among so many values some are at a tie, where a difference in the last place moves them by a whole level."""
    weight = torch.randn(20_000, 100, device=device)
    weight[::3] += 300
    weight[1], weight[2] = 0.7, weight[2] * 1e-7
    weight[4] = torch.arange(100, device=device).clamp(max=51).where(torch.arange(100, device=device) % 2 == 0, 0) / 2
    theirs = qat.Embedding(*weight.shape, _weight=weight, sparse=True, qconfig=EIGHT_BITS).to(device)
    ours, inputs = autotune.patch(copy.deepcopy(theirs)), (torch.arange(len(weight), device=device),)
    prebuild(lambda: results(ours, inputs), device)
    (out, (gradient,)), (expected, (wanted,)) = results(ours, inputs), results(theirs, inputs)
    assert_close(out, expected, rtol=2e-7, atol=0)
    assert torch.equal(gradient.to_dense(), wanted.to_dense())


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize(
    "ask",
    [
        lambda layer: layer.state_dict(),
        lambda layer: layer.weight_fake_quant.scale,
        lambda layer: layer.apply(quantization.disable_observer),
        lambda layer: layer.weight_fake_quant.calculate_qparams(),
        lambda layer: (layer.weight_fake_quant.observer_enabled.zero_(), layer(*batch(layer))),
    ],
    ids=["state_dict", "scale", "disable_observer", "calculate_qparams", "flag"],
)
def test_all_scales_are_refreshed_only_when_asked_for(ask):
    theirs, ours = pair("QATEmbeddingBag")
    check_same(theirs, ours)
    first = ours.weight_fake_quant._buffers["scale"].clone()
    change_weights(theirs, ours)
    check_same(theirs, ours)
    assert torch.equal(ours.weight_fake_quant._buffers["scale"], first)
    for layer in (theirs, ours):
        ask(layer)
    assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), rtol=0, atol=0)


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize("switch", ["observer_enabled", "fake_quant_enabled"])
def test_a_switch_that_is_changed_through_data(switch, device):
    layers = pair("QATEmbedding", device)
    check_same(*layers)
    for layer in layers:
        getattr(layer.weight_fake_quant, switch).data[0] = 0
    change_weights(*layers)
    check_same(*layers)


@pytest.mark.usefixtures("without_builds")
def test_loaded_scales_are_kept():
    theirs, ours = pair("QATEmbedding")
    for _ in range(2):
        check_same(theirs, ours)
    change_weights(theirs.apply(quantization.disable_observer))
    ours.load_state_dict(theirs.state_dict())
    check_same(theirs, ours)
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.usefixtures("without_builds")
@pytest.mark.filterwarnings("ignore:.*quantize.*deprecated")
@pytest.mark.parametrize("name", QAT)
def test_conversion_gives_pytorchs_quantized_layer(name):
    layers = pair(name)
    check_same(*layers)
    change_weights(*layers)
    mapping = get_embedding_static_quant_module_mappings()
    theirs, ours = (quantization.convert(nn.Sequential(layer), mapping)[0] for layer in layers)
    assert type(ours) is type(theirs) is not type(layers[0])
    assert torch.equal(ours.weight().dequantize(), theirs.weight().dequantize())


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize("change", ["averaging", "hook", "max_norm"])
def test_other_quantizers_see_the_whole_table(change):
    layers = pair("QATEmbedding")
    for layer in layers:
        if change == "averaging":
            layer.weight_fake_quant.activation_post_process.averaging_constant = 0.5
        elif change == "hook":
            layer.weight_fake_quant.register_forward_hook(lambda module, given, table: table + 1)
        else:
            layer.max_norm = 1.0
    for _ in range(2):
        check_same(*layers)
        change_weights(*layers)


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, input: torch.jit.script(model),
        lambda model, input: torch.jit.trace(model, input),
        lambda model, input: torch.fx.symbolic_trace(model),
        lambda model, input: torch.compile(model, backend="eager"),
    ],
    ids=["script", "trace", "fx", "compile"],
)
def test_torch_can_convert_a_patched_model(name, convert):
    (theirs, ours), input = pair(name), torch.randint(ROWS, (3, 4))
    assert_close(ours(input), theirs(input))
    assert_close(convert(nn.Sequential(ours), input)(input), theirs(input))


@pytest.mark.gpu
def test_a_qat_layer_does_not_wait_for_the_card():
    _, ours = pair("QATEmbeddingBag", "cuda")
    inputs = batch(ours)
    expected = results(ours, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = results(ours, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(again, expected)
