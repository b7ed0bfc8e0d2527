"""What PyTorch runs in place of our ops. A backward op gets what PyTorch's own forward pass would have saved."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .problem import padding_row
from .references import MODE_NUMBERS, fake_quantized, with_spare_bag

aten = torch.ops.aten


def _flat(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous().view(-1)


def _widened(tensor: Any) -> Any:
    """On CUDA, PyTorch lacks some gradients of a bag in bfloat16."""
    return tensor.float() if tensor.is_cuda and tensor.dtype == torch.bfloat16 else tensor


def qat_bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    scale_grad_by_freq: bool,
    mode: str,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    scale: Tensor | None,
    zero_point: Tensor | None,
    quant_max: int,
    eps: float,
) -> Tensor:
    """The work of `torch.ao.nn.qat.EmbeddingBag`, less its bookkeeping and its waits for the device."""
    table = fake_quantized(weight, scale, zero_point, quant_max, eps)
    options = (scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx)
    return F.embedding_bag(input, table, offsets, None, 2, *options)


def lookup_table(
    grad_out: Tensor, input: Tensor, num_weights: int, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    padding = padding_row(padding_idx, num_weights)
    return aten.embedding_dense_backward(grad_out, _flat(input), num_weights, padding, scale_grad_by_freq)


def bag_table(
    grad_out: Tensor,
    input: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    argmax: Tensor | None,
    per_sample_weights: Tensor | None,
    num_weights: int,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
) -> Tensor:
    if include_last_offset and argmax is None:
        grad_out, sizes, input = with_spare_bag(grad_out), with_spare_bag(sizes, 1), input.clamp(0, num_weights - 1)
    saved = (_flat(input), bag_of.flatten(), sizes, sizes if argmax is None else argmax)
    options = (scale_grad_by_freq, MODE_NUMBERS[mode], _flat(per_sample_weights), padding_row(padding_idx, num_weights))
    gradient = grad_out if argmax is None else _widened(grad_out)
    return aten._embedding_bag_dense_backward(gradient, *saved, num_weights, *options).to(grad_out.dtype)


def sparse_values(
    grad_out: Tensor,
    input: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    per_sample_weights: Tensor | None,
    num_weights: int,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    """The steps of ATen's sparse backward, which cannot be called apart from the sparse tensor that it makes."""
    if include_last_offset:
        grad_out, sizes = with_spare_bag(grad_out), with_spare_bag(sizes, 1)
    values = grad_out.index_select(0, bag_of.flatten())
    if mode == "mean":
        values *= sizes.to(values.dtype).reciprocal().index_select(0, bag_of.flatten())[:, None]
    if per_sample_weights is not None:
        values *= per_sample_weights.reshape(-1, 1)
    if padding_idx is not None:
        values.masked_fill_(input.reshape(-1, 1) == padding_row(padding_idx, num_weights), 0)
    return values


def sample_weights(
    grad_out: Tensor,
    input: Tensor,
    bag_of: Tensor,
    weight: Tensor,
    include_last_offset: bool,
    padding_idx: int | None,
    scale: Tensor | None,
    zero_point: Tensor | None,
    quant_max: int | None,
    eps: float,
) -> Tensor:
    rows, bags = weight.shape[0], bag_of.flatten()
    if include_last_offset:
        grad_out, input = with_spare_bag(grad_out), input.clamp(0, rows - 1)
    table = fake_quantized(weight, scale, zero_point, quant_max, eps)
    # It reads its offsets only if it is not given each lookup's bag.
    found = aten._embedding_bag_per_sample_weights_backward(
        _widened(grad_out),
        _widened(table),
        _flat(input),
        bags,
        bags,
        MODE_NUMBERS["sum"],
        padding_row(padding_idx, rows),
    )
    return found.view(input.shape).to(grad_out.dtype)
