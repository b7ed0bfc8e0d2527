"""Changes a module's class. The object stays, and with it its parameters, its hooks and every reference to it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from ..core import torch_private
from . import declarations
from .metaclass import ReplacementMeta
from .report import Declined


def swap_layer(module: Module, theirs: type[Module], ours: type[Module]) -> None:
    if not torch_private.knows_layers:
        raise Declined("this version of PyTorch builds its layers in another way")
    if "forward" in vars(module):
        raise Declined("its forward was replaced on the instance")
    if type(module).forward not in (theirs.forward, ours.forward):
        raise Declined("its class has its own forward")
    if isinstance(module, LazyModuleMixin):
        raise Declined("it is lazy, and its first call will change its class")
    if isinstance(module, ours):
        return
    original: Any = parametrize.type_before_parametrizations(module)
    swapped = ours if original is theirs else _tuned_subclass(original)
    if parametrize.is_parametrized(module):
        # Removing a parametrization expects its generated class on top, and copies of the module share the old one.
        swapped = type(type(module).__name__, (swapped,), dict(vars(type(module))))
    module.__class__ = swapped


@cache
def _tuned_subclass(original: Any) -> type[Module]:
    ours = next(ours for theirs, ours in declarations.layers().items() if issubclass(original, theirs))
    return derive(original, _new_tuned, mixins=(ours,))


def _new_tuned(original: Any) -> Module:
    """Pickles name this function."""
    return object.__new__(_tuned_subclass(original))


def derive(
    original: type[Module], new: Callable[[type[Module]], Module], mixins: tuple[type, ...] = (), **members: Any
) -> type[Module]:
    """An equal subclass of the same name. Pickle cannot find it by that, so it is told to call `new(original)`."""
    if original.__reduce_ex__ is not object.__reduce_ex__ or original.__reduce__ is not object.__reduce__:
        raise Declined("its class has its own way of pickling")

    def reduce(self: Module, protocol: int) -> Any:
        default = object.__reduce_ex__(self, 2)
        return (new, (original,), *default[2:]) if type(self) is derived else default

    members |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    try:
        members["__reduce_ex__"] = reduce
        theirs: Any = type(original)
        derived = _metaclass(theirs)(original.__name__, (original, *mixins), members, replaces=original)
    except TypeError as error:
        raise Declined(f"its class cannot be subclassed: {error}") from None
    return derived


@cache
def _metaclass(theirs: type) -> Any:
    if issubclass(theirs, ReplacementMeta):
        return theirs
    return (
        ReplacementMeta if issubclass(ReplacementMeta, theirs) else type(theirs.__name__, (ReplacementMeta, theirs), {})
    )
