"""`addmm`, `mm` and `linear` beside PyTorch's: semantics, errors and the layer."""

import pytest
import torch
from calls.matmul import call_of
from conformance import check_all
from helpers import entries, served_by, workload_of, write_manifest
from torch.testing import assert_close

import autotune
from autotune import ops


def test_edge_cases_of_each_argument(device):
    def tensor(*shape):
        return torch.randn(shape, device=device)

    left, right = tensor(5, 3), tensor(3, 4)
    calls = [
        call_of("addmm", tensor(1, 1), tensor(1, 1), tensor(1, 1)),
        call_of("addmm", tensor(5, 4) * torch.nan, left, right, beta=0, alpha=2),
        call_of("addmm", tensor(5, 4) * torch.nan, left, right, beta=1e-30),
        call_of("addmm", tensor(10)[::2, None].expand(5, 4), tensor(1).expand(5, 3), right),
        call_of("linear", tensor(3), tensor(3), None),
        call_of("linear", tensor(2, 5, 3).transpose(0, 1), tensor(4, 3), tensor(2, 4)),
    ]
    check_all(calls, device)


def test_empty_tensors_give_pytorchs_results_and_gradients(device):
    def tensor(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    calls = [call_of("mm", tensor(m, k), tensor(k, n)) for m, k, n in ((0, 3, 4), (5, 0, 4), (5, 3, 0))]
    calls += [
        call_of("addmm", tensor(4), tensor(0, 3), tensor(3, 4)),
        call_of("linear", tensor(2, 0, 3), tensor(4, 3), tensor(4)),
    ]
    for call in calls:
        call.check()
    addend, left, right = tensor(1, 1).detach(), tensor(1, 0), tensor(0, 1).detach()
    result = ops.addmm(addend, left, right, beta=2)
    assert_close(result, 2 * addend)
    assert torch.autograd.grad(result, left)[0].shape == (1, 0)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mm", [(2, 3), (4, 5)]),
        ("mm", [(2, 0), (4, 5)]),
        ("mm", [(3,), (3, 5)]),
        ("addmm", [(5,), (2, 3), (1, 3, 5)]),
        ("addmm", [(3, 5), (2, 3), (3, 5)]),
        ("addmm", [(1, 2, 5), (2, 3), (3, 5)]),
        ("linear", [(2, 3), (3, 5)]),
        ("linear", [(), (3, 1)]),
        ("linear", [(2, 3), (5, 3), (4,)]),
    ],
)
def test_shapes_that_pytorch_rejects_are_rejected(name, shapes):
    tensors = [torch.zeros(shape) for shape in shapes]
    with pytest.raises(RuntimeError):
        getattr(ops, name).definition.reference(*tensors)
    with pytest.raises(autotune.ArgumentError):
        getattr(ops, name)(*tensors)


def test_dtypes_must_agree_and_others_are_left_to_pytorch():
    x = torch.randn(3, 3)
    with pytest.raises(autotune.ArgumentError, match="same dtype"):
        ops.addmm(x.half(), x, x)
    with pytest.raises(autotune.UnsupportedError):
        ops.mm(x.double(), x.double())
    with autotune.configure(allow_torch=True):
        for each in (x.double(), (9 * x).long()):
            result, served = served_by(lambda each=each: ops.addmm(each, each, each, alpha=2))
            assert served == {"torch": 1}
            assert torch.equal(result, torch.addmm(each, each, each, alpha=2))


def test_out_and_the_op_class():
    a, b, out = torch.randn(3, 3), torch.randn(3, 3), torch.empty(0)
    assert ops.mm(a, b.t(), out=out) is out
    assert_close(
        [out, ops.GemmFwdOp()(a, b), ops.GemmFwdOp(trans_a=True, trans_b=False)(a.t(), b.t())], [a @ b.t()] * 3
    )


def test_tileops_rows_are_the_workloads_of_its_op_class(tmp_path):
    rows = [{"m": 2, "n": 3, "k": 4}, {"m": 2, "n": 3, "k": 4, "trans_a": True, "trans_b": False}]
    found = [entry.workload for entry in entries(write_manifest(tmp_path, "GemmFwdOp", *rows))]
    operands = [(torch.empty(2, 4), torch.empty(3, 4).t()), (torch.empty(4, 2).t(), torch.empty(4, 3))]
    assert found == [workload_of(ops.mm, *pair) for pair in operands]
    with pytest.raises(autotune.ManifestError, match="m, n and k"):
        entries(write_manifest(tmp_path, "GemmFwdOp", {"m": 2, "n": 3}))


def test_a_broadcast_addend_is_counted_once():
    workload = workload_of(ops.addmm, torch.empty(5).expand(2, 5), torch.empty(2, 3), torch.empty(3, 5))
    assert ops.addmm.definition.traffic(workload)[:2] == (4 * (5 + 6 + 15 + 10), 2 * 30 + 10)


def test_a_patched_layer_trains_under_autocast_and_compiled(device):
    plain, x = torch.nn.Linear(6, 4, device=device), torch.randn(2, 5, 6, device=device)
    tuned = autotune.patch(torch.nn.Linear(6, 4, device=device))
    tuned.load_state_dict(plain.state_dict())
    assert type(tuned) is autotune.nn.Linear

    def step(layer):
        with torch.autocast(device, torch.bfloat16):
            y = layer(x).relu_()
        return y, *torch.autograd.grad(y.sum(), list(layer.parameters()))

    for layer in (tuned, torch.compile(tuned, fullgraph=True, backend="aot_eager")):
        results, served = served_by(lambda layer=layer: step(layer))
        assert served == {"default": 3}  # the product, and the gradients of the weight and the bias
        assert_close(results, step(plain), rtol=2e-2, atol=2e-2)
        assert results[1].is_contiguous()


@pytest.mark.filterwarnings("ignore:.*(deprecated|prototype)")
def test_a_patched_layer_leaves_to_pytorch_what_kernels_cannot_see():
    model, x = autotune.patch(torch.nn.Sequential(torch.nn.Linear(6, 4))), torch.randn(5, 6)
    expected = x @ model[0].weight.t() + model[0].bias
    for run in (torch.jit.script(model), lambda x: model(torch.nested.nested_tensor([x]))[0]):
        result, served = served_by(lambda run=run: run(x))
        assert served == {}
        assert_close(result, expected)
    assert [node.op for node in torch.fx.symbolic_trace(model).graph.nodes] == ["placeholder", "call_module", "output"]
