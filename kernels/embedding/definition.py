"""The ops `embedding` and `embedding_bag`, and their quantization-aware forms.

backward_ops.py             the ops that compute gradients, which backward.py puts together for autograd
cuda/, cpu/                 the kernels, a file for each; start with gather.py
lookups.py, quantizer.py    what the kernels of both devices share
problem.py                  a workload's sizes and flags, and whether the kernels take it
arguments.py, indices.py    which arguments are accepted, and how indices are made dense
reference.py, checking.py   the PyTorch side, and the inputs that kernels are checked on
costs.py                    bytes and flops
layers.py, observing.py     the `nn` layers, and the observer of those that quantize
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import autotune
from autotune import Device, TensorSpec

from . import arguments, backward, costs, indices, reference
from .arguments import LOOKUPS
from .backward_ops import SHARED, templates
from .reference import EPS

_Route = tuple[Callable[..., object], dict[str, object]] | None  # another function to call, with its arguments

# The forward kernels are the same in deterministic mode. It is in their keys so that a row can pass it to the backward.
_FORWARD = {
    **SHARED,
    "modes": ["deterministic"],
    "reference_dtype": torch.float32,
    "rows": arguments.completed_rows,
    "pure_backward": True,
}
_LOOKUP: dict[str, Any] = {
    **_FORWARD,
    "dynamic": {"input": LOOKUPS},
    "outputs": arguments.LOOKUP_OUTPUTS,
    "validate": arguments.check_lookups,
    "cost": costs.lookups,
}
_BAG: dict[str, Any] = {
    **_FORWARD,
    "dynamic": {"input": LOOKUPS, "per_sample_weights": LOOKUPS, "offsets": {0: "bags"}},
    "outputs": arguments.BAG_OUTPUTS,
    "hidden": ["bag_of", "sizes", "argmax"],
    "validate": arguments.check_bags,
    "cost": costs.bags,
}


def _lookups_lose(device: Device) -> bool:
    """PyTorch copies each row with `memcpy`."""
    return device.kind == "cpu"


def _bags_lose(device: Device, weight: TensorSpec, mode: str, sparse: bool) -> bool:
    """PyTorch sums float16 rows with the processor's own conversions, and is quicker to make a sparse gradient."""
    return device.kind == "cpu" and (sparse or (weight.dtype == "float16" and mode != "max"))


def _is_untraceable(max_norm: float | None, sparse: bool) -> bool:
    """A compiled graph must see that `max_norm` changes the table, and cannot hold a sparse gradient."""
    return (max_norm is not None or sparse) and torch.compiler.is_compiling()


def _unflattened(op: Callable[..., Tensor], /, shape: torch.Size, **given: Any) -> Tensor:
    out = op(**given)
    return out.view(*shape, out.shape[-1])


def _route_lookups(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> _Route:
    untraceable = _is_untraceable(max_norm, sparse)
    if not (untraceable or indices.needs_flattening(input)):
        return None
    given = {"weight": weight, "padding_idx": padding_idx, "max_norm": max_norm, "norm_type": norm_type}
    given.update(scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
    if untraceable:
        return F.embedding, {"input": input, **given}
    return partial(_unflattened, embedding), {"shape": input.shape, "input": indices.flattened(input), **given}


# The compiler fuses a lookup into whatever reads it.
@autotune.op(
    *templates("lookup"),
    **_LOOKUP,
    torch_if_untuned=_lookups_lose,
    torch_if_compiled=True,
    backward=backward.lookups,
    route=_route_lookups,
)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding`, on tuned kernels."""
    return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)


def _route_bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    mode: str,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> _Route:
    untraceable = _is_untraceable(max_norm, sparse)
    changes = indices.tidied_bags(input, offsets, per_sample_weights, include_last_offset)
    if not (untraceable or changes):
        return None
    given: dict[str, object] = {"input": input, "weight": weight, "offsets": offsets}
    given.update(max_norm=max_norm, norm_type=norm_type)
    given.update(scale_grad_by_freq=scale_grad_by_freq, mode=mode, sparse=sparse, padding_idx=padding_idx)
    given.update(per_sample_weights=per_sample_weights, include_last_offset=include_last_offset)
    return F.embedding_bag if untraceable else embedding_bag, {**given, **changes}


@autotune.op(
    *templates("bag"),
    **_BAG,
    torch_if_untuned=_bags_lose,
    baseline=F.embedding_bag,
    backward=backward.bags,
    route=_route_bags,
)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """`torch.nn.functional.embedding_bag`, on tuned kernels."""
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), input.flatten(), max_norm, norm_type)
    return reference.pooled(input, weight, offsets, mode, per_sample_weights, include_last_offset, padding_idx)


@autotune.op(*templates("lookup"), **_LOOKUP, scalars=["eps"], backward=backward.qat_lookups)
def qat_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    quant_max: int = 255,
    eps: float = EPS,
) -> Tensor:
    """`embedding` of a table whose rows are fake-quantized to the levels from 0 to `quant_max`.

    With no `scale` and `zero_point`, a row's levels span its own range, and a scale of `eps` or less becomes 1.
    """
    table = reference.fake_quantized(weight, scale, zero_point, quant_max, eps)
    return F.embedding(input, table, padding_idx, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


@autotune.op(
    *templates("bag"), **_BAG, scalars=["eps"], baseline=reference.qat_bag_baseline, backward=backward.qat_bags
)
def qat_embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    quant_max: int = 255,
    eps: float = EPS,
) -> Any:
    """`embedding_bag` of a table that is fake-quantized as in `qat_embedding`."""
    table = reference.fake_quantized(weight, scale, zero_point, quant_max, eps)
    return reference.pooled(input, table, offsets, mode, per_sample_weights, include_last_offset, padding_idx)
