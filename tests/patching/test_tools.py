"""Tools that transform a model give the same result whether it was patched or not."""

import abc
import copy
import pickle

import pytest
import torch
from helpers import python
from patch_models import SHAPE, ResNet, net, with_patched
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.fx.experimental import optimization
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import autotune

pytestmark = [
    pytest.mark.usefixtures("without_builds"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"),
]
X = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
INDICES = torch.tensor([[0, 2], [3, 1]])


def chain():
    features = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)
    return nn.Sequential(
        quantization.QuantStub(), *features, nn.Flatten(), nn.Linear(72, 3), quantization.DeQuantStub()
    )


def static(model, between=lambda model: model):
    model = quantization.fuse_modules(model.eval(), [["1", "2", "3"], ["4", "5"]])
    model.qconfig = quantization.get_default_qconfig()
    model = between(quantization.prepare(model))
    model(X)
    return quantization.convert(model)


def aware(model):
    model = quantization.fuse_modules_qat(model, ["1", "2", "3"])
    model.qconfig = quantization.get_default_qat_qconfig()
    model = quantization.prepare_qat(model)
    model(X)
    return quantization.convert(model.eval())


def by_graph(model, prepare, mapping):
    model = prepare(model, mapping(), (X,))
    model(X)
    return quantize_fx.convert_fx(model.eval())


TOOLS = {
    "dynamic": lambda model: quantization.quantize_dynamic(model, {nn.Linear}),
    "static": static,
    "aware": aware,
    "fx": lambda model: by_graph(model.eval(), quantize_fx.prepare_fx, quantization.get_default_qconfig_mapping),
    "fx aware": lambda model: by_graph(model, quantize_fx.prepare_qat_fx, quantization.get_default_qat_qconfig_mapping),
    "folding": lambda model: optimization.fuse(model.eval()),
}


def assert_same_models(found, expected, input):
    assert [type(each).__qualname__ for each in found.modules()] == [
        type(each).__qualname__ for each in expected.modules()
    ]
    assert_close(found(input), expected(input), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_that_go_by_exact_types(tool, fuse):
    model, patched = with_patched(chain(), fuse)
    names, expected = repr(model), TOOLS[tool](model)
    assert repr(expected) != names
    found = TOOLS[tool](patched)
    assert_same_models(found, expected, X)
    assert repr(found) == repr(expected)


def test_a_model_is_patched_between_prepare_and_convert():
    model = chain()
    found = static(copy.deepcopy(model), lambda model: autotune.patch(model, fuse=True, verbose=False))
    assert_same_models(found, static(model), X)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_patched_embeddings_are_prepared_and_converted(kind):
    def quantized(model, between=lambda model: model):
        model[0].qconfig = quantization.default_embedding_qat_qconfig
        model = between(quantization.prepare_qat(model, quantization.get_embedding_qat_module_mappings()))
        model(INDICES)
        return quantization.convert(model, quantization.get_embedding_static_quant_module_mappings())

    model, patched = with_patched(nn.Sequential(kind(4, 8)))
    assert_same_models(quantized(patched, autotune.patch), quantized(model), INDICES)


def test_a_conversion_leaves_its_source_patched():
    layer = autotune.nn.Conv2d(2, 2, 1)
    layer.qconfig = quantization.get_default_qat_qconfig()
    assert torch.ao.nn.qat.Conv2d.from_float(layer).weight is layer.weight
    assert type(layer) is autotune.nn.Conv2d


def test_a_layer_that_is_only_unpickled_is_converted(tmp_path):
    torch.save(autotune.patch(nn.Conv2d(2, 2, 1)), tmp_path / "layer.pt")
    code = """
        import json, sys, torch
        layer = torch.load(sys.argv[1], weights_only=False)
        layer.qconfig = torch.ao.quantization.get_default_qat_qconfig()
        print(json.dumps([type(layer).__module__, torch.ao.nn.qat.Conv2d.from_float(layer).weight is layer.weight]))
    """
    assert python(code, tmp_path / "layer.pt") == ["autotune_kernels.convolution.layers", True]


def test_classes_equal_those_that_they_replace_and_no_others():
    class Own(autotune.nn.Linear, abc.ABC):
        pass

    model, patched = with_patched(ResNet())
    table = {type(module): name for name, module in model.named_modules()}
    assert [table[type(each)] for each in patched.modules()] == [table[type(each)] for each in model.modules()]
    assert len({Own, autotune.nn.Linear, autotune.nn.Conv2d, nn.Linear}) == 3
    assert isinstance(patched.fc, autotune.nn.Linear)
    assert not isinstance(model.fc, autotune.nn.Linear)
    assert pickle.loads(pickle.dumps(autotune.nn.Linear)) is autotune.nn.Linear


def test_a_class_with_a_metaclass_of_its_own_is_patched():
    kind = type("Registered", (type,), {})("Dense", (nn.Linear,), {})
    layer = autotune.patch(kind(2, 2))
    assert isinstance(layer, autotune.nn.Linear)
    assert type(layer) in {kind}


class ThroughEverything(torch.fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, nn.BatchNorm2d)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.fx.symbolic_trace(model).graph,
        lambda model: ThroughEverything().trace(model),
        lambda model: make_fx(model)(X).graph,
        lambda model: torch.export.export(model, (X,)).graph,
        lambda model: torch.export.export(model, (X,), strict=True).graph,
    ],
    ids=["fx", "no leaves", "make_fx", "export", "strict export"],
)
def test_a_traced_graph_has_the_same_calls(trace, fuse):
    def forward(self, x):
        return self.resnet(x + self.block(self.table) + self.conv(self.table))

    block = nn.Sequential(nn.BatchNorm2d(4, affine=False), nn.ReLU())
    graphs = map(trace, with_patched(net(forward, resnet=ResNet((1,)), block=block, table=nn.Buffer(X)), fuse))
    expected, found = ([node.target for node in graph.nodes if node.op.startswith("call")] for graph in graphs)
    assert found == expected


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    def forward(self, x):
        return autotune.ops.sigmoid(self.resnet(x)) + self.embedding(x[:, 0, 0, 0].gt(0).long())

    model, patched = with_patched(net(forward, resnet=ResNet((1,)), embedding=nn.Embedding(2, 3)).eval())
    torch.onnx.export(patched, (X,), path := str(tmp_path / "m.onnx"), input_names=["x"], dynamo=dynamo, verbose=False)
    [found] = ReferenceEvaluator(path).run(None, {"x": -X.numpy()})
    assert_close(torch.tensor(found), model(-X), rtol=1e-3, atol=1e-3)


def compiled_with_graphs(function):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, fullgraph=True), graphs


@pytest.mark.usefixtures("with_operators")
@pytest.mark.parametrize("ambient", [torch.enable_grad, lambda: torch.device("cpu")], ids=["plain", "device"])
def test_a_compiled_model_calls_the_ops(ambient):
    def forward(self, x):
        return self.resnet(x) + self.embedding(INDICES)[0] + self.bag(INDICES)

    layers = {"resnet": ResNet((1,)), "embedding": nn.Embedding(4, 3), "bag": nn.EmbeddingBag(4, 3)}
    model, patched = with_patched(net(forward, **layers))
    compiled, graphs = compiled_with_graphs(patched)
    with ambient():
        assert_close(compiled(X), model(X), rtol=1e-4, atol=1e-4)
    for name in ("conv2d", "batch_norm_training", "batch_norm_relu_training", "linear", "embedding", "embedding_bag"):
        assert f"torch.ops.autotune.{name}." in graphs[0]


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_torch_func_inside_a_compiled_function(transform):
    def result(model):
        if transform == "grad":
            return torch.func.grad(lambda x: model(x).sin().sum())(X)
        return (
            torch.func.vmap(lambda x: model(x))(X[None]) if transform == "vmap" else torch.func.jvp(model, (X,), (X,))
        )

    norm = nn.Identity() if transform == "jvp" else nn.BatchNorm2d(4)  # PyTorch cannot compile that of its own
    model, patched = with_patched(nn.Sequential(nn.Conv2d(4, 4, 1), norm, nn.ReLU(), nn.Linear(6, 2)).eval())
    assert_close(compiled_with_graphs(result)[0](patched), result(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "input"),
    [(nn.Linear(6, 4), X), (nn.Embedding(4, 4), INDICES), (nn.Sequential(nn.Linear(6, 4), nn.ReLU()), X[0, 0])],
    ids=["linear", "embedding", "sequential"],
)
def test_distributed_tensors_are_compiled(layer, input, tmp_path):
    from torch.distributed import tensor

    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh, results = tensor.init_device_mesh("cpu", (1,)), []
        for each in with_patched(copy.deepcopy(layer)):
            out = compiled_with_graphs(tensor.distribute_module(each, mesh))[0](tensor.distribute_tensor(input, mesh))
            out.to_local().square().sum().backward()
            results.append([out.to_local(), *(parameter.grad.to_local() for parameter in each.parameters())])
        assert_close(*results)
    finally:
        torch.distributed.destroy_process_group()


def test_a_scripted_child_is_left_alone_and_its_neighbours_are_patched():
    model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)), nn.BatchNorm1d(2), nn.ReLU())
    x = torch.randn(4, 2)
    expected = model(x)
    autotune.patch(model, fuse=True, verbose=False)
    assert isinstance(model[1], autotune.nn.BatchNorm1d)
    with autotune.configure(on_miss="torch", allow_torch=True):
        torch.testing.assert_close(model(x), expected)
