import torch
import torch.nn.functional as F
from conformance import Call, any_layout

from autotune import ops


def _with_relu(*arguments, residual, **options):
    return F.relu(F.batch_norm(*arguments, **options) + residual)


def _with_gelu(*arguments, residual, activation, **options):
    return F.gelu(F.batch_norm(*arguments, **options) + residual)


def draw(rng, device):
    for index in range(6 if device == "cuda" else 3):
        shape = [rng.randint(3, 9) for _ in range(rng.randint(2, 4))]
        x, residual = (any_layout(torch.randn(shape, device=device), rng).requires_grad_() for _ in range(2))
        weight, bias = (torch.randn(shape[1], device=device, requires_grad=True) for _ in range(2))
        close = {"rtol": 1e-3, "atol": 1e-3}
        ours, theirs, more = (
            (ops.batch_norm, F.batch_norm, {}),
            (ops.batch_norm_relu, _with_relu, {"residual": residual}),
            (ops.batch_norm_activation, _with_gelu, {"residual": residual, "activation": "gelu"}),
        )[index % 3]
        # PyTorch's own strides depend on its back end here.
        yield Call(ours, theirs, (x, None, None, weight, bias), {"training": True, **more}, close, close, False)
