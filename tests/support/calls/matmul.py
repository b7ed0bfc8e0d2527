from functools import wraps
from itertools import product

import torch
import torch.nn.functional as F
from conformance import Call, any_layout

from autotune import ops

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_RTOL = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def _exactly(function):
    """PyTorch's own sums of 16-bit floats are coarser than ours on some processors."""

    def run(*tensors, **options):
        return function(*(each if each is None else each.double() for each in tensors), **options).to(tensors[0].dtype)

    return wraps(function)(run)


THEIRS = {"addmm": _exactly(torch.addmm), "mm": _exactly(torch.mm), "linear": _exactly(F.linear)}


def call_of(name, *tensors, **options):
    rtol = _RTOL[tensors[0].dtype]
    longest = max(size for each in tensors if each is not None for size in each.shape)
    tolerance = {"rtol": rtol, "atol": rtol * longest**0.5}
    return Call(getattr(ops, name), THEIRS[name], tensors, options, tolerance, tolerance)


def drawn_call(name, sizes, dtype, rng, device, differentiated=True):
    def tensor(*shape):
        return any_layout(torch.randn(shape).to(device, dtype), rng).requires_grad_(differentiated)

    rows, depth, columns = sizes
    if name == "mm":
        return call_of(name, tensor(rows, depth), tensor(depth, columns))
    if name == "linear":
        batch = rng.choice([(rows,), (2, rows)])
        return call_of(name, tensor(*batch, depth), tensor(columns, depth), rng.choice([tensor(columns), None]))
    addend = tensor(*rng.choice([(rows, columns), (rows, 1), (columns,), ()]))
    return call_of(name, addend, tensor(rows, depth), tensor(depth, columns), beta=-0.5, alpha=rng.choice([1, 1.5]))


def _activated(input, weight, bias, residual):
    return F.gelu(F.linear(input, weight, bias)) + residual


def _gated(input, weight, up_weight):
    return F.silu(F.linear(input, weight)) * F.linear(input, up_weight)


def _factors(input, weight, up_weight):
    products = F.linear(input.double(), weight.double()), F.linear(input.double(), up_weight.double())
    return torch.stack([F.silu(products[0]) * products[1], *products]).to(input.dtype)


def fused_calls(rng, device):
    """On a CPU, test_fused_linear.py has their gradients, each of which would cost a build."""

    def tensors(*shapes, differentiated=device == "cuda"):
        drawn = (any_layout(torch.randn(each).to(device, torch.float16) / 4, rng) for each in shapes)
        return tuple(each.requires_grad_(differentiated) for each in drawn)

    def linear_activation(input, weight, bias, residual):
        return ops.linear_activation(input, weight, bias, "gelu", residual)

    def linear_glu_factors(*tensors):
        return torch.stack(ops.linear_glu_factors(*tensors))

    input, weight, tolerance = (3, 50, 72), (136, 72), {"rtol": 4e-3, "atol": 2e-2}
    given = tensors(input, weight, (136,), (3, 50, 136))
    yield Call(linear_activation, _exactly(_activated), given, {}, tolerance, tolerance, same_strides=False)
    yield Call(ops.linear_glu, _exactly(_gated), tensors(input, weight, weight), {}, tolerance, tolerance)
    given = tensors(input, weight, weight, differentiated=False)
    yield Call(linear_glu_factors, _factors, given, {}, tolerance, tolerance)


def draw(rng, device):
    for name, dtype in product(THEIRS, DTYPES) if device == "cuda" else zip(THEIRS, DTYPES, strict=True):
        sizes = [rng.choice([1, 8]) * rng.randint(1, 40) for _ in range(3)]
        # The gradients of the others are calls of `mm`, and each costs a build.
        yield drawn_call(name, sizes, dtype, rng, device, differentiated=name != "mm" or device == "cuda")
    yield from fused_calls(rng, device)
