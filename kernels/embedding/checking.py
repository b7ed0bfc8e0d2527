"""The data that the embedding kernels are checked and timed on, and how close they must come."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from autotune import TensorSpec, Workload

from .problem import Problem
from .reference import EPS, bag_starts, membership, observed, pooled

_RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
_SCATTERING_PRIME = 2_654_435_761
_PADDED_SHARE = 0.1


def table_tolerance(grad_out: TensorSpec, input: TensorSpec) -> tuple[float, float]:
    """A hot row sums a large share of the lookups in float32, and the terms may cancel."""
    return _RTOL[grad_out.dtype], 2e-6 * max(input.numel, 100) ** 0.5


def _indices(problem: Problem, input: Tensor, skewed: bool) -> Tensor:
    if skewed:  # Zipf's law: the kth most popular row is looked up in proportion to 1/k
        ranks = ((problem.rows + 1) ** torch.rand_like(input, dtype=torch.float64)).long()
        indices = ranks * _SCATTERING_PRIME % problem.rows
    else:
        indices = torch.randint_like(input, problem.rows, dtype=torch.int64)
    if problem.padding >= 0:
        indices.masked_fill_(torch.rand_like(input, dtype=torch.float32) < _PADDED_SHARE, problem.padding)
    return indices.to(input.dtype)


def _edges(input: Tensor, bags: int, ragged: bool) -> Tensor:
    """Where each bag starts, and the last one ends. Ragged lengths are about geometric, so some bags are empty."""
    count = input.numel()
    edges = torch.arange(bags + 1, device=input.device) * count // bags
    if ragged and input.ndim == 1:
        edges[1:-1] = torch.randint_like(edges[1:-1], count + 1).sort().values
    return edges


def _saved(problem: Problem, input: Tensor, starts: Tensor) -> dict[str, Tensor]:
    """What the forward pass hands to the backward ops."""
    bag_of, sizes = membership(input, starts, problem.padding)
    if problem.mode != "max":
        return {"bag_of": bag_of, "sizes": sizes}
    table = torch.randn(problem.rows, problem.dim, device=input.device)
    padding_idx = None if problem.padding < 0 else problem.padding
    *_, argmax = pooled(input.flatten(), table, starts, "max", None, False, padding_idx)
    assert argmax is not None
    return {"bag_of": bag_of, "sizes": sizes, "argmax": argmax}


def _case(skewed: bool, ragged: bool, workload: Workload, input: Tensor, **given: Tensor) -> dict[str, Tensor]:
    problem = Problem.of(workload)
    made = {"input": _indices(problem, input, skewed)}
    if (offsets := given.get("offsets")) is not None:
        made["offsets"] = _edges(input, len(offsets) - problem.include_last_offset, ragged)[: len(offsets)]
    if "bag_of" in given:
        starts = bag_starts(input, _edges(input, len(given["grad_out"]), ragged)[:-1])
        made |= _saved(problem, made["input"], starts)
    if problem.quant_max is not None:  # stored scales date from a narrower table, so both ends clamp
        made["scale"], made["zero_point"] = observed(given["weight"].float() * 0.75, problem.quant_max, EPS)
    return {name: value for name, value in made.items() if name in problem.tensors}


INPUTS = {
    "uniform": partial(_case, False, False),
    "ragged": partial(_case, False, True),
    "skewed": partial(_case, True, True),
}
