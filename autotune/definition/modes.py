"""PyTorch's global switches that can be part of a workload."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Mode(NamedTuple):
    read: Callable[[], bool]
    write: Callable[[bool], None]
    dtypes: tuple[str, ...] = ()  # if given, the switch is off in a workload that has none of them


def _precision_mode(operation: str) -> Mode:
    """Every call reads it, and the attributes of `torch.backends` take a microsecond."""
    read = torch._C._get_fp32_precision_getter

    def write(on: bool) -> None:
        torch._C._set_fp32_precision_setter("cuda", operation, "tf32" if on else "ieee")

    return Mode(lambda: read("cuda", operation) == "tf32", write, ("float32", "complex64"))


MODES = {
    "tf32": _precision_mode("matmul"),
    "conv_tf32": _precision_mode("conv"),
    "deterministic": Mode(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "cudnn_deterministic": Mode(torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
}
