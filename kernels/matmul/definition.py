"""`addmm`, `mm` and `linear`. Their gradients are products too, on operands that are read transposed in place."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import autotune

from ..pointwise.definition import reduced
from ..pointwise.routes import Route, to_out
from ..sizes import TF32_TOLERANCE
from .arguments import validate
from .problem import cost, output_of
from .rows import rows_for
from .templates import TEMPLATES


def _tolerance(tf32: bool) -> Any:
    return TF32_TOLERANCE if tf32 else None


_OPTIONS: dict[str, Any] = {
    "modes": ["tf32"],
    "outputs": {"out": output_of},
    "zeros_if_empty": True,
    "autocast": "lower",
    "validate": validate,
    "reference_dtype": torch.float64,
    "tolerance": _tolerance,
    "torch_if_untuned": True,
    "cost": cost,
}


def _product_like(strides: tuple[int, ...], left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    """An operand's gradient. It is stored by columns if the operand is, so that accumulating it needs no copy."""
    product = mm(right.t(), left.t()).t() if strides[0] == 1 < strides[1] else mm(left, right)
    return reduced(product, product.shape, alpha)


def _operand_gradients(
    names: tuple[str, str], grad_out: Tensor, left: Any, right: Any, strides: Any, needs: set[str], alpha: float = 1
) -> dict[str, Tensor]:
    gradients = {}
    if names[0] in needs:
        gradients[names[0]] = _product_like(strides[names[0]], grad_out, right.mH, alpha)
    if names[1] in needs:
        gradients[names[1]] = _product_like(strides[names[1]], left.mH, grad_out, alpha)
    return gradients


def _mm_backward(grad_out: Tensor, input: Any, mat2: Any, strides: Any, needs: set[str]) -> dict[str, Tensor]:
    return _operand_gradients(("input", "mat2"), grad_out, input, mat2, strides, needs)


# As in PyTorch, an operand is saved only for the other one's gradient, and may otherwise be updated in place.
vars(_mm_backward)["only_for"] = {"input": ["mat2"], "mat2": ["input"]}


def _mm_route(input: Any, mat2: Any, *, out: Tensor | None = None) -> Route:
    return None if out is None else to_out(mm, out, input=input, mat2=mat2)


@autotune.op(*TEMPLATES, aliases=["GemmFwdOp"], rows=rows_for("mm"), route=_mm_route, backward=_mm_backward, **_OPTIONS)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The matrix product `input @ mat2`, as `torch.mm`."""
    return torch.mm(input, mat2)


def _addmm_backward(
    grad_out: Tensor, mat1: Any, mat2: Any, beta: float, alpha: float, shapes: Any, strides: Any, needs: set[str]
) -> dict[str, Tensor]:
    gradients = {"input": reduced(grad_out, shapes["input"], beta)} if "input" in needs else {}
    return gradients | _operand_gradients(("mat1", "mat2"), grad_out, mat1, mat2, strides, needs, alpha)


vars(_addmm_backward)["only_for"] = {"mat1": ["mat2"], "mat2": ["mat1"]}


def _has_no_depth(left: Any, right: Any, axis: int) -> bool:
    """Then the result is the addend's, not zeros. One step of zeros gives it, and keeps the gradients connected."""
    if not isinstance(left, Tensor) or left.numel() or not isinstance(right, Tensor):
        return False
    return left.ndim > 0 and right.ndim > 0 and left.shape[-1] == right.shape[axis] == 0


def _addmm_route(input: Any, mat1: Any, mat2: Any, *, beta: Any, alpha: Any, out: Tensor | None = None) -> Route:
    if out is not None:
        return to_out(addmm, out, input=input, mat1=mat1, mat2=mat2, beta=beta, alpha=alpha)
    if _has_no_depth(mat1, mat2, 0) and mat2.ndim == 2:
        padded = {"mat1": functional.pad(mat1, (0, 1)), "mat2": functional.pad(mat2, (0, 0, 0, 1))}
        return addmm, {"input": input, **padded, "beta": beta, "alpha": alpha}
    return None


def _ignored_addend(input: Tensor) -> dict[str, Any]:
    return {"input": torch.full_like(input, torch.nan), "beta": 0.0} if input.is_floating_point() else {}


@autotune.op(
    *TEMPLATES,
    scalars=["beta", "alpha"],
    inputs={"typical": lambda: {}, "scaled": lambda: {"beta": -3.0, "alpha": 0.5}, "ignored": _ignored_addend},
    rows=rows_for("addmm"),
    route=_addmm_route,
    backward=_addmm_backward,
    **_OPTIONS,
)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`, as `torch.addmm`. If `beta` is 0, NaN in `input` is ignored."""
    return torch.addmm(input, mat1, mat2, beta=beta, alpha=alpha)


def _linear_backward(
    grad_out: Tensor, input: Any, weight: Any, shapes: Any, strides: Any, needs: set[str]
) -> dict[str, Tensor]:
    is_matrix, count = len(shapes["weight"]) == 2, shapes["input"][:-1].numel()
    by_row, gradients = grad_out.reshape(count, shapes["weight"][0] if is_matrix else 1), {}
    if "input" in needs:
        gradients["input"] = mm(by_row, (weight if is_matrix else weight[None]).conj()).view(shapes["input"])
    if "weight" in needs:
        rows, order = input.reshape(count, shapes["weight"][-1]), strides["weight"] if is_matrix else (0, 1)
        gradients["weight"] = _product_like(order, by_row.t(), rows.conj()).view(shapes["weight"])
    if "bias" in needs:
        gradients["bias"] = reduced(grad_out, shapes["bias"])
    return gradients


vars(_linear_backward)["only_for"] = {"input": ["weight"], "weight": ["input"]}


def _linear_route(input: Any, weight: Any, bias: Any) -> Route:
    if bias is not None and _has_no_depth(input, weight, -1):
        return linear, {"input": functional.pad(input, (0, 1)), "weight": functional.pad(weight, (0, 1)), "bias": bias}
    return None


@autotune.op(*TEMPLATES, rows=rows_for("linear"), route=_linear_route, backward=_linear_backward, **_OPTIONS)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias` over the last dimension of `input`, as `torch.nn.functional.linear`."""
    return functional.linear(input, weight, bias)
