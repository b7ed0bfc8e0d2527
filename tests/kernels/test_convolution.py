"""`ops.conv2d` beside `F.conv2d`. Tests of what happens before a kernel let PyTorch serve, and build nothing."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from autotune_kernels.convolution.geometry import suggests_channels_last
from autotune_kernels.convolution.problem import problem_of
from calls.convolution import call
from conformance import check_all, prebuild
from helpers import ROOT, entries, served_by, workload_of, write_manifest
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.manifest.rows import as_row, workloads_of

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
X, W = (2, 4, 7, 6), (6, 2, 2, 3)  # most tests share the kernels of these, with `OPTIONS`
OPTIONS = {"padding": "same", "groups": 2}


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def last(tensor):
    return tensor.detach().to(memory_format=torch.channels_last).requires_grad_()


@pytest.fixture
def torch_serves():
    with autotune.configure(on_miss="torch", allow_torch=True):
        yield


@pytest.fixture
def exact_float32():
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # every test's modes are restored


def test_uneven_padding_one_image_and_a_layout_that_only_strides_of_size_1_tell(device):
    x, weight, bias, gray, filters = leaves(device, X, W, W[:1], (2, 1, 7, 6), (3, 1, 3, 3))
    calls = [call(x, weight, bias, **OPTIONS), call(gray, last(filters), stride=2)]
    check_all([*calls, call(x[0].detach(), weight.detach(), **OPTIONS)], device)


def test_only_the_gradients_that_are_needed(device):
    for wanted in range(3):
        tensors = [each.requires_grad_(index == wanted) for index, each in enumerate(leaves(device, X, W, W[:1]))]
        out = ops.conv2d(*tensors, **OPTIONS)
        assert served_by(out.sum().backward)[1] == {"default": 1}


@pytest.mark.usefixtures("exact_float32")
def test_a_second_derivative(device):
    tensors = leaves(device, X, W, W[:1])

    def second(function):
        first = torch.autograd.grad(function(*tensors, **OPTIONS).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), tensors)

    prebuild(lambda: second(ops.conv2d), device)
    assert_close(second(ops.conv2d), second(F.conv2d), rtol=1e-3, atol=1e-2)


@pytest.mark.usefixtures("exact_float32")
def test_compiling_the_whole_graph(device):
    tensors = leaves(device, X, W, W[:1])
    compiled = torch.compile(lambda *each: ops.conv2d(*each, **OPTIONS), fullgraph=True, backend="aot_eager")
    out, expected = compiled(*tensors), F.conv2d(*tensors, **OPTIONS)
    gradients = [torch.autograd.grad(each.square().sum(), tensors) for each in (out, expected)]
    assert_close((out, gradients[0]), (expected, gradients[1]), rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("torch_serves")
def test_compiling_for_other_batches_and_for_one_image(device):
    compiled = torch.compile(lambda x, w: ops.conv2d(x, w, None, 2, 1, groups=2), fullgraph=True, backend="aot_eager")
    for shape in (X, (5, *X[1:]), X[1:]):
        x, weight = leaves(device, shape, W)
        results = [
            (out, out.stride(), *torch.autograd.grad(out.sum(), x))
            for out in (compiled(x, last(weight)), F.conv2d(x, last(weight), None, 2, 1, groups=2))
        ]
        assert_close(*results)


def test_an_empty_batch(device):
    call(*leaves(device, (0, *X[1:]), W, W[:1]), **OPTIONS).check()


@pytest.mark.usefixtures("torch_serves")
def test_autocast(device):
    x, weight, bias = leaves(device, X, W, W[:1])
    with torch.autocast(device, torch.bfloat16):
        results = [function(x, weight.half(), bias, **OPTIONS) for function in (ops.conv2d, F.conv2d)]
        assert ops.conv2d(x.double(), weight.double(), **OPTIONS).dtype == torch.float64
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.sum(), (x, weight, bias)) for each in results))


def views(*shape):
    """Among them those whose layout only their dimensions of size 1 tell."""
    plain = torch.zeros(shape)
    wider = torch.zeros(shape[0], shape[1] + 1, *shape[2:]).to(memory_format=torch.channels_last)
    one_image = torch.zeros(*shape[2:], shape[1]).permute(2, 0, 1).unsqueeze(0).expand(shape)
    transposed = plain.transpose(2, 3).contiguous().transpose(2, 3)
    return [plain, plain.to(memory_format=torch.channels_last), wider[:, 1:], one_image, transposed]


@pytest.mark.parametrize("input", [(2, 4, 5, 5), (1, 4, 5, 5), (2, 1, 5, 5), (2, 4, 1, 1), (1, 1, 1, 5), (2, 4, 5, 1)])
def test_the_layout_is_the_one_that_pytorch_gives(input, device):
    for kernel, groups in ((1, 1), (3, 1), (3, input[1])):
        for x in views(*input):
            for weight in views(8, input[1] // groups, kernel, kernel):
                if weight[0].numel() == 1 and not weight.is_contiguous():
                    continue  # PyTorch chooses channels-last, and forgets it when it closes the gaps
                expected = F.conv2d(x.to(device), weight.to(device), padding=1, groups=groups)
                workload = workload_of(ops.conv2d, x.to(device), weight.to(device), padding=1, groups=groups)
                assert problem_of(workload).tensors["out"] == autotune.TensorSpec.of(expected), workload
                assert [each.key for each in workloads_of(ops.conv2d.definition, as_row(workload))] == [workload.key]


def test_the_rule_for_layouts_is_pytorchs():
    for tensor in (*views(1, 1, 1, 1), *views(3, 1, 1, 1), *views(0, 2, 3, 3), *views(1, 3, 1, 2)):
        expected = torch.ops.aten.is_strides_like_format(tensor, torch.channels_last)
        assert suggests_channels_last(tensor.shape, tensor.stride()) == expected, (tensor.shape, tensor.stride())


def test_equal_calls_share_a_key():
    x, weight = torch.zeros(X), torch.zeros(6, 4, 3, 3)
    spellings = [{"padding": 1}, {"padding": "same"}, {"padding": [1], "stride": [1, 1]}, {"padding": numpy.int64(1)}]
    assert len({workload_of(ops.conv2d, x, weight, **each).key for each in spellings}) == 1
    assert workload_of(ops.conv2d, x, weight, padding="valid").key == workload_of(ops.conv2d, x, weight).key


def test_switches_split_keys_only_where_they_matter():
    x, out = torch.zeros(X), torch.zeros(2, 4, 5, 4)
    dense, depthwise = torch.zeros(4, 4, 3, 3), torch.zeros(4, 1, 3, 3)

    def keys():
        calls = [
            (ops.conv2d, x, dense),
            (ops.conv2d, x.half(), dense.half()),
            (ops.conv2d, x, depthwise, None, 1, 0, 1, 4),
            (ops.conv2d_weight_gradient, out.half(), x.half(), dense.shape),
        ]
        return numpy.array([workload_of(*each).key for each in calls])

    usual = keys()
    torch.backends.cudnn.deterministic = True
    fixed = keys()
    assert list(fixed != usual) == [False, False, False, True]
    torch.backends.cudnn.deterministic = False
    torch.use_deterministic_algorithms(True)
    assert list(keys()) == list(fixed)
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert list(keys() != fixed) == [True, False, False, False]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input": torch.zeros(7, 6)}, r"input must be \(N, C, H, W\), not \[7, 6\]"),
        ({"input": None}, "input must be a tensor"),
        ({"input": torch.zeros(2, 4, 0, 6), "padding": 2}, "only the batch may be empty"),
        ({"input": torch.zeros(X).half()}, "one dtype, but input is float16, weight is float32"),
        ({"weight": torch.zeros(6, 2, 3)}, "weight must have 4 dimensions"),
        ({"bias": torch.zeros(4)}, r"bias must have the shape \[6\]"),
        ({"groups": 1}, "needs 2 input channels, not 4"),
        ({"groups": 4}, "must divide the 6 output channels"),
        ({"groups": 0}, "groups=0"),
        ({"stride": 0}, "stride must be one or two positive integers"),
        ({"stride": 1.5}, "stride must be"),
        ({"dilation": (1, 1, 1)}, "dilation must be"),
        ({"dilation": 3}, "larger than the padded"),
        ({"padding": -1}, "none negative"),
        ({"padding": "full"}, "not 'full'"),
        ({"padding": (1, 1, 1, 1)}, "padding must be"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
    ],
)
def test_what_pytorch_rejects(change, cause):
    arguments = {"input": torch.zeros(X), "weight": torch.zeros(W), "groups": 2} | change
    with pytest.raises((RuntimeError, TypeError)):
        F.conv2d(**arguments)
    with pytest.raises(autotune.ArgumentError, match=cause):
        ops.conv2d(**arguments)


def test_a_gradient_of_the_wrong_shape():
    with pytest.raises(autotune.ArgumentError, match=r"grad_out must have the shape \[2, 6, 6, 4\]"):
        ops.conv2d_input_gradient(torch.zeros(2, 6, 7, 6), torch.zeros(W), X, groups=2)


@pytest.mark.usefixtures("torch_serves")
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_tileops_row_gives_the_workloads_of_a_training_step(layout, tmp_path):
    row = {"input_shape": [*X], "C_out": 6, "kH": 2, "kW": 3, "bias_shape": [6], "stride": [1, 1], **OPTIONS}
    listed = entries(write_manifest(tmp_path, "Conv2dFwdOp", row | {"direction": "both", "memory_format": layout}))
    x, weight = (each if layout == "contiguous" else last(each) for each in leaves("cpu", X, W))
    with autotune.record(tmp_path / "step.yaml"):
        ops.Conv2dFwdOp(**OPTIONS)(x, weight, *leaves("cpu", W[:1])).sum().backward()
    assert len(listed) == 4
    assert {each.workload.key for each in entries(tmp_path / "step.yaml")} == {each.workload.key for each in listed}


def test_the_costs_add_up_as_in_tensorexpr():
    main = [each for each in entries(ROOT / "manifests" / "convolution.yaml") if each.id == "dense-padded-float16"]
    input, out, weight = 64 * 32 * 128 * 128, 64 * 64 * 128 * 128, 64 * 32 * 9
    size = 2 * (input + out + weight)
    assert [each.op.traffic(each.workload) for each in main] == [(size, 2 * out * 32 * 9, size)] * 3
