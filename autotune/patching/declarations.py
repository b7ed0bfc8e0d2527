"""How an op family declares its layers, and what it can fuse."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import Module

from ..core.errors import DefinitionError
from ..definition.families import import_layers
from .identity_tests import adapt_pytorch
from .likeness import Alike, original_of

Registered = TypeVar("Registered", bound=type)


class Layer(metaclass=Alike):
    """The first base of a layer: `class Linear(autotune.Layer, torch.nn.Linear, replaces=torch.nn.Linear)`.

    A layer may add no state, since `patch` only changes the class of PyTorch's layer.
    """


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

    layers: tuple[type[Module], ...]
    steps: tuple[Step, ...]
    run: Callable[..., torch.Tensor]
    accepts: Callable[..., bool] | None = None

    @property
    def name(self) -> str:
        return " + ".join(step.name for step in self.steps)


_layers: dict[type[Module], type[Module]] = {}
_fusions: list[Fusion] = []


def register_layer(layer: Registered) -> Registered:
    """Have `patch` use this class in place of the one that it `replaces`. It may serve as a decorator."""
    if not (isinstance(layer, Alike) and issubclass(layer, Module)) or original_of(layer) is layer:
        raise DefinitionError(f"declare {layer!r} as `class Ours(autotune.Layer, Theirs, replaces=Theirs)`")
    adapt_pytorch()
    _layers[original_of(layer)] = layer
    return layer


def register_fusion(fusion: Fusion) -> None:
    """Have `patch(model, fuse=True)` look for this fusion."""
    if not isinstance(fusion, Fusion):
        raise DefinitionError(f"register_fusion takes an autotune.Fusion, not {fusion!r}")
    _fusions.append(fusion)


def layers() -> dict[type[Module], type[Module]]:
    """Each layer that is replaced, and its replacement. A subclass comes before its bases."""
    import_layers()
    return dict(sorted(_layers.items(), key=lambda pair: -len(pair[0].__mro__)))


def fusions() -> tuple[Fusion, ...]:
    import_layers()
    return tuple(_fusions)
