"""The PyTorch side: first the parts of the ops' references, then the baselines.

A baseline is what PyTorch runs in place of one of our ops. That of a backward op is handed what PyTorch's own forward
pass would have saved.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .problem import padding_row

aten = torch.ops.aten

EPS = torch.finfo(torch.float32).eps
_MODE_NUMBERS = {"sum": 0, "mean": 1, "max": 2}


def observed(weight: Tensor, quant_max: int, eps: float) -> tuple[Tensor, Tensor]:
    """Each row's scale and zero point, as an observer with float qparams and no memory finds them."""
    low, high = torch.aminmax(weight.detach(), dim=1)
    step = (high - low) / float(quant_max)
    scale = step.where(step > eps, 1.0)
    return scale, -low / scale


def fake_quantized(
    weight: Tensor, scale: Tensor | None, zero_point: Tensor | None, quant_max: int | None, eps: float
) -> Tensor:
    if quant_max is None:
        return weight
    if scale is None or zero_point is None:
        scale, zero_point = observed(weight, quant_max, eps)
    return torch.fake_quantize_per_channel_affine(weight, scale, zero_point, 0, 0, quant_max)


def bag_starts(input: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return torch.arange(input.shape[0], dtype=input.dtype, device=input.device) * input.shape[1]
    return offsets.to(input.dtype).contiguous()


def membership(input: Tensor, starts: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """The bag of each lookup, and how many lookups of each bag are not padding."""
    positions = torch.arange(input.numel(), dtype=starts.dtype, device=input.device)
    bag_of = (torch.searchsorted(starts, positions, right=True) - 1).to(input.dtype)
    sizes = torch.zeros_like(starts).index_add_(0, bag_of, (input.flatten() != padding).to(starts.dtype))
    return bag_of.view(input.shape), sizes


def pooled(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The bags, `membership`, and in max mode the row behind each element: -1 in an empty bag."""
    starts, padding = bag_starts(input, offsets), padding_row(padding_idx, weight.shape[0])
    factors = None if per_sample_weights is None else per_sample_weights.flatten()
    # The last offset starts one more bag, of the lookups that belong to none. Their indices may be anything.
    indices, closed = input.flatten(), include_last_offset and offsets is not None
    if closed:
        indices = indices.where(torch.arange(len(indices), device=input.device) < starts[-1], 0)
    out, _, _, argmax = aten._embedding_bag(
        weight, indices, starts, False, _MODE_NUMBERS[mode], False, factors, False, padding
    )
    bag_of, sizes = membership(input, starts, padding)
    bags = starts.shape[0] - closed
    winners = argmax.masked_fill(sizes[:, None] == 0, -1)[:bags] if mode == "max" else None
    return out[:bags], bag_of, sizes[:bags], winners


def with_spare_bag(by_bag: Tensor, value: int = 0) -> Tensor:
    """One more row, for the lookups past the last offset."""
    return torch.cat([by_bag, by_bag.new_full((1, *by_bag.shape[1:]), value)])


def shares(grad_out: Tensor, input: Tensor, bag_of: Tensor, padding: int) -> Tensor:
    """For each lookup, the gradient of its bag; zeros if it is padding or has no bag."""
    return with_spare_bag(grad_out)[bag_of.flatten()].masked_fill(input.reshape(-1, 1) == padding, 0)


def scaled_shares(
    grad_out: Tensor, input: Tensor, bag_of: Tensor, sizes: Tensor, factors: Tensor | None, mode: str, padding: int
) -> Tensor:
    """The gradient of each looked-up row, in sum or mean mode."""
    values = shares(grad_out / sizes.clamp(min=1)[:, None] if mode == "mean" else grad_out, input, bag_of, padding)
    return values if factors is None else values * factors.reshape(-1, 1)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous().view(-1)


def _widened(tensor: Tensor) -> Tensor:
    """On CUDA, PyTorch lacks some gradients of a bag in bfloat16."""
    return tensor.float() if tensor.is_cuda and tensor.dtype == torch.bfloat16 else tensor


def qat_bag_baseline(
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


def lookup_gradient_baseline(
    grad_out: Tensor, input: Tensor, num_weights: int, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    padding = padding_row(padding_idx, num_weights)
    return aten.embedding_dense_backward(grad_out, _flat(input), num_weights, padding, scale_grad_by_freq)


def bag_gradient_baseline(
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
    options = (
        scale_grad_by_freq,
        _MODE_NUMBERS[mode],
        _flat(per_sample_weights),
        padding_row(padding_idx, num_weights),
    )
    gradient = grad_out if argmax is None else _widened(grad_out)
    return aten._embedding_bag_dense_backward(gradient, *saved, num_weights, *options).to(grad_out.dtype)


def sparse_gradient_baseline(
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


def sample_weights_gradient_baseline(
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
        _MODE_NUMBERS["sum"],
        padding_row(padding_idx, rows),
    )
    return found.view(input.shape).to(grad_out.dtype)
