import torch
import torch.nn.functional as F
from autotune_kernels.pointwise.formula.values import UNARY
from autotune_kernels.pointwise.reference import in_domain
from conformance import Call, any_layout

from autotune import ops

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def theirs(name):
    return getattr(F, name, None) or getattr(torch, name)


def rounding(dtype):
    """For a gradient: PyTorch rounds to 16 bits after each of its several steps, and we round once."""
    epsilon = torch.finfo(dtype).eps
    return {} if dtype == torch.float32 else {"rtol": 4 * epsilon, "atol": 4 * epsilon}


def broadcasting_to(shape, rng):
    return [rng.choice([size, size, 1]) for size in shape[rng.randint(0, len(shape)) :]]


def draw(rng, device):
    def shape():
        return [rng.choice([2, 3, 5, 8, 16, 33]) for _ in range(rng.randint(1, 3))]

    def tensor(shape, dtype, name=""):
        values = torch.randn(shape, device=device)
        values = in_domain(name, values / 2) if dtype.is_floating_point else values * 40
        return any_layout(values.to(dtype), rng).requires_grad_(dtype.is_floating_point)

    for name in UNARY:
        dtype = rng.choice(FLOATS)
        yield Call(getattr(ops, name), theirs(name), (tensor(shape(), dtype, name),), {}, {}, rounding(dtype))
    for _ in range(8):
        full, dtypes = shape(), [torch.float32, rng.choice([*FLOATS, torch.int32])]
        operands = [tensor(full, dtypes[0]), tensor(broadcasting_to(full, rng), dtypes[1])]
        rng.shuffle(operands)
        close = rounding(dtypes[1]) if dtypes[1] in FLOATS[1:] else {"rtol": 1e-4, "atol": 1e-4}
        yield Call(ops.add, torch.add, tuple(operands), {"alpha": rng.choice([1, -2, 0.5])}, {}, close)
    yield Call(ops.add, torch.add, (tensor([4, 9], torch.float32), tensor([9], torch.float32)), {"alpha": 3})
    yield Call(ops.add, torch.add, (tensor([9], torch.float32), tensor([9], torch.float32)), {"alpha": 3})
    yield Call(ops.add, torch.add, (tensor(shape(), torch.float16), 1.5), {"alpha": -2})
    for approximate, dtype in zip(("none", "tanh"), rng.sample(FLOATS, 2), strict=True):
        full, close, form = shape(), rounding(dtype), {"approximate": approximate}
        yield Call(ops.gelu, F.gelu, (tensor(full, dtype),), form, {}, close, same_strides=False)
        gated = lambda input, other, approximate: F.gelu(input, approximate=approximate) * other  # noqa: E731
        yield Call(ops.gelu_and_mul, gated, (tensor(full, dtype), tensor(full, dtype)), form, close, close, False)
    yield Call(ops.silu, F.silu, (tensor(shape(), torch.float32),))
    halves = tensor([5, 48], torch.float32).chunk(2, -1)
    yield Call(ops.silu_and_mul, lambda input, other: F.silu(input) * other, halves)
