"""The ops that compute gradients. Each is tuned like any other op, and backward.py puts them together."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import autotune
from autotune import TensorSpec

from . import arguments, checking, costs, cpu, cuda, reference
from .arguments import LOOKUPS
from .problem import padding_row
from .reference import EPS

# Options of every op of the family, and then of groups of them.
SHARED: dict[str, Any] = {"zeros_if_empty": True, "autocast": "keep", "inputs": checking.INPUTS}
_GRADIENT: dict[str, Any] = {**SHARED, "validate": arguments.check_gradient}
_TABLE: dict[str, Any] = {
    **_GRADIENT,
    "modes": ["deterministic"],
    "outputs": arguments.TABLE_OUTPUTS,
    "tolerance": checking.table_tolerance,
    "reference_dtype": torch.float64,
    "cost": costs.table,
}


def templates(job: str) -> list[autotune.Template]:
    return [*cuda.TEMPLATES[job], *cpu.TEMPLATES[job]]


def _dynamic(by_lookup: tuple[str, ...], by_bag: tuple[str, ...]) -> dict[str, dict[int, str]]:
    return dict.fromkeys(("input", "bag_of", *by_lookup), LOOKUPS) | {name: {0: "bags"} for name in by_bag}


def _second_derivative(
    grad_grad_weight: Tensor, input: Tensor, padding_idx: int | None, scale_grad_by_freq: bool
) -> dict[str, Tensor]:
    indices, rows = input.flatten(), grad_grad_weight.shape[0]
    looked_up = autotune.ops.embedding(indices, grad_grad_weight)
    if scale_grad_by_freq:
        looked_up = looked_up / indices.new_zeros(rows).index_add_(0, indices, torch.ones_like(indices))[indices, None]
    return {"grad_out": looked_up.masked_fill(indices[:, None] == padding_row(padding_idx, rows), 0)}


@autotune.op(
    *templates("dense_gradient"),
    **_TABLE,
    dynamic={"input": LOOKUPS, "grad_out": {0: "lookups"}},
    baseline=reference.lookup_gradient_baseline,
    backward=_second_derivative,
    rows=arguments.completed_rows,
)
def embedding_backward(
    grad_out: Tensor,
    input: Tensor,
    num_weights: int,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """The dense gradient of `embedding`'s table. `grad_out` has a row for each index."""
    return reference.lookup_gradient_baseline(grad_out, input, num_weights, padding_idx, scale_grad_by_freq)


@autotune.op(
    *templates("dense_gradient"),
    **_TABLE,
    dynamic=_dynamic(("per_sample_weights",), ("grad_out", "sizes", "argmax")),
    baseline=reference.bag_gradient_baseline,
    rows=arguments.table_rows,
)
def embedding_bag_backward(
    grad_out: Tensor,
    input: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    argmax: Tensor | None,
    per_sample_weights: Tensor | None,
    num_weights: int,
    mode: str = "mean",
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """The dense gradient of `embedding_bag`'s table. `bag_of`, `sizes` and `argmax` come from the forward pass."""
    table, padding = grad_out.new_zeros(num_weights, grad_out.shape[1]), padding_row(padding_idx, num_weights)
    if argmax is not None:
        return table.scatter_add_(0, argmax.clamp(min=0).long(), grad_out.masked_fill(argmax < 0, 0))
    values = reference.scaled_shares(grad_out, input, bag_of, sizes, per_sample_weights, mode, padding)
    return table.index_add_(0, input.flatten(), values)


@autotune.op(
    *templates("sparse_gradient"),
    **_GRADIENT,
    dynamic=_dynamic(("per_sample_weights",), ("grad_out", "sizes")),
    outputs={"values": lambda grad_out, input: TensorSpec((input.numel, grad_out.shape[1]), grad_out.dtype)},
    reference_dtype=torch.float32,
    baseline=reference.sparse_gradient_baseline,
    cost=costs.sparse_values,
    rows=arguments.sparse_rows,
)
def embedding_bag_sparse_backward(
    grad_out: Tensor,
    input: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    per_sample_weights: Tensor | None,
    num_weights: int,
    mode: str = "mean",
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The values of the sparse gradient of `embedding_bag`'s table: a row for each index."""
    padding = padding_row(padding_idx, num_weights)
    return reference.scaled_shares(grad_out, input, bag_of, sizes, per_sample_weights, mode, padding)


@autotune.op(
    *templates("sample_weights_gradient"),
    **_GRADIENT,
    scalars=["eps"],
    dynamic=_dynamic((), ("grad_out",)),
    outputs={"grad_per_sample_weights": lambda input, weight: TensorSpec(input.shape, weight.dtype)},
    reference_dtype=torch.float32,
    baseline=reference.sample_weights_gradient_baseline,
    cost=costs.sample_weights,
    rows=arguments.sample_weight_rows,
)
def embedding_bag_sample_weights_backward(
    grad_out: Tensor,
    input: Tensor,
    bag_of: Tensor,
    weight: Tensor,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    quant_max: int | None = None,
    eps: float = EPS,
) -> Tensor:
    """The gradient of `per_sample_weights`. With `quant_max`, the rows are fake-quantized as in `qat_embedding`."""
    rows = F.embedding(input.flatten(), reference.fake_quantized(weight, scale, zero_point, quant_max, eps))
    shares = reference.shares(grad_out, input, bag_of, padding_row(padding_idx, weight.shape[0]))
    return (shares * rows).sum(1).view(input.shape)


@autotune.op(
    *templates("quantization_gradient"),
    **SHARED,
    scalars=["eps"],
    dynamic={"input": LOOKUPS, "grad": {0: "gradient_rows"}},
    mutates=["grad"],
    outputs={},
    validate=arguments.check_clipping,
    cost=costs.clipping,
    rows=arguments.completed_rows,
)
def qat_embedding_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    sparse: bool = False,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    quant_max: int = 255,
    eps: float = EPS,
) -> None:
    """Zeroes a table's gradient where a looked-up row was clamped. If `sparse`, `grad` has a row for each index."""
    indices = input.flatten().clamp(0, weight.shape[0] - 1)
    rows = weight[indices]
    if scale is None or zero_point is None:
        parameters = reference.observed(rows, quant_max, eps)
    else:
        parameters = scale[indices], zero_point[indices]
    clamped = ~torch.ops.aten.fake_quantize_per_channel_affine_cachemask(rows, *parameters, 0, 0, quant_max)[1]
    if sparse:
        grad.masked_fill_(clamped, 0)
    else:
        grad[indices] = grad[indices].masked_fill(clamped, 0)
