"""PyTorch's global switches that can be part of a workload."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Mode(NamedTuple):
    read: Callable[[], bool]
    write: Callable[[bool], None]
    dtypes: tuple[str, ...] = ()  # if given, the switch is off in a workload that has none of them


def _precision_mode(backend: object) -> Mode:
    return Mode(
        lambda: getattr(backend, "fp32_precision", None) == "tf32",
        lambda on: setattr(backend, "fp32_precision", "tf32" if on else "ieee"),
        ("float32", "complex64"),
    )


MODES = {
    "tf32": _precision_mode(torch.backends.cuda.matmul),
    "conv_tf32": _precision_mode(getattr(torch.backends.cudnn, "conv", None)),
    "deterministic": Mode(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
}
