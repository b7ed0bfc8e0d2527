"""What the kernels are checked on, and how close they must come. The references are the ops' own bodies."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..pieces.sizes import TF32_TOLERANCE


def tolerance(tf32: bool) -> tuple[float, float, float] | None:
    """None leaves it at the dtype's own."""
    return TF32_TOLERANCE if tf32 else None


def _ignored_addend(input: Tensor) -> dict[str, Tensor | float]:
    return {"input": torch.full_like(input, torch.nan), "beta": 0.0} if input.is_floating_point() else {}


ADDMM_INPUTS: dict[str, Callable[..., dict[str, Tensor | float]]] = {
    "typical": lambda: {},
    "scaled": lambda: {"beta": -3.0, "alpha": 0.5},
    "ignored": _ignored_addend,
}
