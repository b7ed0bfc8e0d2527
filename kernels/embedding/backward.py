"""How the forward ops' gradients are made of the backward ops. A callback saves only the tensors that it names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from autotune import ArgumentError

from . import backward_ops
from .problem import padding_row
from .reference import EPS

_Quantization = tuple[Tensor, Tensor | None, Tensor | None, int, float]  # the table, scale, zero_point, quant_max, eps


def _sparse(indices: Tensor, values: Tensor, rows: int, unused: Tensor | None, is_padded: bool = True) -> Tensor:
    """`values` are zero where `unused`. Dropping those entries waits for a card, which a graph's capture cannot."""
    if unused is not None and (
        unused.is_cpu or (is_padded and unused.is_cuda and not torch.cuda.is_current_stream_capturing())
    ):
        kept = (~unused).nonzero().flatten()
        indices, values = indices[kept], values[kept]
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


def _check_table(changed: Collection[str], is_needed: bool) -> None:
    """Levels that span a row's own range clamp nothing, so there the table's values are not needed."""
    if changed and is_needed:
        raise ArgumentError("this gradient needs the table, which has been modified by an inplace operation since")


def _lookup_gradient(
    grad_out: Tensor,
    input: Tensor,
    rows: int,
    padding_idx: int | None,
    by_frequency: bool,
    sparse: bool,
    clip: _Quantization | None,
) -> dict[str, Tensor]:
    indices = input.flatten()
    values = (grad_out if input.ndim == 1 else grad_out.reshape(indices.shape[0], grad_out.shape[-1])).contiguous()
    padded = indices == padding_row(padding_idx, rows) if sparse and padding_idx is not None else None
    if not sparse:
        values = backward_ops.embedding_backward(values, indices, rows, padding_idx, by_frequency)
    elif padded is not None:
        values = values.masked_fill(padded[:, None], 0)
    elif clip:
        values = values.clone()
    if clip and torch.is_grad_enabled():  # an update in place would have no derivative
        passes = torch.ones_like(values)
        with torch.no_grad():
            backward_ops.qat_embedding_backward(passes, indices, clip[0], sparse, *clip[1:])
        values = values * passes
    elif clip:
        backward_ops.qat_embedding_backward(values, indices, clip[0], sparse, *clip[1:])
    return {"weight": _sparse(indices, values, rows, padded) if sparse else values}


def lookups(
    grad_out: Tensor,
    input: Tensor,
    shapes: Mapping[str, torch.Size],
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> dict[str, Tensor]:
    return _lookup_gradient(grad_out, input, shapes["weight"][0], padding_idx, scale_grad_by_freq, sparse, None)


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
    changed: Collection[str] = (),
) -> dict[str, Tensor]:
    _check_table(changed, scale is not None)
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
    shapes: Mapping[str, torch.Size],
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    quant_max: int | None = None,
    eps: float = EPS,
    changed: Collection[str] = (),
) -> dict[str, Tensor]:
    """Of `embedding_bag`, and with `quant_max` of `qat_embedding_bag`."""
    _check_table(changed, scale is not None or "per_sample_weights" in needs)
    rows = shapes["weight"][0]
    saved, options = (grad_out.contiguous(), input, bag_of), (include_last_offset and input.ndim == 1, padding_idx)
    found = {}
    if "per_sample_weights" in needs:
        of_weights = backward_ops.embedding_bag_sample_weights_backward
        found["per_sample_weights"] = of_weights(*saved, weight, *options, scale, zero_point, quant_max, eps)
    if "weight" not in needs:
        return found
    if sparse:
        values = backward_ops.embedding_bag_sparse_backward(*saved, sizes, per_sample_weights, rows, mode, *options)
    else:
        winners = argmax if mode == "max" else None  # a compiled graph has an empty tensor for an absent output
        values = backward_ops.embedding_bag_backward(
            *saved, sizes, winners, per_sample_weights, rows, mode, *options, scale_grad_by_freq
        )
    if quant_max is not None:
        backward_ops.qat_embedding_backward(values, input.flatten(), weight, sparse, scale, zero_point, quant_max, eps)
    if sparse:
        unused = None
        if options[0] or padding_idx is not None:
            unused = ((input == padding_row(padding_idx, rows)) | (bag_of == sizes.shape[0])).flatten()
        values = _sparse(input.flatten(), values, rows, unused, padding_idx is not None)
    return found | {"weight": values}


# As in PyTorch, an optimizer may update the table before a backward pass that does not need its values.
qat_bags = partial(bags)
vars(bags)["only_for"] = {"weight": ["per_sample_weights"]}
vars(qat_bags)["may_change"] = vars(qat_lookups)["may_change"] = ("weight",)
