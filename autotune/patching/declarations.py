"""How an op family describes its layers, and what it can fuse."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .identity_tests import adapt_pytorch
from .likeness import Alike


class Layer(metaclass=Alike):
    """The first base of a layer. It adds no state, so that PyTorch's layer becomes ours by a change of class."""

    def __setstate__(self, state: Any) -> None:
        adapt_pytorch()  # unpickling imports only the layer's own module
        super().__setstate__(state)  # type: ignore[misc]


@dataclass(frozen=True)
class Step:
    """A pointwise operation with no options. A spelling is a function, a layer class or the name of a tensor method.

    A binary step is commutative: the running value may be either of its operands.
    """

    name: str
    spellings: tuple[Any, ...]
    binary: bool = False


@dataclass(frozen=True)
class Fusion:
    """A layer that returns a new tensor, and the steps that follow it, as one call.

    `run` and `accepts` take the layer, its input, and the other operand of each binary step. Where `accepts` gives
    False, that call runs the layer and the steps as they were written.
    """

    layers: tuple[type[torch.nn.Module], ...]
    steps: tuple[Step, ...]
    run: Callable[..., torch.Tensor]
    accepts: Callable[..., bool] | None = None

    @property
    def name(self) -> str:
        return " + ".join(step.name for step in self.steps)


def layers() -> dict[type[torch.nn.Module], type[torch.nn.Module]]:
    """Each PyTorch layer that a family replaces, and its replacement."""
    from autotune_kernels.layers import LAYERS  # not at the top: the families import this module

    return LAYERS


def fusions() -> tuple[Fusion, ...]:
    from autotune_kernels.layers import FUSIONS

    return FUSIONS
