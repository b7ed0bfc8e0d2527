"""Ops under PyTorch's own features. The framework does this work, so users' ops are tested beside batch norm."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import python, served_by
from product_op import product
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from toy_ops import scaled_sine

import autotune
from autotune import ops
from autotune.runtime.autocast import call_with_casts

pytestmark = pytest.mark.usefixtures("call_path")

SHAPE = (4, 6, 5, 9)


def make(device, dtype=torch.float32):
    x = torch.randn(SHAPE, device=device, dtype=dtype, requires_grad=True)
    mean, variance, weight, bias = (torch.rand(SHAPE[1], device=device) + 0.5 for _ in range(4))
    return x, mean, variance, weight.requires_grad_(), bias.requires_grad_()


def step(function, x, mean, variance, weight, bias):
    y = function(x, mean, variance, weight, bias, True)
    return y, *torch.autograd.grad(y.sin().sum(), (x, weight, bias))


def assert_step_like_torch(function, tensors):
    expected = step(F.batch_norm, *copy.deepcopy(tensors))
    assert_close(step(function, *tensors), expected, rtol=1e-4, atol=1e-4)


def whole_numbers(device):
    """Their products and sums are exact in float16."""
    return [torch.randint(-3, 4, (4, 4), device=device).float().requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autocast_treats_an_op_as_it_treats_its_reference(device, compiled):
    def model(a, b, x):
        return product(a, b), product(a.half(), b), scaled_sine(x)

    torch.compiler.reset()
    a, b = whole_numbers(device)
    x = torch.randn(8, 16, device=device)
    with torch.autocast(device, torch.float16):
        outputs, served = served_by(
            lambda: (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(a, b, x)
        )
        expected = a @ b, a.half() @ b, x.sin() * 2
        assert autotune.explain(product, a, b.half()).source == "default"
    assert served == {"default": 3}
    assert_close(outputs, expected)
    assert_close(*(torch.autograd.grad((each[0] * each[0].detach()).sum(), (a, b)) for each in (outputs, expected)))


def declared(autocast, reference=product.__wrapped__, **options):
    return autotune.op(*product.definition.templates, name="declared", autocast=autocast, **options)(reference)


@pytest.mark.parametrize(("policy", "dtype"), [("keep", "float16"), ("lower", "bfloat16"), ("float32", "float32")])
def test_an_op_can_declare_what_autocast_does(policy, dtype):
    op = declared(policy)
    a, b = (each.detach().half() for each in whole_numbers("cpu"))
    missed = pytest.raises(autotune.NotTunedError, match=rf"a: {dtype}\[4, 4\], b: {dtype}")
    with torch.autocast("cpu", torch.bfloat16), autotune.configure(on_miss="error"), missed:
        op(a, b)


def test_autocast_leaves_the_tensors_that_an_op_lists_as_uncast():
    missed = pytest.raises(autotune.NotTunedError, match=r"a: bfloat16\[4, 4\], b: float32")
    with torch.autocast("cpu", torch.bfloat16), autotune.configure(on_miss="error"), missed:
        declared("lower", uncast=["b"])(*whole_numbers("cpu"))
    with pytest.raises(autotune.DefinitionError, match="uncast names 'c'"):
        declared("lower", uncast=["c"])


@pytest.mark.parametrize(
    "reference", [lambda a, b: a @ b, lambda a, b: a + b], ids=["lowered by torch", "kept by torch"]
)
def test_where_torch_serves_a_lowered_op_it_has_the_same_dtypes_and_one_count(reference):
    op = declared("lower", reference)
    a, b = whole_numbers("cpu")
    with autotune.configure(on_miss="torch", allow_torch=True):
        for dtype in (torch.bfloat16, torch.float16, torch.bfloat16, None):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                out, served = served_by(lambda: op(a, b))
            assert (out.dtype, served) == (dtype or torch.float32, {"torch": 1})
            assert_close(*(torch.autograd.grad(each.sum(), (a, b)) for each in (out, reference(a, b))))


def test_a_warm_call_under_autocast_casts_its_own_arguments_and_finds_one_plan(device):
    op = declared("lower")
    for _ in range(2):
        a, b = whole_numbers(device)
        with torch.autocast(device, torch.float16):
            assert_close(op(a.detach(), b.detach().half()), a @ b)
    assert len(op.dispatcher.plans) == 1


def test_a_warm_call_under_autocast_goes_to_torch_when_its_casts_are_wrapped():
    op, (a, b) = declared("lower"), (each.detach() for each in whole_numbers("cpu"))
    gradient = torch.func.grad(lambda scale: (scale * op(a, b).float()).sum())
    with autotune.configure(allow_torch=True), torch.autocast("cpu", torch.float16):
        assert served_by(lambda: op(a, b))[1] == {"default": 1}
        total, served = served_by(lambda: gradient(torch.ones(())))
        assert (total, served) == ((a @ b).float().sum(), {"torch": 1})


def test_a_route_sees_the_arguments_that_autocast_has_cast():
    op = declared("lower", route=lambda a: (lambda: "routed", {}) if a.dtype == torch.float16 else None)
    with torch.autocast("cpu", torch.float16):
        assert [op(*whole_numbers("cpu")) for _ in range(2)] == ["routed"] * 2


@pytest.mark.gpu
def test_a_parameter_is_cast_once_in_an_autocast_block():
    x, weight = whole_numbers("cuda")
    weight = torch.nn.Parameter(weight.detach().t())
    with torch.autocast("cuda", torch.float16):
        first, second = (call_with_casts(product.definition, lambda a, b: b, x, weight) for _ in range(2))
    assert (first.dtype, first.stride(), first.data_ptr()) == (torch.float16, (1, 4), second.data_ptr())
    assert_close(torch.autograd.grad((first + second).sum(), weight)[0], torch.full_like(weight, 2))


@pytest.mark.gpu
def test_a_plan_made_for_autocasts_stale_copy_of_a_parameter_does_not_serve_a_fresh_one():
    op, (x, weight) = declared("lower"), (each.detach() for each in whole_numbers("cuda"))
    weight = torch.nn.Parameter(weight)
    with torch.autocast("cuda", torch.float16):
        op(x, weight)
        weight.data = weight.data.t()  # autocast's copy keeps the old strides until the block ends
        op(x, weight)
    with torch.autocast("cuda", torch.float16):
        assert_close(op(x, weight), x @ weight)


def test_a_subclass_that_intercepts_ops_goes_to_torch_even_after_a_plain_call():
    from torch.testing._internal.two_tensor import TwoTensor

    class Owned(torch.nn.Parameter):
        pass

    x = torch.randn(8, 16)
    with autotune.configure(allow_torch=True):
        assert served_by(lambda: (scaled_sine(x), scaled_sine(Owned(x))))[1] == {"default": 2}
        both, served = served_by(lambda: scaled_sine(TwoTensor(x, -x)))
    assert served == {"torch": 1}
    assert_close((both.a, both.b), (2 * x.sin(), -2 * x.sin()))


def test_autocast_leaves_batch_norms_parameters_in_float32(device):
    tensors = make(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        expected = step(F.batch_norm, *copy.deepcopy(tensors))
        assert_close(step(ops.batch_norm, *tensors), expected, rtol=3e-2, atol=5e-2)


@pytest.mark.parametrize("name", ["batch_norm", "batch_norm_training", "batch_norm_relu_training"])
def test_opcheck(name, device):
    x, mean, variance, weight, bias = make(device)
    arguments = (x, mean, variance, weight, bias, "training" in name, 0.1, 1e-5)
    arguments += (torch.randn_like(x, requires_grad=True),) if "relu" in name else ()
    assert set(torch.library.opcheck(getattr(torch.ops.autotune, name).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, device):
    with mode():
        tensors = make(device)
        expected_mean = 0.9 * tensors[1] + 0.1 * tensors[0].mean((0, 2, 3))
        y = ops.batch_norm(*tensors, True)
    assert not y.requires_grad
    assert_close(
        [y, tensors[1]],
        [F.batch_norm(tensors[0].detach(), None, None, *(each.detach() for each in tensors[3:]), True), expected_mean],
    )


def test_threads_that_miss_at_once(device, cache):
    cases = [make(device) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda tensors: [assert_step_like_torch(ops.batch_norm, tensors) for _ in range(5)], cases))
    assert len(list(cache.glob("binaries/*.so"))) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    gradients = []
    for function, tensors in zip((ops.batch_norm, F.batch_norm), map(copy.deepcopy, [make(device)] * 2), strict=True):
        x, mean, variance, weight, bias = tensors
        layer = partial(function, running_mean=mean, running_var=variance, weight=weight, bias=bias, training=True)
        checkpoint(lambda x, layer=layer: layer(x).sin(), x, use_reentrant=reentrant).sum().backward()
        gradients.append([mean, variance, x.grad, weight.grad, bias.grad])
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_jit_trace_records_the_op_and_not_its_result():
    traced = torch.jit.trace(lambda x: scaled_sine(x, 3.0), torch.randn(8, 16))
    x = torch.randn(8, 16)
    assert_close(traced(x), 3 * x.sin())


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_the_op(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return scaled_sine(x)

    graph = torch.export.export(Model(), (torch.randn(8, 16),), strict=strict).graph
    assert [node.target.namespace for node in graph.nodes if node.op == "call_function"] == ["autotune"]


def test_a_backward_that_lists_what_is_no_tensor_argument_is_refused():
    def backward(grad_out, a, b):
        return {"a": grad_out @ b.t(), "b": a.t() @ grad_out}

    backward.only_for = {"a": ["c"]}
    with pytest.raises(autotune.DefinitionError, match="lists 'c'"):
        declared("keep", backward=backward)


def forward_mode(function, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(function(dual)).tangent


@pytest.mark.parametrize(
    "derivative",
    [
        forward_mode,
        lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
        lambda function, x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1],
    ],
    ids=["jvp", "func", "func.jvp"],
)
@pytest.mark.parametrize(
    "function", [scaled_sine, lambda x: torch.ops.autotune.scaled_sine(x, 2.0)], ids=["op", "as exported"]
)
def test_other_kinds_of_derivative_go_to_torch_or_are_refused(derivative, function):
    x = torch.randn(8, 16)
    function(x)  # a plan for the plain call must not serve these
    with pytest.raises(autotune.UnsupportedError, match=r"forward-mode|torch\.func"):
        derivative(function, x)
    with autotune.configure(allow_torch=True):
        assert_close(derivative(function, x), 2 * x.cos())


def test_a_compiled_function_may_run_the_backward_pass_of_an_eager_call():
    """Dynamo is offered each frame that runs meanwhile, and must compile none of ours."""
    (a, b), graphs = whole_numbers("cpu"), []
    torch.compiler.reset()
    product.dispatcher.forget()
    backward = torch.compile(lambda out: out.backward(out), backend=lambda graph, _: graphs.append(graph) or graph)
    backward(product(a, b))
    assert_close(a.grad, a @ b @ b.T)
    assert graphs == []


@pytest.mark.parametrize(
    ("derivative", "cause"),
    [
        (lambda function, x: torch.autograd.grad(function(x).sgn().sum(), x), "no memory"),
        (lambda function, x: torch.autograd.grad(torch.cat([x, function(x)]).sgn().sum(), x), "no memory"),
        (partial(torch.autograd.functional.jacobian, vectorize=True), "batched gradients"),
    ],
    ids=["zeros", "a view of zeros", "batched"],
)
def test_gradients_that_have_no_address_go_to_torch_or_are_refused(derivative, cause, device):
    x, _, _, weight, bias = make(device)
    options = {"running_mean": None, "running_var": None, "weight": weight, "bias": bias, "training": True}
    ours, theirs = partial(ops.batch_norm, **options), partial(F.batch_norm, **options)
    torch.autograd.grad(ours(x), x, torch.ones_like(x))  # a plan for the plain gradient must not serve these
    with pytest.raises(autotune.UnsupportedError, match=cause):
        derivative(ours, x)
    with autotune.configure(allow_torch=True):
        assert_close(derivative(ours, x), derivative(theirs, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("first_row", [0, 1])
def test_a_functionalized_call_does_not_share_a_plan_with_the_plain_one(first_row):
    def function(x):
        return scaled_sine(x[first_row:])

    x = torch.randn(8 + first_row, 16)
    expected = function(x)
    with autotune.configure(allow_torch=True):
        assert served_by(lambda: function(x))[1] == {"default": 1}
        assert_close(served_by(lambda: torch.func.functionalize(function)(x)), (expected, {"torch": 1}))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_strided_nested_tensor_is_refused_by_an_op_and_left_to_torch_by_a_layer():
    indices, plain = torch.nested.nested_tensor([torch.tensor([0, 1]), torch.tensor([2])]), torch.nn.Embedding(3, 2)
    with pytest.raises(autotune.UnsupportedError, match=r"torch\.jagged"):
        ops.embedding(indices, plain.weight)
    assert_close(autotune.patch(copy.deepcopy(plain))(indices).unbind(), plain(indices).unbind())


RANKS = """
    import json, os, sys, torch, torch.distributed as dist, autotune, copy
    folder, ranks = sys.argv[1], 8
    import torch._dynamo  # which DDP imports, here once for all ranks
    torch.set_num_threads(1)
    rank = next((rank for rank in range(1, ranks) if os.fork() == 0), 0)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    plain = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.BatchNorm1d(6))
    x, results = torch.randn(7, 5), []
    patched = copy.deepcopy(plain)
    autotune.patch(patched[1])
    for model in (patched, plain):
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            wrapped(x).sin().sum().backward()
        results.append([*(each.grad for each in model.parameters()), *model.buffers()])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    everyone = [None] * ranks
    dist.all_gather_object(everyone, {**autotune.stats(), "built": "tilelang" in sys.modules})
    if rank == 0:
        print(json.dumps(everyone), flush=True)
    dist.barrier()
    os._exit(0)
"""


def test_eight_ranks_of_ddp_agree_with_torch_and_build_once(tmp_path):
    environment = {
        "AUTOTUNE_CACHE_DIR": str(tmp_path / "cache"),
        "AUTOTUNE_ALLOW_TORCH": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = python(RANKS, tmp_path, **environment)
    assert [rank["default"] for rank in ranks] == [4] * 8
    assert len([*tmp_path.glob("cache/binaries/*.so")]) == 2  # the forward and the backward kernel
    assert sum(rank["built"] for rank in ranks) in (1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("on_miss", ["default", "tune"])
def test_a_miss_during_capture_does_not_break_it(on_miss, cache):
    x, graph = torch.randn(8, 16, device="cuda"), torch.cuda.CUDAGraph()
    with autotune.configure(on_miss=on_miss), torch.cuda.graph(graph):
        y, served = served_by(lambda: scaled_sine(x))
    x.normal_()
    graph.replay()
    assert served == {"exact" if on_miss == "tune" else "default": 1}
    assert_close(y, 2 * x.sin())


@pytest.mark.gpu
def test_a_training_step_is_captured_with_both_kernels_missing(cache):
    x = torch.randn(64, 32, 28, 28, device="cuda").to(memory_format=torch.channels_last).requires_grad_()
    rest = [torch.ones(32, device="cuda", requires_grad=index > 1) for index in range(4)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(ops.batch_norm, x, *rest)
    x.detach().normal_()
    graph.replay()
    assert_close(captured, step(F.batch_norm, *copy.deepcopy([x, *rest])), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_forward_and_backward_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would read its inputs before they are made
            assert_step_like_torch(ops.batch_norm, make("cuda"))


def test_a_second_derivative_is_right_or_refused():
    def second(function, x):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad((first * x).sum(), x)[0]

    @autotune.op(
        *scaled_sine.definition.templates,
        outputs=["out", "slope"],
        hidden=["slope"],
        backward=lambda grad_out, x, slope: {"x": grad_out * slope},
    )
    def sine_and_slope(x):
        return x.sin(), x.cos()

    x = torch.randn(8, 16, requires_grad=True)
    assert_close(second(scaled_sine, x), 2 * (x.cos() - x * x.sin()))
    with autotune.configure(on_miss="torch", allow_torch=True):
        operator = torch.ops.autotune.sine_and_slope  # PyTorch's forward, under our backward
        with pytest.raises(autotune.UnsupportedError, match="uses a hidden output"):
            second(lambda x: operator(x)[0], x)
