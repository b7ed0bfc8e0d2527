from functools import wraps

import torch
from conformance import Call, any_layout

from autotune import ops

EXACT = {"rtol": 0, "atol": 0}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
RANGES = ((0, 15), (-8, 7), (0, 255), (-128, 127))


def _in_float32(function):
    """PyTorch's learnable ops compute in float32, but their backward passes refuse some 16-bit inputs."""
    return wraps(function)(lambda x, *rest: function(x.float(), *rest).to(x.dtype))


FORMS = {
    "numbers": (ops.fake_quantize_per_tensor_affine, torch.fake_quantize_per_tensor_affine),
    "tensors": (ops.fake_quantize_per_tensor_affine, torch.fake_quantize_per_tensor_affine),
    "channels": (ops.fake_quantize_per_channel_affine, torch.fake_quantize_per_channel_affine),
    "fractional channels": (ops.fake_quantize_per_channel_affine, torch.fake_quantize_per_channel_affine),
    "learnable": (
        ops.fake_quantize_learnable_per_tensor_affine,
        _in_float32(torch._fake_quantize_learnable_per_tensor_affine),
    ),
    "learnable channels": (
        ops.fake_quantize_learnable_per_channel_affine,
        _in_float32(torch._fake_quantize_learnable_per_channel_affine),
    ),
}


def call_of(form, x, scale, zero_point, limits, axis=1):
    """`scale` and `zero_point` are float32 vectors. The forms that are per tensor take their first elements."""
    scale, zero_point = (each.to(x.device)[: None if "channels" in form else 1].clone() for each in (scale, zero_point))
    rest, tolerance = (axis, *limits) if "channels" in form else limits, EXACT
    if "learnable" in form:
        # The sums are added in another order than PyTorch's, and a term may be as large as the range.
        tolerance = {"rtol": 1e-5, "atol": 1e-6 * (limits[1] - limits[0]) * (x.numel() / len(scale)) ** 0.5}
        scale, zero_point, rest = scale.requires_grad_(), zero_point.requires_grad_(), (*rest, 0.75)
    elif form == "numbers":
        scale, zero_point = scale.item(), int(zero_point)
    elif form != "fractional channels":
        zero_point = zero_point.int()
    return Call(*FORMS[form], (x.detach().requires_grad_(), scale, zero_point, *rest), {}, EXACT, tolerance)


def drawn_call(form, shape, dtype, rng, device):
    """Elements clamp at both ends, and half of them are ties, or within a rounding error of one."""
    (low, high), axis = rng.choice(RANGES), rng.randrange(len(shape))
    count = shape[axis] if "channels" in form else 1
    scale = torch.tensor([rng.choice([0.125, 0.5, rng.uniform(0.01, 0.3)]) for _ in range(count)])
    zero_point = torch.tensor([rng.randint(4 * low, 4 * high) / 4 for _ in range(count)])
    levels = (low + high) / 2 + 0.4 * (high - low) * torch.randn(shape)
    levels = torch.where(torch.rand(shape) < 0.5, levels.floor() + 0.5, levels)
    x = ((levels.movedim(axis, -1) - zero_point.trunc()) * scale).movedim(-1, axis).contiguous()
    return call_of(form, any_layout(x.to(device, dtype), rng), scale, zero_point, (low, high), axis)


def draw(rng, device):
    for form in [*FORMS] * (3 if device == "cuda" else 1):
        shape = [rng.randint(2, 13) for _ in range(rng.randint(2, 4))]
        yield drawn_call(form, shape, rng.choice(DTYPES), rng, device)
