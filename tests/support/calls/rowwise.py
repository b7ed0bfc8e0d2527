from dataclasses import replace
from functools import wraps

import torch
from conformance import Call, any_layout
from torch.nn import functional as F

from autotune import ops

_RTOL = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def exactly(function):
    """In float64, and then rounded once. PyTorch's own 16-bit results are rounded on the way."""

    def widened(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    def run(input, *arguments, out_dtype=None, dtype=None, **options):
        result = function(input.double(), *map(widened, arguments), **options)
        return result.to(out_dtype or dtype or input.dtype).contiguous()

    return wraps(function)(run)


def call_of(name, input, *arguments, **options):
    rtol = _RTOL[input.dtype]
    near = {"rtol": rtol, "atol": rtol}
    return Call(
        getattr(ops, name), exactly(getattr(F, name)), (input, *arguments), options, near, near | {"atol": 8 * rtol}
    )


def _after_add(name, input, residual, *arguments):
    """Both results count, so that both have a gradient."""

    def ours(*arguments):
        return torch.stack(getattr(ops, f"add_{name}")(*arguments))

    def theirs(input, residual, *others):
        return torch.stack([exactly(getattr(F, name))(input + residual, *others), input + residual])

    return replace(call_of(name, input), ours=ours, theirs=theirs, arguments=(input, residual, *arguments))


def draw(rng, device):
    def tensor(*shape, dtype=torch.float32):
        return any_layout(torch.randn(shape).to(device, dtype), rng).requires_grad_()

    def size():
        return rng.choice([1, 8]) * rng.randint(2, 40)

    for dtype in _RTOL if device == "cuda" else [torch.bfloat16]:
        rows, width = rng.randint(2, 40), size()
        x, weight, bias = tensor(2, rows, width, dtype=dtype), tensor(width), tensor(width)
        yield call_of("layer_norm", x, (width,), weight, bias, 1e-3, out_dtype=torch.float32)
        yield call_of("rms_norm", tensor(rows, 3, width), (3, width), tensor(3, width), 1e-3)
        yield _after_add("layer_norm", x, tensor(2, rows, width), (width,), None, bias)
        yield _after_add("rms_norm", x, tensor(2, rows, width, dtype=dtype), (width,), weight, 1e-3)
        yield call_of("softmax", x, -1, dtype=torch.float32)
        yield call_of("log_softmax", tensor(rows, 5, width), 1)
        target = torch.randint(width, (3, rows), device=device)
        logits, options = (
            tensor(3, width, rows, dtype=dtype),
            {"ignore_index": int(target[0, 0]), "label_smoothing": 0.1},
        )
        yield call_of("cross_entropy", logits, target, torch.rand(width, device=device), reduction="none", **options)
        probabilities = torch.randn(rows, width, device=device).softmax(1)
        yield call_of("cross_entropy", tensor(rows, width), probabilities, weight.detach().abs(), label_smoothing=0.2)


def resized(entry, rng):
    """Dimensions that were equal stay equal, `normalized_shape` among them."""
    sizes = {size for spec in entry.workload.present.values() for size in spec.shape}
    sizes = {size: rng.choice([1, 8]) * rng.randint(1, size // 2 + 2) for size in sorted(sizes)}
    values = entry.op.facts(entry.workload)
    values |= {name: replace(spec, shape=map(sizes.get, spec.shape)) for name, spec in entry.workload.present.items()}
    if "normalized_shape" in values:
        values["normalized_shape"] = tuple(map(sizes.get, values["normalized_shape"]))
    return entry.op.workload(values)
