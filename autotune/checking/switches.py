"""PyTorch's process-wide switches that change what a reference computes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from ..definition.modes import MODES

# Below `torch.backends`, each parent before those that inherit from it.
_ATTRIBUTES = (
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.enabled",
    "mkldnn.enabled",
)


def _place(attribute: str) -> tuple[Any, str]:
    *path, name = attribute.split(".")
    return reduce(getattr, path, torch.backends), name


def read() -> dict[str, Any]:
    attributes = {each: getattr(*_place(each)) for each in _ATTRIBUTES}
    return {**attributes, **{name: mode.read() for name, mode in MODES.items()}, "dtype": torch.get_default_dtype()}


def write(switches: Mapping[str, Any]) -> None:
    for each in _ATTRIBUTES:
        if getattr(*_place(each)) != switches[each]:
            setattr(*_place(each), switches[each])
    for name, mode in MODES.items():
        if mode.read() != switches[name]:  # one of them imports Inductor
            mode.write(switches[name])
    torch.set_default_dtype(switches["dtype"])
