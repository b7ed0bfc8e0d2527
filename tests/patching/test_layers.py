import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from helpers import served_by, workload_of
from patch_models import SHAPE, Initialised, ResNet, check_same, with_patched
from stored_winners import store_winner
from torch import nn
from torch.nn.utils import parametrize, prune

import autotune
from autotune import ops, watching
from autotune.core.device import choose
from autotune.runtime.dispatch import forget_plans

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("momentum", [0.3, None])
def test_a_layer_trains_and_evaluates_on_kernels(device, momentum):
    theirs = nn.BatchNorm2d(4, momentum=momentum, device=device)
    ours = autotune.nn.BatchNorm2d(4, momentum=momentum, device=device)
    for training in (True, True, False):
        x = torch.randn(SHAPE, device=device)
        result, sources = served_by(lambda: ours.train(training)(x))  # noqa: B023
        assert sources == {"default": 1}
        torch.testing.assert_close(result, theirs.train(training)(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize(
    ("name", "shape"), [("BatchNorm1d", (5, 4)), ("BatchNorm2d", SHAPE), ("BatchNorm3d", (2, 4, 2, 3, 2))]
)
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": 1}])
def test_options_and_errors_are_those_of_torch(name, shape, options):
    theirs, ours = with_patched(getattr(nn, name)(4, **options), fuse=False)
    assert type(ours) is getattr(autotune.nn, name)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    for training in (True, False):
        check_same(theirs.train(training), ours.train(training), torch.randn(shape))
    theirs.track_running_stats = ours.track_running_stats = False  # a common way to freeze the statistics
    check_same(theirs.train(), ours.train(), torch.randn(shape))
    check_same(theirs.half(), ours.half(), torch.randn(shape).half())
    with pytest.raises(ValueError, match=r"expected .* input \(got 6D"):
        ours(torch.ones(2, 4, 1, 1, 1, 1))


@pytest.mark.usefixtures("without_builds")
def test_patch_keeps_objects_hooks_and_state(capsys):
    model, seen = ResNet(), []
    model.twin = layer = model.bn1
    parameters, keys = list(model.parameters()), list(model.state_dict())
    layer.register_forward_hook(lambda *_: seen.append("hook"))
    assert autotune.patch(autotune.patch(model)) is model
    assert model.bn1 is model.twin is layer
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert served_by(lambda: model(torch.randn(SHAPE)))[1] == {"torch": 17}
    assert seen == ["hook"]
    assert capsys.readouterr().err == ""


def test_state_dicts_load_both_ways():
    theirs, ours = nn.BatchNorm2d(4), autotune.nn.BatchNorm2d(4)
    nn.init.normal_(theirs.running_mean)
    ours.load_state_dict(theirs.state_dict())
    back = nn.BatchNorm2d(4)
    back.load_state_dict(ours.state_dict())
    torch.testing.assert_close(back.state_dict(), theirs.state_dict())


def test_other_forwards_are_left_alone(capsys):
    class Doubling(nn.BatchNorm2d):
        def forward(self, input):
            return 2 * input

    replaced = nn.BatchNorm2d(4)
    replaced.forward = lambda input: input
    model = nn.Sequential(Doubling(4), replaced, nn.LazyBatchNorm2d(), nn.SyncBatchNorm(4))
    classes = list(map(type, model))
    autotune.patch(model, verbose=True)
    assert all(type(layer) is kind for layer, kind in zip(model, classes, strict=True))
    assert capsys.readouterr().err.splitlines() == [
        "autotune.patch: 0 of 2 layers swapped",
        "  not swapped: 0: its class has its own forward",
        "  not swapped: 1: its forward was replaced on the instance",
    ]


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, Initialised])
def test_copies_stay_patched(kind):
    theirs, ours = with_patched(kind(4), fuse=False)
    for duplicate in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert isinstance(duplicate, kind)
        assert isinstance(duplicate, autotune.nn.BatchNorm2d)
        check_same(copy.deepcopy(theirs), duplicate)


@pytest.mark.usefixtures("without_builds")
def test_a_parametrized_layer():
    theirs = parametrize.register_parametrization(nn.BatchNorm2d(4), "weight", nn.Softplus())
    ours = autotune.patch(copy.deepcopy(theirs))
    assert served_by(lambda: check_same(theirs, ours))[1] == {"torch": 1}
    parametrize.remove_parametrizations(ours, "weight")
    assert type(ours) is autotune.nn.BatchNorm2d
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.usefixtures("without_builds")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: nn.SyncBatchNorm.convert_sync_batchnorm(model),
    ],
    ids=["script", "trace", "fx", "export", "sync"],
)
def test_torch_can_convert_a_patched_model(convert, fuse):
    model, patched = with_patched(ResNet().eval(), fuse)
    check_same(model, convert(patched, torch.zeros(SHAPE)))


class OnABuffer(nn.Module):
    def __init__(self, layer, table):
        super().__init__()
        self.layer = layer
        self.register_buffer("table", table)

    def forward(self, x):
        return x + self.layer(self.table)


LAYERS_AND_INPUTS = {
    "linear": lambda: (nn.Linear(2, 3), torch.randn(4, 2)),
    "convolution": lambda: (nn.Conv2d(2, 3, 1), torch.randn(4, 2, 2, 2)),
    "batch norm": lambda: (nn.BatchNorm1d(2), torch.randn(4, 2)),
    "batch norm with no weight": lambda: (nn.BatchNorm1d(2, affine=False), torch.randn(4, 2)),
    "embedding": lambda: (nn.Embedding(3, 2), torch.tensor([0, 2])),
    "bag": lambda: (nn.EmbeddingBag(3, 2), torch.tensor([[0, 2]])),
}


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize("name", LAYERS_AND_INPUTS)
def test_a_traced_layer_whose_input_is_a_buffer_follows_its_weight_and_that_buffer(name):
    model, x = OnABuffer(*LAYERS_AND_INPUTS[name]()), torch.ones(())
    traced = torch.fx.symbolic_trace(autotune.patch(copy.deepcopy(model)))
    for each in (model, traced):
        each.table[0] = 1
        for parameter in each.layer.parameters():
            nn.init.constant_(parameter, 3)
    torch.testing.assert_close(traced(x), model(x))


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_layer_with_a_hook_is_traced_before_or_after_it_is_patched(register):
    model, x = nn.Sequential(nn.Linear(2, 3)), torch.randn(4, 2)
    getattr(model[0], register)(lambda layer, inputs, out=None: 2 * (inputs[0] if out is None else out))
    traced = torch.fx.symbolic_trace(autotune.patch(copy.deepcopy(model)))
    torch.testing.assert_close(served_by(lambda: traced(x)), (model(x), {"torch": 1}))
    traced = autotune.patch(torch.fx.symbolic_trace(copy.deepcopy(model)))
    torch.testing.assert_close(served_by(lambda: traced(x)), (model(x), {"torch": 1}))


@pytest.mark.usefixtures("with_operators")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["linear", "convolution"])
@pytest.mark.parametrize(
    "compute_weight",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.parametrizations.weight_norm],
    ids=["pruned", "parametrized"],
)
def test_a_layer_whose_weight_is_computed(compute_weight, name, compiled):
    theirs, x = LAYERS_AND_INPUTS[name]()
    ours = compute_weight(autotune.patch(copy.deepcopy(theirs)))
    run = torch.compile(ours, fullgraph=True, backend="eager") if compiled else ours
    torch.testing.assert_close(served_by(lambda: run(x)), (compute_weight(theirs)(x), {"torch": 1}))


@pytest.mark.parametrize("name", ["linear", "embedding", "bag"])
def test_a_layer_names_an_input_that_is_no_tensor(name):
    layer, x = LAYERS_AND_INPUTS[name]()
    with pytest.raises(autotune.ArgumentError, match="input must be a tensor, not list"):
        autotune.patch(layer)(x.tolist())


@pytest.mark.usefixtures("without_builds")
def test_jagged_indices_are_counted_as_served_by_torch():
    layer, rows = LAYERS_AND_INPUTS["embedding"]()
    indices = torch.nested.nested_tensor([rows, rows[:1]], layout=torch.jagged)
    ours = autotune.patch(copy.deepcopy(layer))
    torch.testing.assert_close(served_by(lambda: ours(indices).values()), (layer(indices).values(), {"torch": 1}))


def test_patch_needs_a_module():
    with pytest.raises(autotune.ArgumentError, match=r"needs a torch\.nn\.Module, not list"):
        autotune.patch([nn.BatchNorm2d(4)])


def test_only_the_classes_that_are_named_are_swapped():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Linear(2, 2))
    with pytest.raises(autotune.ArgumentError, match="only must be a class of layer"):
        autotune.patch(model, only="Linear")
    autotune.patch(model, only=[nn.Linear, nn.BatchNorm2d])
    assert [
        isinstance(layer, autotune.nn.Conv2d | autotune.nn.BatchNorm2d | autotune.nn.Linear) for layer in model
    ] == [False, True, True]


def test_a_layer_skips_an_op_that_has_nothing_to_offer_on_a_cpu(tmp_path):
    layer, x, op = autotune.nn.Linear(16, 8).requires_grad_(False), torch.randn(4, 16), ops.linear.definition

    def is_skipped():
        assert served_by(lambda: layer(x[:2]))[1] == {"torch": 1}
        return watching.is_left_to_torch(ops.linear.nowait, x)

    with autotune.configure(cache_dir=tmp_path, allow_torch=True, on_miss="nearest"):
        assert is_skipped()
        assert is_skipped()
        assert not watching.is_left_to_torch(ops.linear.nowait, x.to("meta"))
        with autotune.configure(on_miss="error"), pytest.raises(autotune.NotTunedError):
            layer(x)
        with autotune.record(tmp_path / "calls.yaml"):
            layer(x)
        assert "linear" in (tmp_path / "calls.yaml").read_text()
        workload, device = workload_of(ops.linear, x, layer.weight, layer.bias), choose("cpu")
        store_winner(tmp_path, SimpleNamespace(op=op, workload=workload), device, op.default_config(workload, device))
        forget_plans()
        assert not is_skipped()
