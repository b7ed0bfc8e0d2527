"""Whether a call records a gradient, and gradients by autograd for the cases that are too rare to have a kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def by_autograd(
    function: Callable[..., Any], tensors: Mapping[str, Tensor | None], gradients: Sequence[Tensor | None]
) -> dict[str, Tensor | None]:
    """For a `backward`: the gradient of each of the function's `tensors`, from those of its results."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through views, since one of the tensors may have been computed from another.
        wanted = {name: each.view_as(each) for name, each in tensors.items() if each is not None and each.requires_grad}
        results = function(**{**tensors, **wanted})
    pairs = zip(results if isinstance(results, tuple) else [results], gradients, strict=True)
    used = [
        (result, each) for result, each in pairs if result is not None and each is not None and result.requires_grad
    ]
    if not used:
        return dict.fromkeys(tensors)
    outputs, seeds = zip(*used, strict=True)
    found = torch.autograd.grad(outputs, [*wanted.values()], seeds, create_graph=is_recorded, allow_unused=True)
    return dict.fromkeys(tensors) | dict(zip(wanted, found, strict=True))


def records_gradient(*tensors: object) -> bool:
    if torch.is_grad_enabled():
        for each in tensors:
            if isinstance(each, Tensor) and each.requires_grad:
                return True
    return False
