"""A fused function's gradients in PyTorch, with the shape of its result.

Each of `names` has a place in what these return, which holds None unless `wanted` has that name too.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..pointwise.formula.interpreter import interpreter
from .tracing import Trace, gradient_formula

Backward = Callable[..., tuple[Tensor | None, ...]]


def by_autograd(function: Callable[..., Tensor], traced: Trace, names: Sequence[str]) -> Backward:
    """What the kernel is checked against. It owes nothing to our derivatives."""
    # The backward op lacks the arguments that the result does not depend on, and the function still needs them.
    fillers = {
        name: torch.ones(()) if each.annotation == "Tensor" else 1 for name, each in traced.signature.parameters.items()
    }

    def reference(grad_out: Tensor, wanted: str, **arguments: Tensor) -> tuple[Tensor | None, ...]:
        leaves = {
            name: arguments[name].detach().to(grad_out.dtype).expand(grad_out.shape).requires_grad_()
            for name in wanted.split()
        }
        with torch.enable_grad():
            result = function(**fillers | arguments | leaves)
        found = dict(zip(leaves, torch.autograd.grad(result, list(leaves.values()), grad_out), strict=True))
        return tuple(map(found.get, names))

    return reference


def by_formula(traced: Trace, names: Sequence[str]) -> Backward:
    """What the kernel races against, and what serves in its place: the gradients' formula, a step at a time."""
    everything = " ".join(names)
    runs = {everything: interpreter(gradient_formula(traced, everything))}

    def baseline(*, wanted: str, **arguments: Tensor) -> tuple[Tensor | None, ...]:
        if wanted not in runs:
            runs[wanted] = interpreter(gradient_formula(traced, wanted))
        found = runs[wanted](arguments)
        return tuple(found.get(f"grad_{name}") for name in names)

    return baseline
