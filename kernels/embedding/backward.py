"""How the forward ops' gradients are made of the backward ops. A callback saves only the tensors that it names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import gradients
from .problem import padding_row
from .references import EPS


def _sparse(indices: Tensor, values: Tensor, rows: int, unused: Tensor | None) -> Tensor:
    """`values` are zero where `unused`. Dropping those entries would wait for a card, so only a CPU does it."""
    if unused is not None and unused.device.type == "cpu":
        indices, values = indices[~unused], values[~unused]
    elif unused is not None:
        indices = indices.clamp(0, max(rows - 1, 0))  # nothing has checked those past the last offset
    # The public constructor warns about its checks in some versions, even when told to skip them.
    return torch.ops.aten._sparse_coo_tensor_unsafe(
        indices[None].long(),
        values,
        (rows, values.shape[1]),
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
    )


def _lookup_gradient(
    grad_out: Tensor, input: Tensor, rows: int, padding_idx: int | None, by_frequency: bool, sparse: bool, clip: Any
) -> dict[str, Tensor]:
    indices = input.flatten()
    values = grad_out.reshape(indices.shape[0], grad_out.shape[-1]).contiguous()
    padded = indices == padding_row(padding_idx, rows) if sparse and padding_idx is not None else None
    if not sparse:
        values = gradients.embedding_backward(values, indices, rows, padding_idx, by_frequency)
    elif padded is not None:
        values = values.masked_fill(padded[:, None], 0)
    elif clip:
        values = values.clone()
    if clip:
        gradients.qat_embedding_backward(values, indices, clip[0], sparse, *clip[1:])
    return {"weight": _sparse(indices, values, rows, padded) if sparse else values}


def lookups(
    grad_out: Tensor, input: Tensor, shapes: Any, padding_idx: int | None, scale_grad_by_freq: bool, sparse: bool
) -> dict[str, Tensor]:
    return _lookup_gradient(grad_out, input, shapes["weight"][0], padding_idx, scale_grad_by_freq, sparse, ())


def qat_lookups(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    sparse: bool,
    scale: Tensor | None,
    zero_point: Tensor | None,
    quant_max: int,
    eps: float,
) -> dict[str, Tensor]:
    clip = (weight, scale, zero_point, quant_max, eps)
    return _lookup_gradient(grad_out, input, weight.shape[0], padding_idx, scale_grad_by_freq, sparse, clip)


def bags(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    per_sample_weights: Tensor | None,
    bag_of: Tensor,
    sizes: Tensor,
    argmax: Tensor | None,
    mode: str,
    sparse: bool,
    include_last_offset: bool,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    needs: set[str],
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    quant_max: int | None = None,
    eps: float = EPS,
) -> dict[str, Tensor]:
    """Of `embedding_bag`, and with `quant_max` of `qat_embedding_bag`."""
    rows = weight.shape[0]
    saved, options = (grad_out.contiguous(), input, bag_of), (include_last_offset and input.ndim == 1, padding_idx)
    found = {}
    if "per_sample_weights" in needs:
        of_weights = gradients.embedding_bag_sample_weights_backward
        found["per_sample_weights"] = of_weights(*saved, weight, *options, scale, zero_point, quant_max, eps)
    if "weight" not in needs:
        return found
    if sparse:
        values = gradients.embedding_bag_sparse_backward(*saved, sizes, per_sample_weights, rows, mode, *options)
    else:
        winners = argmax if mode == "max" else None  # a compiled graph has an empty tensor for an absent output
        values = gradients.embedding_bag_backward(
            *saved, sizes, winners, per_sample_weights, rows, mode, *options, scale_grad_by_freq
        )
    if quant_max is not None:
        gradients.qat_embedding_backward(values, input.flatten(), weight, sparse, scale, zero_point, quant_max, eps)
    if sparse:
        unused = None
        if options[0] or padding_idx is not None:
            unused = ((input == padding_row(padding_idx, rows)) | (bag_of == sizes.shape[0])).flatten()
        values = _sparse(input.flatten(), values, rows, unused)
    return found | {"weight": values}
