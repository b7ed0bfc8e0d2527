"""A fused model is still an ordinary one."""

import copy
import cProfile
import inspect

import pytest
import torch
from helpers import python, served_by
from patch_models import SHAPE, ResNet, check_same, fused_calls, net, with_patched
from torch import nn

import autotune

ALL = {"relu": 5, "add": 2}
GAIN = 2


@pytest.mark.parametrize("fuse", [False, True])
def test_training_on_kernels_follows_the_unpatched_model(device, fuse, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, patched = with_patched(ResNet().to(device), fuse=False, only=nn.BatchNorm2d)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, patched)]
    autotune.patch(patched, fuse=fuse, only=nn.BatchNorm2d)

    def step(each, optimizer, x):
        optimizer.zero_grad()
        each(x).square().mean().backward()
        optimizer.step()

    for x in torch.randn(3, *SHAPE, device=device):
        step(model, optimizers[0], x)
        (_, calls), sources = served_by(lambda: fused_calls(lambda: step(patched, optimizers[1], x)))  # noqa: B023
        assert (calls, sources) == (ALL if fuse else {}, {"default": 16})
    torch.testing.assert_close(patched.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("without_builds")
def test_the_class_looks_the_same():
    model, patched = with_patched(ResNet())
    assert autotune.patch(patched, fuse=True, verbose=False) is patched
    assert isinstance(patched, ResNet)
    assert repr(patched) == repr(model)
    assert vars(patched).keys() == vars(model).keys()
    assert inspect.signature(patched.forward) == inspect.signature(model.forward)
    assert check_same(model, patched) == ALL


@pytest.mark.usefixtures("without_builds")
@pytest.mark.parametrize("path", ["", "bn1", "relu", "layers", "layers.0.0", "layers.0.0.bn3", "layers.0.1.relu"])
@pytest.mark.parametrize("before", [False, True])
def test_hooks_see_what_they_would_have_seen(path, before):
    model, patched = with_patched(ResNet(), fuse=not before)
    seen, handles = {model: [], patched: []}, []
    for each, values in seen.items():
        module = each.get_submodule(path)
        handles.append(module.register_forward_pre_hook(lambda _, args, to=values: to.append(args[0].clone())))
        handles.append(module.register_forward_hook(lambda _, __, out, to=values: to.append(out.clone())))
    if before:
        autotune.patch(patched, fuse=True, verbose=False)
    assert check_same(model, patched)  # the rest is still fused
    assert seen[patched]
    torch.testing.assert_close(seen[patched], seen[model], rtol=1e-4, atol=1e-4)
    for handle in handles:
        handle.remove()
    assert check_same(model, patched) == ALL


@pytest.mark.usefixtures("without_builds")
def test_backward_hooks_and_global_hooks():
    model, patched = with_patched(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    x, gradients, called = torch.randn(SHAPE, requires_grad=True), [], []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        patched(x)
    assert called == [*patched, patched]
    for each in (model, patched):
        each[0].register_full_backward_hook(lambda _, __, of_output: gradients.append(of_output))
        each(x).sum().backward()
    torch.testing.assert_close(gradients[1], gradients[0])


@pytest.mark.usefixtures("without_builds")
def test_a_copy_runs_on_its_own_layers():
    model, patched = with_patched(ResNet())
    assert check_same(model, copy.deepcopy(patched)) == ALL
    assert patched.bn1.num_batches_tracked == 0
    shallow = copy.copy(patched)
    shallow._modules = {**patched._modules, "fc": nn.Identity()}  # as DataParallel's replicas do
    assert shallow(torch.randn(SHAPE)).shape == (2, 4)


@pytest.mark.usefixtures("without_builds")
@pytest.mark.filterwarnings("error")
def test_a_block_with_nothing_to_fuse_saves_the_calls_of_its_modules():
    def forward(self, x, step=0):
        return self.out(self.relu(self.conv(x))) + step

    def module_calls(model):
        profile = cProfile.Profile()
        profile.runcall(model, torch.ones(SHAPE))
        return sum(each.callcount for each in profile.getstats() if each.code is nn.Module._call_impl.__code__)

    model, patched = with_patched(net(forward, out=nn.Linear(6, 2), bn=None, bn2=None))
    assert (module_calls(model), module_calls(patched)) == (4, 1)
    with patched.relu.register_forward_hook(lambda *_: None):
        assert module_calls(patched) == 4
    for step in range(20):  # more settings than it keeps traces for
        check_same(model, patched, torch.ones(SHAPE), step)
    assert module_calls(patched) == 4


def test_unpickling_in_a_new_process_which_needs_no_tuner(tmp_path):
    model, patched = with_patched(ResNet())
    torch.save((model, patched), tmp_path / "models.pt")
    code = """
        import json, sys, torch
        model, patched = torch.load(sys.argv[1], weights_only=False)
        from patch_models import check_same
        print(json.dumps([check_same(model, patched), sorted({"tilelang", "optuna"} & set(sys.modules))]))
    """
    assert python(code, tmp_path / "models.pt", AUTOTUNE_ON_MISS="torch", AUTOTUNE_ALLOW_TORCH="1") == [ALL, []]


@pytest.mark.usefixtures("without_builds")
def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, patched = with_patched(ResNet(), fuse=False)
        wrapped = autotune.patch(nn.parallel.DistributedDataParallel(patched), fuse=True, verbose=False)
        x = torch.randn(SHAPE)
        assert fused_calls(lambda: wrapped(x).sum().backward())[1] == ALL
        model(x).sum().backward()
        torch.testing.assert_close(patched.conv1.weight.grad, model.conv1.weight.grad, rtol=1e-3, atol=1e-4)
    finally:
        torch.distributed.destroy_process_group()


def doubled(self, x):
    return 2 * x


@pytest.mark.parametrize(
    ("owner", "method", "replacement"),
    [
        ("bn", "forward", lambda x: x - 1),
        ("conv", "_conv_forward", lambda x, weight, bias: x - 1),
        ("", "finish", lambda x: x - 1),
    ],
)
def test_a_compiled_model_notices_a_method_that_one_module_is_given_later(owner, method, replacement):
    class Block(nn.Module):
        finish = doubled

        def __init__(self):
            super().__init__()
            self.conv, self.bn = nn.Conv2d(SHAPE[1], SHAPE[1], 1), nn.BatchNorm2d(SHAPE[1])

        def forward(self, x):
            return self.finish(self.bn(self.conv(x)).relu())

    model, patched = with_patched(Block(), fuse=True)
    compiled, x = torch.compile(patched, backend="eager", fullgraph=True), torch.randn(SHAPE)
    with autotune.configure(on_miss="torch", allow_torch=True):
        compiled(x)
        for each in (model, patched):
            setattr(each.get_submodule(owner), method, replacement)
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("way", ["traced", "compiled", "untraceable"])
def test_a_later_change_to_a_forwards_defaults_is_followed(way):
    def forward(self, x, scale=2, sizes=(1, 2), after=torch.sin, *, shift=0):
        return after(self.relu(self.bn(x)) * scale + shift) * sizes[1]

    def untraceable(self, x, scale=2, sizes=(1, 2), after=torch.sin, *, shift=0):
        with torch.no_grad():
            return after(torch.mm(x[0, 0], x[0, 0].t()) * scale + shift) * sizes[1]

    own = untraceable if way == "untraceable" else forward
    model, patched = with_patched(net(own), fuse=True)
    torch.compiler.reset()
    run = torch.compile(patched, backend="eager", fullgraph=True) if way == "compiled" else patched
    x = torch.randn(SHAPE)
    with autotune.configure(on_miss="torch", allow_torch=True):
        for change in [
            lambda: None,
            lambda: setattr(own, "__defaults__", (3, (1, 2), torch.sin)),
            lambda: setattr(own, "__defaults__", (2, (1, 3), torch.sin)),
            lambda: setattr(own, "__defaults__", (2, (1, 2), torch.cos)),
            lambda: own.__kwdefaults__.update(shift=2),
            lambda: setattr(own, "__kwdefaults__", {"shift": 1}),
        ]:
            change()
            torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compile_first", [False, True])
def test_compiling_the_whole_graph(device, compile_first):
    shift, graphs = 1.0, []

    def forward(self, x):
        out = self.relu(self.bn(self.resnet.layers(x))) * GAIN + shift
        return out * self.scales[0] if self.training and not hasattr(self, "absent") else out

    def backend(graph, _):
        graphs.append(sum("batch_norm_relu" in str(node.target) for node in graph.graph.nodes))
        return graph

    model = net(forward, resnet=ResNet((1,)), scales=[3]).to(device)
    _, patched = with_patched(model, fuse=not compile_first, only=nn.BatchNorm2d)
    compiled = torch.compile(patched if compile_first else copy.deepcopy(patched), backend=backend, fullgraph=True)
    if compile_first:
        autotune.patch(compiled, fuse=True, only=nn.BatchNorm2d, verbose=False)
    x = torch.randn(SHAPE, device=device)
    for training in (True, False):
        torch.testing.assert_close(compiled.train(training)(x), model.train(training)(x), rtol=1e-3, atol=1e-3)
    assert graphs == [4, 4]
    shift = 2.0
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("with_operators")
def test_compiling_a_sequential():
    model, patched = with_patched(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    graphs = []
    compiled = torch.compile(patched, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    x = torch.randn(SHAPE)
    torch.testing.assert_close(compiled(x), model(x))
    assert ["batch_norm_relu" in code for code in graphs] == [True]
