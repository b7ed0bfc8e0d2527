"""A product's gradients are products too, of operands that are read transposed in place. `mm` is our own op."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from autotune import TensorSpec

from ..pieces.varying import as_rows
from ..pointwise.definition import reduced
from .epilogues import Factor

Product = Callable[[Tensor, Tensor], Tensor]
Shapes = dict[str, torch.Size]
Strides = dict[str, tuple[int, ...]]
Gradients = dict[str, Tensor]


def written_out(grad_out: Tensor) -> Tensor:
    """One copy of a gradient that the products would each copy: that of a sum, or one whose rows are unevenly spaced.

    The kernels that then read it can serve any number of rows. So a batch of one that is stored by columns, as
    attention's keys have it, is copied as a larger batch would be.
    """
    if grad_out.is_contiguous():
        return grad_out
    has_rows = any(grad_out.stride()) and as_rows(TensorSpec.of(grad_out))
    return grad_out if has_rows and (grad_out.ndim < 3 or grad_out.stride(-1) <= 1) else grad_out.contiguous()


def _product_like(mm: Product, strides: tuple[int, ...], left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    """An operand's gradient. It is stored by columns if the operand is, so that accumulating it needs no copy."""
    product = mm(right.t(), left.t()).t() if strides[0] == 1 < strides[1] else mm(left, right)
    return reduced(product, product.shape, alpha)


def of_mm(
    mm: Product,
    grad_out: Tensor,
    left: Tensor,
    right: Tensor,
    strides: Strides,
    needs: set[str],
    left_name: str = "input",
    alpha: float = 1,
) -> Gradients:
    gradients = {}
    if left_name in needs:
        gradients[left_name] = _product_like(mm, strides[left_name], grad_out, right.mH, alpha)
    if "mat2" in needs:
        gradients["mat2"] = _product_like(mm, strides["mat2"], left.mH, grad_out, alpha)
    return gradients


def of_addend(grad_out: Tensor, beta: float, shapes: Shapes, needs: set[str]) -> Gradients:
    return {"input": reduced(grad_out, shapes["input"], beta)} if "input" in needs else {}


def of_linear(
    mm: Product, grad_out: Tensor, input: Tensor, weight: Tensor, shapes: Shapes, strides: Strides, needs: set[str]
) -> Gradients:
    is_matrix, count = len(shapes["weight"]) == 2, shapes["input"][:-1].numel()
    by_row, gradients = grad_out.reshape(count, shapes["weight"][0] if is_matrix else 1), {}
    if "input" in needs:
        gradients["input"] = mm(by_row, (weight if is_matrix else weight[None]).conj()).view(shapes["input"])
    if "weight" in needs:
        rows, order = input.reshape(count, shapes["weight"][-1]), strides["weight"] if is_matrix else (0, 1)
        gradients["weight"] = _product_like(mm, order, by_row.t(), rows.conj()).view(shapes["weight"])
    if "bias" in needs:
        gradients["bias"] = reduced(grad_out, shapes["bias"])
    return gradients


def of_factors(
    mm: Product,
    input: str,
    seeds: Iterable[tuple[Factor, Tensor]],
    tensors: Mapping[str, Any],
    shapes: Shapes,
    strides: Strides,
    needs: set[str],
) -> Gradients:
    """Of the tensors of linear layers that share an `input`, by their own names, from those of the layers' results."""
    gradients: Gradients = {}
    for factor, seed in seeds:
        names = {"input": input, "weight": factor.weight, **({"bias": factor.bias} if factor.bias else {})}
        own_shapes, order = {role: shapes[name] for role, name in names.items()}, {"weight": strides[factor.weight]}
        wanted = {role for role, name in names.items() if name in needs}
        found = of_linear(mm, written_out(seed), tensors[input], tensors[factor.weight], own_shapes, order, wanted)
        for name, gradient in ((names[role], each) for role, each in found.items()):
            gradients[name] = gradients[name] + gradient if name in gradients else gradient
    return gradients
