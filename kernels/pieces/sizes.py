"""Constants and arithmetic that every family's configs need. It does not import TileLang."""

import platform

import torch

from autotune import Device

from .types import Index

FLOATS = ("float16", "bfloat16", "float32")
"""The floats that kernels take."""
TF32_TOLERANCE = (4e-3, 0, 4e-3)
"""That of float16, which keeps as many bits."""
WARP = 32
HALF_VECTOR = 16
"""The float16 values that half_vectors.py converts at once."""


def converts_halves() -> bool:
    """Whether this processor can run half_vectors.py. All that have AVX2 have F16C."""
    return platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def is_hopper_or_later(device: Device) -> bool:
    """Such a card has clusters, and may start a launch while the one before it ends."""
    return int(device.arch.removeprefix("sm_").rstrip("af")) >= 90


def ceil_div(size: Index, part: Index) -> Index:
    """Of numbers, or of a kernel's expressions."""
    return (size + (part - 1)) // part
