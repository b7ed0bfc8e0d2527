"""Inputs for a kernel whose author gave none. They have the ranges of TileLang's own, which such kernels expect."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from typing import Any

import torch

from ..core.workload import TensorSpec, Workload

FIRST, BELOW_ZERO = "supplied", "below-zero"
"""Two of the cases. The second shows a maximum that starts from zero, and padding that is counted as data."""
CONSTANT = ("Zero", "One")  # the kinds whose floats show too little, and so are random in every case but the first
_SMALL = 0.125  # keeps most sums and recurrences finite, and results that have overflowed all look alike


def draw(
    kind: str, case: str, device: torch.device, workload: Workload, written: Collection[str] = ()
) -> dict[str, torch.Tensor]:
    """`kind` names a `TensorSupplyType`. A tensor's values do not depend on the shapes of the others."""
    values = {}
    floats = (name for name, spec in workload.present.items() if spec.torch_dtype.is_floating_point)
    first = min(floats, key=lambda name: name in written, default=None)  # an output may come before the inputs
    for name, spec in workload.present.items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{case} {name}".encode()))
        if spec.torch_dtype == torch.float4_e2m1fn_x2:  # nothing can be cast to it
            pairs = torch.randint(256, spec.shape, dtype=torch.uint8, device=device, generator=generator)
            values[name] = pairs.view(spec.torch_dtype)
            continue
        is_float = spec.torch_dtype.is_floating_point
        how = "Auto" if kind in CONSTANT and is_float and case != FIRST else kind
        drawn = _drawn(how, spec, torch.empty(spec.shape, dtype=torch.float32, device=device), generator)
        if case == "small" and is_float:
            drawn.mul_(_SMALL)
        elif case == BELOW_ZERO and name == first:  # with the others of both signs, sums of products stay as small
            drawn.abs_().add_(0.25).neg_()
        values[name] = drawn.to(spec.torch_dtype)
    return values


def generate(
    kind: str, case: str, written: Collection[str], /, workload: Workload, **values: Any
) -> dict[str, torch.Tensor]:
    """As an op's `inputs`."""
    return draw(kind, case, values[next(iter(workload.present))].device, workload, written)


def _drawn(kind: str, spec: TensorSpec, into: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    is_float = spec.torch_dtype.is_floating_point
    if kind in CONSTANT:
        return into.fill_(kind == "One")
    if kind in ("Normal", "Randn") and is_float:
        return into.normal_(-1.0 if kind == "Normal" else 0.0, generator=generator)
    if kind != "Integer" and is_float:
        return into.uniform_(-1, 1, generator=generator)
    low, high = (0, 2) if spec.dtype == "bool" else (0, 3) if spec.dtype.startswith("uint") else (-2, 3)
    return into.random_(low, high, generator=generator)
