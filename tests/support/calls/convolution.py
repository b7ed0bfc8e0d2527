from functools import partial, update_wrapper

import torch
import torch.nn.functional as F
from autotune_kernels.convolution.geometry import out_size
from autotune_kernels.convolution.problem import problem_of
from conformance import Call, any_layout

from autotune import TensorSpec, ops


def call(*arguments, **options):
    """On CUDA both sides may use TF32."""
    close = dict.fromkeys(("rtol", "atol"), 3e-2 if arguments[0].is_cuda else 1e-4)
    return Call(ops.conv2d, F.conv2d, arguments, options, close, close)


def _draw_sizes(rng, depthwise, largest):
    """The shapes of an input and a weight, and the options that go with them."""
    groups = rng.choice([1, 8]) * rng.randint(2, 5) if depthwise else rng.choice([1, 1, 2, 3])
    inner = 1 if depthwise else rng.choice([1, 8]) * rng.randint(1, 6)
    outer = rng.choice([1, 1, 2, 3]) if depthwise else rng.choice([1, 8]) * rng.randint(1, 6)
    kernel, stride, dilation = (
        [rng.choice(values) for _ in "hw"] for values in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = "same" if stride == [1, 1] and rng.random() < 0.5 else [rng.randint(0, taps) for taps in kernel]
    image = [spread * (taps - 1) + rng.randint(1, largest) for taps, spread in zip(kernel, dilation, strict=True)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (rng.randint(1, 4), groups * inner, *image), (groups * outer, inner, *kernel), options


def draw(rng, device):
    for index in range(8 if device == "cuda" else 2):
        input, weight, options = _draw_sizes(rng, index % 2, 9)
        tensors = (any_layout(torch.randn(shape, device=device), rng) for shape in (input, weight, weight[:1]))
        yield call(*(each.requires_grad_() for each in tensors), **options)
    if device == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        yield from _normalised_calls(device)


def _then_normalised(function, input, weight, mean, variance, scale, shift, training, residual=0, activation=None):
    return function(F.batch_norm(F.conv2d(input, weight), mean, variance, scale, shift, training) + residual)


def _normalised_calls(device):
    """Whole numbers, so that TF32 rounds nothing in the forward pass. Each gradient costs a build."""
    input, weight, residual = (
        torch.randint(-2, 3, shape, device=device).float().contiguous(memory_format=torch.channels_last)
        for shape in ((3, 16, 7, 5), (24, 16, 1, 1), (3, 24, 7, 5))
    )
    state = torch.rand(4, 24, device=device).add(0.5).unbind()
    close, loose = (dict.fromkeys(("rtol", "atol"), each) for each in (1e-4, 3e-2))
    for op, function, options in (
        (ops.conv2d_batch_norm, torch.clone, {"training": False}),
        (ops.conv2d_batch_norm_relu, F.relu, {"training": True, "residual": residual}),
        (ops.conv2d_batch_norm_activation, F.silu, {"training": True, "activation": "silu"}),
    ):
        operands = [each.clone().requires_grad_(device == "cuda") for each in (input, weight)]
        ours = partial(lambda op, input, weight, *state, **options: op(input, weight, None, *state, **options), op)
        theirs, statistics = partial(_then_normalised, function), [each.clone() for each in state]
        yield Call(update_wrapper(ours, op), theirs, (*operands, *statistics), options, close, loose)


def resized(entry, rng):
    """Of the row's op, dtype, layout and kind, with any sizes and options."""
    problem = problem_of(entry.workload)
    input, weight, options = _draw_sizes(rng, problem.depthwise, 40)
    out = (input[0], weight[0], *out_size(input, weight, options["stride"], options["padding"], options["dilation"]))
    shapes = {"input": input, "weight": weight, "bias": weight[:1], "grad_out": out, "residual": out}
    values = entry.op.facts(entry.workload) | options | {"input_size": input, "weight_size": weight}
    for name, spec in entry.workload.present.items():
        changed = TensorSpec(shapes.get(name, weight[:1]), spec.dtype)
        values[name] = changed.channels_last() if spec.strides else changed
    return entry.op.workload(values)
