"""A mode sees PyTorch's own ops, and gradients are those of the unpatched model. Kernels serve every other call."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from conformance import prebuild
from helpers import served_by
from patch_models import SHAPE, net, with_patched
from torch import nn
from torch.ao.nn import qat
from torch.ao.quantization import default_embedding_qat_qconfig as EIGHT_BITS
from torch.ao.quantization import disable_observer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import autotune

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
assert_close = partial(torch.testing.assert_close, rtol=2e-3, atol=2e-3)
MODELS = {
    "linear": lambda: nn.Linear(6, 3),
    "convolution": lambda: nn.Conv2d(4, 4, 1),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "relu": lambda: nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()),
    "residual": lambda: net(lambda self, x: self.relu(self.bn(x) + x), conv=None, bn2=None),
    "embedding": lambda: nn.Embedding(5, 4),
    "sparse embedding": lambda: nn.Embedding(5, 4, padding_idx=1, sparse=True),
    "bag": lambda: nn.EmbeddingBag(5, 4),
    "qat embedding": lambda: qat.Embedding(5, 4, qconfig=EIGHT_BITS),
    "qat bag": lambda: qat.EmbeddingBag(5, 4, qconfig=EIGHT_BITS),
}
NORMS = ["batch norm", "relu", "residual"]


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def pair_and_input(name, device="cpu"):
    model, patched = with_patched(MODELS[name]().to(device))
    if isinstance(model, nn.Embedding | nn.EmbeddingBag):
        return model, patched, torch.tensor([[0, 2, 2], [4, 1, 3]], device=device)
    return model, patched, torch.randn(SHAPE, device=device, requires_grad=True)


def gradients(total, model, x, **options):
    leaves = [*model.parameters(), *[x] * x.requires_grad]
    return [each.to_dense() for each in torch.autograd.grad(total, leaves, materialize_grads=True, **options)]


def step(model, x):
    return gradients(model(x).sin().sum(), model, x)


def check_on_kernels(work, model, patched, x, by_torch=0):
    expected = work(model, x)
    prebuild(lambda: work(copy.deepcopy(patched), x), x.device.type)
    found, served = served_by(lambda: work(patched, x))
    assert (served.pop("torch", 0), served.keys()) == (by_torch, {"default"})
    assert_close(found, expected)


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [Functions, Operators])
@pytest.mark.parametrize("name", MODELS)
def test_a_mode_sees_the_same_calls(name, kind):
    model, patched, x = pair_and_input(name)
    with kind() as theirs:
        expected = step(model, x)
    with kind() as ours:
        found, served = served_by(lambda: step(patched, x))
    assert (ours.seen, served) == (theirs.seen, {"torch": 1})
    assert_close((found, patched.state_dict()), (expected, model.state_dict()))


def test_a_function_mode_is_compiled_with_the_layer():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            return out * 2 if function is nn.functional.linear else out

    model, patched, x = pair_and_input("linear")
    expected = model(x) * 2
    torch.compiler.reset()
    with Doubling():
        found = torch.compile(lambda x: patched(x), backend="aot_eager", fullgraph=True)(x)
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["linear", "convolution"])
def test_flops_are_counted_in_the_backward_pass_of_a_kernel(name, device):
    model, patched, x = pair_and_input(name, device)
    counts = []
    for each, served in ((model, {}), (patched, {"default": 1})):
        out, sources = served_by(lambda: each(x))  # noqa: B023
        with autotune.configure(allow_torch=True), FlopCounterMode(display=False) as counter:
            out.sum().backward()
        assert sources == served
        counts.append(counter.get_total_flops())
    assert counts[1] == counts[0] > 0


@pytest.mark.parametrize("kind", [Functions, Operators])
def test_a_mode_sees_through_an_op_if_torch_may_serve(kind):
    x = torch.randn(4, 4)
    with autotune.configure(allow_torch=True), kind() as mode:
        source = autotune.explain(autotune.ops.mm, x, x).source
        out, served = served_by(lambda: autotune.ops.mm(x, x))
    assert (source, served) == ("torch", {"torch": 1})
    assert {torch.mm, torch.ops.aten.mm.default} & set(mode.seen)
    assert_close(out, x @ x)


@pytest.mark.parametrize("name", MODELS)
def test_a_default_device_keeps_the_kernels(name, device):
    def work(model, x):
        with torch.device(device):
            return step(model, x)

    check_on_kernels(work, *pair_and_input(name, device))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("forward", "backward"),
    [(Functions, Functions), (Operators, nullcontext), (nullcontext, Operators), (Operators, Operators)],
)
@pytest.mark.parametrize("on_miss", ["default", "torch"])
def test_a_checkpoint_with_a_mode_around_either_pass(name, forward, backward, on_miss):
    model, patched, x = pair_and_input(name)
    results = []
    for each in (model, patched):
        with autotune.configure(allow_torch=True, on_miss=on_miss):
            with forward():
                total = checkpoint(lambda x: each(x).mul_(2).sin(), x, use_reentrant=False).sum()  # noqa: B023
            with backward():
                results.append((gradients(total, each, x), each.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize("allow_torch", [True, False])
def test_selective_checkpointing(allow_torch):
    def work(model, x):
        asked = []

        def policy(context, function, *args, **kwargs):
            asked.append(function)
            is_costly = function in (torch.ops.aten.addmm.default, torch.ops.aten.convolution.default)
            return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE

        contexts = partial(create_selective_checkpoint_contexts, policy)
        total = checkpoint(lambda x: model(x).sin(), x, use_reentrant=False, context_fn=contexts).sum()
        return gradients(total, model, x), {torch.ops.aten.addmm.default, torch.ops.aten.convolution.default} <= {
            *asked
        }

    model, patched = with_patched(nn.Sequential(*(MODELS[name]() for name in ("convolution", "relu", "linear"))))
    x = torch.randn(SHAPE, requires_grad=True)
    with autotune.configure(allow_torch=allow_torch):
        found, saw_torch = work(patched, x)
    assert saw_torch == allow_torch
    assert_close(found, work(model, x)[0])


@pytest.mark.parametrize(
    ("name", "training"),
    [(name, True) for name in MODELS if "bag" not in name]
    + [(name, False) for name in NORMS],  # PyTorch's bags have none
)
def test_a_gradient_penalty(name, training, device):
    def work(model, x):
        first = gradients(model.train(training)(x).tanh().mean(), model, x, create_graph=True)
        return first, gradients(sum(each.square().sum() for each in first) * 100, model, x)

    check_on_kernels(work, *pair_and_input(name, device), by_torch=name in NORMS)


def test_a_gradient_penalty_on_rows_that_are_clamped():
    def work(model, x):
        model(x)
        with torch.no_grad():
            model.apply(disable_observer).weight.mul_(2)
        [first] = gradients(model(x).pow(3).sum(), model, x, create_graph=True)
        return first, gradients(first.square().sum(), model, x)

    check_on_kernels(work, *pair_and_input("qat embedding"))


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty_through_a_batch_norm_in_half_precision(training, device):
    model, patched, x = pair_and_input("relu", device)
    x, results = x.detach().bfloat16().requires_grad_(), []
    for each in (model, patched):
        [_, _, slope] = gradients(each.train(training)(x).float().tanh().sum(), each, x, create_graph=True)
        results.append(gradients(slope.float().square().mean(), each, x))
    assert_close(*results, rtol=5e-2, atol=2e-2)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("first_by", ["kernel", "torch", "mode"])
@pytest.mark.parametrize("training", [False, True])
def test_a_batch_norm_trains_before_an_earlier_calls_backward_pass(name, first_by, training, device):
    def work(model, x):
        by_torch = partial(autotune.configure, on_miss="torch", allow_torch=True)
        with {"kernel": nullcontext, "torch": by_torch, "mode": Functions}[first_by]():
            total = model.train(training)(x).sin().sum()
        model.train()(x * 3 + 5)
        return gradients(total, model, x)

    model, patched, x = pair_and_input(name, device)
    found, served = served_by(lambda: work(patched, x))
    assert served.get("torch", 0) == (first_by != "kernel")
    assert_close(found, work(model, x))


@pytest.mark.parametrize("name", [*NORMS, "convolution", "embedding", "bag", "qat embedding", "qat bag"])
def test_a_parameter_that_the_gradient_does_not_need_is_updated_before_it(name, device):
    def work(model, x):
        total = model(x).sin().sum()
        with torch.no_grad():
            [*model.parameters()][-1].add_(1)
        return gradients(total, model, x)

    check_on_kernels(work, *pair_and_input(name, device))


@pytest.mark.parametrize("frozen", ["input", "weight"])
def test_a_linear_layer_saves_an_operand_only_for_the_others_gradient(frozen, device):
    def work(model, x):
        x = x.detach().clone().requires_grad_(frozen != "input")
        model.weight.requires_grad_(frozen != "weight")
        total, needed = model(x).sin().sum(), x if frozen == "weight" else model.weight
        with torch.no_grad():
            needed.add_(1)
        return torch.autograd.grad(total, [needed, model.bias])

    check_on_kernels(work, *pair_and_input("linear", device))


@pytest.mark.parametrize("name", ["bag", "qat bag"])
def test_a_table_that_the_gradient_needs_must_not_be_updated(name):
    _, patched, x = pair_and_input(name)
    patched.mode = "sum"
    total = patched(x, None, torch.ones(x.shape, requires_grad=True)).sum()
    with torch.no_grad():
        patched.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("name", ["linear", "embedding", "batch norm"])
def test_torch_func_around_a_layer_whose_tensors_are_not_transformed(name):
    model, patched, x = pair_and_input(name)
    results = []
    for each in (model.eval(), patched.eval()):
        with autotune.configure(allow_torch=True):
            out = torch.func.vmap(lambda scale: each(x) * scale)(torch.arange(3.0))  # noqa: B023
        results.append((out, gradients(out.sum(), each, x)))
    assert_close(*results)
