"""What torch.compile's graphs hold: our operators where a kernel gains, and otherwise PyTorch's own ops."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import H100, served_by, workload_of
from product_op import product
from stored_winners import store_winner
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from toy_ops import row_sums, scaled_sine

import autotune
from autotune import ops
from autotune.core.device import choose
from autotune.runtime import compiling, dispatch, settings
from autotune.runtime.selection import backward_calls


@pytest.fixture(autouse=True)
def default_settings(cache):
    torch.compiler.reset()
    with autotune.configure(allow_torch=True):
        yield


class Graphs:
    """A back end that keeps Dynamo's graphs and AOTAutograd's, and runs those as they are."""

    def __init__(self):
        self.dynamo, self.traced = [], []

    def __call__(self, graph, inputs):
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        def keep(traced, _):
            self.traced.append(traced.graph)
            return make_boxed_func(traced)

        self.dynamo.append(tuple(each.code for each in graph.modules()))
        return aot_autograd(fw_compiler=keep)(graph, inputs)

    def compile(self, function, **options):
        return torch.compile(function, backend=self, fullgraph=True, **options)

    def operators(self):
        """Ours, for each graph that AOTAutograd has made."""
        return [
            [name for node in graph.nodes for name in map(str, (node.target, *node.args[:1])) if "autotune" in name]
            for graph in self.traced
        ]

    def computations(self):
        """Each value of each graph, as the calls that lead to it. Names and the order of lines do not count."""
        found = []
        for graph in self.traced:
            values = {}
            for node in graph.nodes:
                if node.op == "placeholder":
                    values[node] = hash(str(node.meta["val"]))
                elif node.target is torch.ops.aten.detach.default:
                    values[node] = values[node.args[0]]
                elif node.op != "output":
                    values[node] = hash(str([node.target, torch.fx.map_arg((node.args, node.kwargs), values.get)]))
            found.append(set(values.values()))
        return found


def win(cache, function, *arguments, needs=(), **times):
    """Stores a winner for the call or, with `needs`, for each op of its backward pass."""
    op, workload, device = function.definition, workload_of(function, *arguments), choose("cpu")
    calls = backward_calls(op, replace(workload, requires_grad=frozenset(needs))) if needs else [(op, workload)]
    for op, workload in calls:
        entry = SimpleNamespace(op=op, workload=workload)
        store_winner(cache, entry, device, op.default_config(workload, device), **times)
    dispatch.forget_plans()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.conv, self.norm, self.shortcut = nn.Conv2d(4, 6, 1, bias=False), nn.BatchNorm2d(6), nn.Conv2d(4, 6, 1)
        self.head, self.table = nn.Linear(6, 7), nn.Embedding(9, 7)

    def forward(self, x, indices):
        x = self.stem(x)
        out = self.norm(self.conv(x))
        out += self.shortcut(x)
        return self.head(F.relu(out).mean((2, 3))) + self.table(indices)


@pytest.mark.parametrize(("fuse", "lowered", "dynamic"), [(False, False, True), (True, True, False)])
def test_where_torch_serves_every_layer_the_graphs_are_the_unpatched_models(fuse, lowered, dynamic, cache):
    plain, inputs, found = Block(), (torch.randn(2, 3, 5, 5), torch.tensor([1, 8])), []
    for model in (autotune.patch(copy.deepcopy(plain), fuse=fuse, verbose=False), plain):
        torch.compiler.reset()
        graphs = Graphs()
        with torch.autocast("cpu", enabled=lowered):
            out = graphs.compile(model, dynamic=dynamic)(*map(torch.clone, inputs))
        out.sum().backward()
        found.append((graphs.computations(), [out, *model.buffers(), *(each.grad for each in model.parameters())]))
    assert len(found[0][0]) == 2
    assert found[0][0] == found[1][0]
    assert_close(found[0][1], found[1][1], rtol=0, atol=0)
    assert not list(cache.glob("binaries/*"))


def test_a_graph_follows_the_settings_and_new_winners_and_is_compiled_again_for_nothing_else(cache):
    x, graphs = torch.randn(8, 16), Graphs()
    compiled = graphs.compile(lambda x: scaled_sine(x))

    def served():
        out, sources = served_by(lambda: compiled(x))
        assert_close(out, 2 * x.sin())
        assert [autotune.explain(torch.compile(scaled_sine), x).source] == ([*sources] or ["torch"])
        return sources, len(graphs.dynamo)

    assert served() == ({"default": 1}, 1)
    win(cache, scaled_sine, x)
    assert served() == ({"exact": 1}, 1)
    win(cache, scaled_sine, x, torch_us=1.0)
    assert served() == ({}, 2)
    with autotune.configure(allow_torch=False):
        assert served() == ({"exact": 1}, 3)
    assert served() == ({}, 3)
    assert graphs.operators() == [["autotune.scaled_sine.default"], [], ["autotune.scaled_sine.default"]]


@pytest.mark.parametrize(
    "function",
    [lambda a, b: product(a, b), lambda a, b: checkpoint(product, a, b, use_reentrant=False)],
    ids=["plain", "checkpointed"],
)
def test_the_backward_graph_gets_the_same_choice_and_dynamos_graph_shows_it(function, cache):
    a, b, graphs = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4), Graphs()
    compiled = graphs.compile(function)
    win(cache, product, a, b, torch_us=1000.0)
    for torch_us in (1000.0, 1.0):
        win(cache, product, a, b, needs=["a"], torch_us=torch_us)
        assert_close(*(torch.autograd.grad(each.sum(), a) for each in (compiled(a, b), a @ b)))
    ours = ["autotune.product.default"]
    assert graphs.operators() == [ours, ours, ours, []]
    assert len(set(graphs.dynamo)) == 2  # which is the key of AOTAutograd's cache


def test_a_residual_blocks_relu_is_gated_by_the_compiler_and_its_plain_backward_op_is_in_the_key(cache):
    x, residual, gradient = (torch.randn(4, 8, 6, 6, requires_grad=True) for _ in range(3))
    graphs, weight, bias = Graphs(), *torch.randn(2, 8)
    arguments = x, None, None, weight, bias, True, 0.1, 1e-5
    compiled = graphs.compile(lambda: ops.batch_norm_relu(*arguments, residual))
    win(cache, ops.batch_norm_relu, *arguments, residual, torch_us=1000.0)
    expected = torch.autograd.grad((F.batch_norm(*arguments) + residual).relu(), (x, residual), gradient)
    for torch_us in (1000.0, 1.0):
        win(cache, ops.batch_norm, *arguments, needs=["input"], torch_us=torch_us)
        assert_close(torch.autograd.grad(compiled(), (x, residual), gradient), expected)
    assert graphs.operators()[1::2] == [["autotune.batch_norm_backward.default"], []]
    assert len(set(graphs.dynamo)) == 2


def test_symbolic_sizes_stay_symbolic_and_a_users_op_keeps_its_operator():
    graphs, table, weight = Graphs(), nn.Parameter(torch.randn(9, 8), False), nn.Parameter(torch.randn(3, 8), False)

    def model(x, bags, embedding_bag=ops.embedding_bag, linear=ops.linear, sums=lambda x: row_sums(x)[0]):
        return linear(x, weight), sums(x), embedding_bag(bags, table)

    compiled = graphs.compile(model)
    with autotune.configure(on_miss="default"):
        for rows in (5, 7):
            x, bags = torch.randn(rows, 8), torch.randint(9, (rows, 2))
            for each in (x, bags):
                torch._dynamo.mark_dynamic(each, 0)  # which raises if anything fixes the size
            assert_close(compiled(x, bags), model(x, bags, F.embedding_bag, F.linear, lambda x: x.sum(1)))
    assert graphs.operators() == [["autotune.row_sums.default", "autotune.embedding_bag.default"]]


def test_a_reference_need_not_suit_dynamo_or_run_without_values(capsys):
    declare = autotune.op(*scaled_sine.definition.templates, scalars=["factor"], torch_if_compiled=True)

    @declare
    def talkative(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
        print("called")
        return x.sin() * factor

    @autotune.op(*scaled_sine.definition.templates, scalars=["factor"], outputs={"out": lambda x: x})
    def branching(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
        return x.sin() * factor if x.isfinite().all() else x

    x, graphs = torch.randn(8, 16), Graphs()
    with autotune.configure(on_miss="torch"):
        assert_close(graphs.compile(lambda x: talkative(x) + branching(x))(x), 4 * x.sin())
    assert graphs.operators() == [["autotune.branching.default"]]


def test_out_is_filled_in_a_whole_graph():
    x, out = torch.randn(8), torch.empty(8, dtype=torch.float64)
    Graphs().compile(lambda: ops.sigmoid(x, out=out))()
    assert_close(out, x.sigmoid().double())


def test_errors_are_those_of_an_eager_call():
    with autotune.configure(on_miss="error"), pytest.raises(autotune.NotTunedError):
        Graphs().compile(lambda a: ops.mm(a, a))(torch.randn(4, 4))
    with pytest.raises(Exception, match="ArgumentError"):
        Graphs().compile(lambda a: ops.mm(a, a))(torch.randn(4, 3))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_operator_whatever_would_serve_here(strict):
    class Model(nn.Module):
        def forward(self, x):
            return ops.sigmoid(x)

    assert "autotune.sigmoid" in str(torch.export.export(Model(), (torch.randn(8),), strict=strict).graph)


IMAGES = torch.empty(2, 8, 6, 6)
NORM = (IMAGES, *[torch.empty(8)] * 4, True)


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("function", "arguments", "kept_if_tuned", "kept_if_untuned"),
    [
        (ops.sigmoid, (IMAGES,), False, False),
        (ops.batch_norm, NORM, False, False),
        (ops.batch_norm_relu, NORM, True, False),
        (ops.conv2d, (IMAGES, torch.empty(8, 8, 3, 3)), True, False),
        (ops.conv2d, (IMAGES, torch.empty(8, 1, 3, 3), None, 1, 1, 1, 8), True, True),
    ],
    ids=["pointwise", "batch norm", "fused batch norm", "dense", "depthwise"],
)
def test_which_built_in_ops_stay_on_a_card(function, arguments, kept_if_tuned, kept_if_untuned, cache):
    op, workload = function.definition, workload_of(function, *arguments)
    call = compiling.Call(op, workload, H100, torch.device("cuda"), settings.current(), varies=False)
    assert (compiling.why_torch(call) is None) == kept_if_untuned
    store_winner(cache, SimpleNamespace(op=op, workload=workload), H100, op.default_config(workload, H100))
    assert (compiling.why_torch(call) is None) == kept_if_tuned


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_trains_a_model_of_our_kernels_and_its_own(mode):
    plain = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)).cuda()
    patched, x = autotune.patch(copy.deepcopy(plain), fuse=True, verbose=False), torch.randn(4, 8, 9, 9, device="cuda")
    compiled = torch.compile(patched, mode=mode, fullgraph=True)
    for step in range(4):
        patched.zero_grad(), plain.zero_grad()
        _, served = served_by(lambda: compiled(x).square().mean().backward())
        if step < 2:  # the depthwise convolution; a graph's replay counts no call
            assert set(served) == {("torch", "default")[step]}
        autotune.wait()
        plain(x).square().mean().backward()
        found = [[*model.buffers(), *(each.grad for each in model.parameters())] for model in (patched, plain)]
        assert_close(*found, rtol=1e-2, atol=1e-2)
