"""`mm`, `addmm` and `linear`. All three are `out = alpha * left @ right + beta * addend`, and share their kernels.

The strategies are in `cuda/` and `cpu/`; start with `cuda/mma.py`. `problem.py` says what they know of a call,
`layouts.py` which tensors are copied for them, and `operands.py` how they read and write them. `arguments.py`
validates calls, `reference.py` has what kernels are checked on, and `backward.py` the gradients.
`fused.py` has the ops that add an activation to `linear`, and `epilogues.py` what they share with `autotune.fuse`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import autotune

from ..pointwise.formula.values import Value
from ..pointwise.routes import Route, to_out
from . import backward, cpu, cuda, reference
from .arguments import rows_for, validate
from .backward import Gradients, Shapes, Strides
from .problem import as_linear, cost, output_of, varied

_TEMPLATES = (*cuda.TEMPLATES, *cpu.TEMPLATES)
_OPTIONS: dict[str, Any] = {
    "modes": ["tf32"],
    "outputs": {"out": output_of},
    "zeros_if_empty": True,
    "autocast": "lower",
    "validate": validate,
    "same_as": as_linear,
    "varies": varied,
    "reference_dtype": torch.float64,
    "tolerance": reference.tolerance,
    "torch_if_untuned": True,
    "pure_backward": True,
    "cost": cost,
}


def _mm_backward(grad_out: Tensor, input: Tensor, mat2: Tensor, strides: Strides, needs: set[str]) -> Gradients:
    return backward.of_mm(mm, backward.written_out(grad_out), input, mat2, strides, needs)


# As in PyTorch, an operand is saved only for the other one's gradient, and may otherwise be updated in place.
vars(_mm_backward)["only_for"] = {"input": ["mat2"], "mat2": ["input"]}


def _mm_route(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Route:
    return None if out is None else to_out(mm, out, input=input, mat2=mat2)


@autotune.op(
    *_TEMPLATES, aliases=["GemmFwdOp"], rows=rows_for("mm"), route=_mm_route, backward=_mm_backward, **_OPTIONS
)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The matrix product `input @ mat2`, as `torch.mm`."""
    return torch.mm(input, mat2)


def _addmm_backward(
    grad_out: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    beta: float,
    alpha: float,
    shapes: Shapes,
    strides: Strides,
    needs: set[str],
) -> Gradients:
    grad_out = backward.written_out(grad_out)
    gradients = backward.of_addend(grad_out, beta, shapes, needs)
    return gradients | backward.of_mm(mm, grad_out, mat1, mat2, strides, needs, "mat1", alpha)


vars(_addmm_backward)["only_for"] = {"mat1": ["mat2"], "mat2": ["mat1"]}


def has_no_depth(left: object, right: object, axis: int) -> bool:
    """Then the result is the addend's, not zeros. One step of zeros gives it, and keeps the gradients connected."""
    if not isinstance(left, Tensor) or left.numel() or not isinstance(right, Tensor):
        return False
    return left.ndim > 0 and right.ndim > 0 and left.shape[-1] == right.shape[axis] == 0


def _addmm_route(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float, alpha: float, out: Tensor | None = None
) -> Route:
    if out is not None:
        return to_out(addmm, out, input=input, mat1=mat1, mat2=mat2, beta=beta, alpha=alpha)
    if has_no_depth(mat1, mat2, 0) and mat2.ndim == 2:
        padded = {"mat1": functional.pad(mat1, (0, 1)), "mat2": functional.pad(mat2, (0, 0, 0, 1))}
        return addmm, {"input": input, **padded, "beta": beta, "alpha": alpha}
    return None


@autotune.op(
    *_TEMPLATES,
    scalars=["beta", "alpha"],
    inputs=reference.ADDMM_INPUTS,
    rows=rows_for("addmm"),
    route=_addmm_route,
    backward=_addmm_backward,
    **_OPTIONS,
)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`, as `torch.addmm`. If `beta` is 0, NaN in `input` is ignored."""
    return torch.addmm(input, mat1, mat2, beta=beta, alpha=alpha)


def _linear_backward(
    grad_out: Tensor, input: Tensor, weight: Tensor, shapes: Shapes, strides: Strides, needs: set[str]
) -> Gradients:
    return backward.of_linear(mm, backward.written_out(grad_out), input, weight, shapes, strides, needs)


vars(_linear_backward)["only_for"] = {"input": ["weight"], "weight": ["input"]}


def _linear_route(input: Tensor, weight: Tensor, bias: Tensor | None) -> Route:
    if isinstance(input, Value):  # `autotune.fuse` is tracing a function that calls it
        return functional.linear, {"input": input, "weight": weight, "bias": bias}
    if bias is not None and has_no_depth(input, weight, -1):
        return linear, {"input": functional.pad(input, (0, 1)), "weight": functional.pad(weight, (0, 1)), "bias": bias}
    return None


@autotune.op(*_TEMPLATES, rows=rows_for("linear"), route=_linear_route, backward=_linear_backward, **_OPTIONS)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias` over the last dimension of `input`, as `torch.nn.functional.linear`."""
    return functional.linear(input, weight, bias)
