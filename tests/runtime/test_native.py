"""What only the native call path could get wrong. All other tests run on it too."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import autotune_kernels
import pytest
import torch
import torch.nn.functional as F
from helpers import served_by
from torch import Tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from toy_ops import row_sums, scale_kernel, scaled_sine

import autotune
from autotune import ops
from autotune.backends import cuda
from autotune.core.device import choose
from autotune.core.workload import TensorSpec
from autotune.definition.modes import MODES
from autotune.runtime import dispatch, native, steps
from autotune.runtime.native import calls, extension

PACKAGES = tuple(str(Path(each.__file__).parent) for each in (autotune, autotune_kernels))
WARM = 3  # on a card: the first launch, the recording of the backward pass, and its replay


@pytest.fixture(autouse=True)
def is_native(kernels_only):
    with autotune.configure(allow_native=True):
        native.wait()
        assert extension.module is not None
        yield


@contextmanager
def python_functions():
    """The names of those of ours that run. A card's backward pass is kept on this thread."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith((*PACKAGES, "<autotune")):
            names.append(frame.f_code.co_name)

    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            yield names
        finally:
            sys.setprofile(None)


def sine_op(name, backward, **options):
    def reference(x: Tensor, factor: float = 2.0) -> Tensor:
        return x.sin() * factor

    template = autotune.Template(scale_kernel, space={"block": [8], "laps": [1]})
    return autotune.op(template, name=name, scalars=["factor"], backward=backward, **options)(reference)


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def with_gradients(function, *arguments):
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    out = function(*arguments)
    return out, *torch.autograd.grad(out, leaves, out.detach().cos())


def layer_calls(device):
    mean, variance = torch.zeros(6, device=device), torch.ones(6, device=device)
    image, weight, bias = leaf(4, 6, 5, 9, device=device), leaf(6, device=device), leaf(6, device=device)
    indices = torch.tensor([[0, 3], [3, 1]], device=device)
    return {
        "batch_norm": (image, mean, variance, weight, bias, True),
        "linear": (leaf(2, 3, 8, device=device), leaf(6, 8, device=device), bias),
        "conv2d": (image, leaf(6, 6, 3, 3, device=device), bias, (1, 1), (1, 1)),
        "embedding": (indices, leaf(5, 8, device=device)),
    }


@pytest.mark.parametrize("name", ["batch_norm", "linear", "conv2d", "embedding"])
def test_a_warm_step_runs_no_python_of_ours_but_the_ops_function_and_its_route(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    op, arguments = getattr(ops, name), layer_calls(device)[name]
    with autotune.configure(allow_native=False):
        expected, in_python = served_by(lambda: with_gradients(op, *arguments))
    for _ in range(WARM):
        _, natively = served_by(lambda: with_gradients(op, *arguments))
    with python_functions() as forward:
        out = op(*arguments)
    with python_functions() as backward:
        leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
        found = torch.autograd.grad(out, leaves, out.detach().cos())
    assert forward[0] == name
    assert not {"launch", "_forward", "_teach"} & set(forward)
    assert backward == []
    assert natively == in_python
    assert_close((out, *found), expected, rtol=0, atol=0)
    assert_close(expected, with_gradients(getattr(F, name), *arguments), rtol=1e-4, atol=1e-4)


def test_casts_under_autocast_are_native_too(device):
    x, weight = leaf(3, 8, device=device), leaf(6, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        for _ in range(WARM):
            ops.linear(x, weight)
        with python_functions() as names:
            out = ops.linear(x, weight)
        expected = F.linear(x, weight)
    assert names == ["linear", "_linear_route"]
    assert_close(out, expected)
    assert_close(
        *(torch.autograd.grad(each, (x, weight), expected.detach()) for each in (out, expected)), rtol=0.02, atol=0.05
    )


def test_a_compiled_graph_reaches_the_launch_with_no_python(device):
    arguments = layer_calls(device)["batch_norm"]
    compiled = torch.compile(ops.batch_norm, backend="aot_eager", fullgraph=True)
    for _ in range(WARM):
        _, served = served_by(lambda: with_gradients(compiled, *arguments))
    with python_functions() as names:
        found = with_gradients(compiled, *arguments)
    assert set(names) <= {"batch_norm"}
    assert sum(served.values()) == 2
    assert_close(found, with_gradients(F.batch_norm, *arguments), rtol=1e-4, atol=1e-4)


def test_a_users_op_is_native_with_any_scalar_and_any_size(device):
    for rows in (8, 8, 8, 12, 12, 12):
        x = torch.randn(rows, 5, device=device)
        assert_close(row_sums(x, halved=True), row_sums.__wrapped__(x, halved=True))
    x = torch.randn(128, device=device)
    for factor in (1.0, 2.0):
        scaled_sine(x, factor)
    with python_functions() as names:
        out = scaled_sine(x, -3.5)
    assert names == ["scaled_sine"]
    assert_close(out, x.sin() * -3.5)


def test_a_backward_that_is_not_declared_pure_runs_each_time():
    scale = [1.0]
    op, x = sine_op("impure_sine", lambda grad_out: {"x": grad_out * scale[0]}), leaf(8)
    for scale[0] in (1.0, 2.0, 3.0):
        assert_close(torch.autograd.grad(op(x).sum(), x)[0], torch.full((8,), scale[0]))


def test_a_replay_is_only_for_the_scalars_that_it_was_recorded_with():
    runs = []

    def backward(grad_out, x, factor):
        runs.append(factor)
        return {"x": grad_out * x.cos() * factor}

    op, factors = sine_op("pure_sine", backward, pure_backward=True), [1.0, 2.0, 1.0, 2.0, *map(float, range(3, 40))]
    for factor in factors:
        x = leaf(8)
        assert_close(torch.autograd.grad(op(x, factor).sum(), x)[0], x.cos() * factor)
    assert runs == factors[2:]


SHIFT = torch.zeros(8)
NOT_REPEATABLE = {
    "item": lambda grad_out, x: {"x": grad_out * x[0].item()},
    "branch": lambda grad_out, x: {"x": grad_out if x.sum() > 0 else -grad_out},
    "mask": lambda grad_out, x: {"x": grad_out * len(x[x > 0])},
    "outside": lambda grad_out, x: {"x": grad_out * x + SHIFT},
    "lists": lambda grad_out, x: {"x": torch.cat(x.split(4)[::-1]) * grad_out},
}


@pytest.mark.parametrize("kind", NOT_REPEATABLE)
def test_a_pure_backward_that_cannot_be_repeated_stays_in_python(kind, monkeypatch):
    backward = NOT_REPEATABLE[kind]
    op = sine_op("unrepeatable_sine", backward, pure_backward=True)
    for _ in range(6):
        monkeypatch.setitem(globals(), "SHIFT", torch.randn(8))
        x, incoming = leaf(8), torch.randn(8)
        assert_close(torch.autograd.grad(op(x), x, incoming)[0], backward(incoming, x)["x"])


def test_a_replay_tells_apart_arguments_that_were_one_tensor_when_it_was_recorded(device):
    dispatch.forget_plans()
    left, right = leaf(4, 4, device=device), leaf(4, 4, device=device)
    for _ in range(WARM):
        torch.autograd.grad(ops.mm(left, left), left, left)
    assert_close(with_gradients(ops.mm, left, right), with_gradients(torch.mm, left, right))


def test_a_replay_gives_only_the_gradients_that_are_asked_for_in_any_layout(device):
    left, right = leaf(4, 4, device=device), leaf(4, 4, device=device)
    incoming = torch.randn(4, 4, device=device)
    for wanted, given in WARM * [((left,), incoming), ((right,), incoming), ((left, right), incoming.t())]:
        ours, theirs = (torch.autograd.grad(mm(left, right), wanted, given) for mm in (ops.mm, torch.mm))
        assert_close(ours, theirs)


def test_ops_that_pytorch_serves_in_a_backward_pass_are_replayed_and_counted(device):
    def backward(grad_out, x):
        return {"x": ops.mm(grad_out.view(2, 4), x.view(2, 4).t().repeat(1, 2)).view(8)}

    op = sine_op("sine_with_product", backward, pure_backward=True)
    with autotune.configure(allow_torch=True, on_miss="nearest"):
        for _ in range(WARM + 1):
            x, incoming = leaf(8, device=device), torch.randn(8, device=device)
            before, out = autotune.stats()["torch"], op(x)
            with python_functions() as names:
                (found,) = torch.autograd.grad(out, x, incoming)
            assert autotune.stats()["torch"] == before + 1
            assert_close(found, (incoming.view(2, 4) @ x.view(2, 4).t().repeat(1, 2)).view(8))
    assert names == []


def by_autograd(grad: Tensor, x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin(), x, grad)[0]


def by_branch(grad: Tensor, x: Tensor) -> Tensor:
    return grad if x.sum() > 0 else -grad


def by_list(grad: Tensor, x: Tensor) -> Tensor:
    return grad * x.tolist()[0]


@pytest.mark.parametrize("reference", [by_autograd, by_branch, by_list])
def test_a_replay_runs_the_reference_of_a_users_op_anew(reference):
    back = autotune.op(autotune.Template(scale_kernel, covers=lambda: False), outputs={"out": lambda x: x})(reference)
    op = sine_op("sine_with_reference", lambda grad_out, x: {"x": back(grad_out, x)}, pure_backward=True)
    with autotune.configure(allow_torch=True):
        for value in (1.0, -2.0, 3.0):
            x, incoming = torch.full((8,), value, requires_grad=True), torch.randn(8)
            assert_close(torch.autograd.grad(op(x), x, incoming)[0], reference(incoming, x.detach()))


def test_backward_passes_on_two_threads_leave_torch_compile_on():
    """As under DataParallel. The first to begin is the first to end."""
    steps = [threading.Event() for _ in range(3)]

    def differentiate(place):
        def backward(grad_out):
            steps[place].set()
            assert steps[place + 1].wait(60)
            return {"x": -grad_out}

        return partial(torch.autograd.grad, sine_op("paused_sine", backward, pure_backward=True)(x := leaf(8)).sum(), x)

    first, second = differentiate(0), differentiate(1)
    with ThreadPoolExecutor() as threads:
        earlier = threads.submit(first)
        assert steps[0].wait(60)
        later = threads.submit(second)
        earlier.result(), steps[2].set(), later.result()
    assert not is_in_torch_dispatch_mode()


def test_an_error_in_a_backward_keeps_its_type(device):
    def backward(grad_out):
        raise ZeroDivisionError("mine")

    op, x = sine_op("failing_sine", backward, pure_backward=True), leaf(8, device=device)
    for _ in range(WARM):
        with pytest.raises(ZeroDivisionError, match="mine"):
            op(x).sum().backward()


def test_a_graph_outlives_its_plan_and_keeps_nothing_alive_afterwards():
    dispatch.forget_plans()
    arguments = layer_calls("cpu")["batch_norm"]
    expected = with_gradients(F.batch_norm, *arguments)[1]
    out = ops.batch_norm(*arguments)
    dispatch.forget_plans()
    gc.collect()
    assert_close(torch.autograd.grad(out, arguments[0], out.detach().cos())[0], expected, rtol=1e-4, atol=1e-4)
    with_gradients(ops.batch_norm, *arguments)
    references = [weakref.ref(each) for each in arguments if torch.is_tensor(each)]
    del arguments, out, expected
    assert [each() for each in references] == [None] * 5


def test_a_gradient_is_handed_over_without_a_copy():
    x, weight = leaf(3, 8), leaf(6, 8)
    for _ in range(WARM):
        addresses, weight.grad = [], None
        hook = weight.register_hook(lambda gradient, addresses=addresses: addresses.append(gradient.data_ptr()))
        ops.linear(x, weight).backward(torch.ones(3, 6))
        hook.remove()
    assert addresses == [weight.grad.data_ptr()]


def test_compiled_autograd_runs_a_native_node():
    from torch._dynamo import compiled_autograd

    arguments = layer_calls("cpu")["batch_norm"]
    for _ in range(WARM):
        arguments[0].grad, out = None, ops.batch_norm(*arguments)
        with compiled_autograd._enable(torch.compile(backend="eager")):
            out.backward(out.detach().cos())
        assert_close(arguments[0].grad, with_gradients(F.batch_norm, *arguments)[1], rtol=1e-4, atol=1e-4)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@contextmanager
def mode(name):
    switch = MODES[name]
    before = switch.read()
    switch.write(not before)
    yield
    switch.write(before)


def test_whatever_changes_a_plan_in_python_changes_it_natively():
    x, weight = torch.randn(1, 2, 4, 4), torch.randn(1, 2, 4, 4)
    calls_by_mode = {
        "tf32": (ops.mm, x[0, 0], weight[0, 0]),
        "conv_tf32": (ops.conv2d, x, weight),
        "deterministic": (ops.conv2d_weight_gradient, x[:, :1, :1, :1], x, (1, 2, 4, 4)),
        "cudnn_deterministic": (ops.conv2d_weight_gradient, x[:, :1, :1, :1], x, (1, 2, 4, 4)),
    }
    assert calls_by_mode.keys() == MODES.keys()
    changes = [(mode(name), call) for name, call in calls_by_mode.items()]
    with autotune.configure(on_miss="torch", allow_torch=True):
        for change, (op, *arguments) in [*changes, (threads(7), calls_by_mode["tf32"])]:
            op.dispatcher.forget()
            op(*arguments)
            with change:
                op(*arguments)
            assert len(op.dispatcher.plans) == 2
        with autotune.configure(on_miss="error"), pytest.raises(autotune.NotTunedError):
            op(*arguments)


def test_tensors_that_differ_only_in_alignment_or_in_having_memory_do_not_share_a_plan():
    whole = torch.randn(132)
    scaled_sine.dispatcher.forget()
    for x in (whole[:128], whole[1:129], whole[4:]):
        assert_close(scaled_sine(x), x.sin() * 2)
    assert len(scaled_sine.native.plans) == 2
    freed = torch.randn(128)
    freed.untyped_storage().resize_(0)
    with pytest.raises(autotune.UnsupportedError, match="no memory"):
        scaled_sine(freed)


def test_the_number_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(calls, "MOST_PLANS", 4)
    op = sine_op("bounded_sine", None)
    with autotune.configure(on_miss="torch", allow_torch=True):
        for size in range(1, 20):
            op(torch.ones(size))
    assert 0 < len(op.native.plans) <= 4


def test_a_tvm_function_gets_the_declared_views_and_its_errors_come_back():
    """As a CUDA kernel is called, but for the stream."""
    import tvm_ffi

    seen = []

    def kernel(x, factor, size, out):
        seen.append((x.shape, x.strides, str(x.dtype), factor, size, out.shape))
        if factor < 0:
            raise ValueError("the factor is negative")

    spec, function = TensorSpec((8,), "float32"), tvm_ffi.convert(kernel)
    launch = steps.Steps(function, choose("cpu"), (), ("out",), [steps.New("out", spec, "out")])
    launch.passed = [
        steps.View("x", spec, TensorSpec((2, 4), "float32")),
        steps.Number(float, "factor"),
        steps.Number(int, value=8),
        steps.View("out", spec, spec),
    ]
    module, positions = extension.module, {"x": 0, "factor": 1, "out": 2}
    plan = module.Plan.for_kernel(0, calls._launch(launch, cuda.address_of(function), False, positions), [2], [], None)
    call, x = module.Plans([False, True], False, 8, lambda *_: plan).caller(), torch.randn(8)
    assert call(False, x, 3).shape == (8,)
    assert seen == [((2, 4), (4, 1), "float32", 3.0, 8, (8,))]
    with pytest.raises(RuntimeError, match="the factor is negative"):
        call(False, x, -1)


@pytest.mark.gpu
def test_a_native_step_runs_on_the_current_stream_and_can_be_captured():
    arguments = layer_calls("cuda")["batch_norm"]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM):
            with_gradients(ops.batch_norm, *arguments)
    with torch.cuda.graph(graph, stream=stream), python_functions() as names:
        found = with_gradients(ops.batch_norm, *arguments)
    assert names == ["batch_norm"]
    arguments[0].data.normal_()
    graph.replay()
    assert_close(found, with_gradients(F.batch_norm, *arguments), rtol=1e-4, atol=1e-4)
