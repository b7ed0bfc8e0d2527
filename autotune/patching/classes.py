"""Changes a module's class. The object stays, and with it its parameters, its hooks and every reference to it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from ..core import torch_private
from . import bytecode, declarations
from .functions import is_library_code, redirected_methods
from .metaclass import ReplacementMeta, original_of
from .report import Declined


def swap_layer(module: Module, theirs: type[Module], ours: type[Module]) -> None:
    """For a module that has the forward of `theirs`."""
    check_changeable(module, torch_private.knows_layers)
    if isinstance(module, ours):
        return
    original: Any = parametrize.type_before_parametrizations(module)
    swapped = ours if original is theirs else _tuned_subclass(original)
    module.__class__ = _with_base(type(module), swapped) if parametrize.is_parametrized(module) else swapped


def check_changeable(module: Module, knows_version: bool) -> None:
    if not knows_version:
        raise Declined("this version of PyTorch builds its modules in another way")
    if "forward" in vars(module):
        raise Declined("its forward was replaced on the instance")
    if isinstance(module, LazyModuleMixin):
        raise Declined("it is lazy, and its first call will change its class")


def _with_base(generated: type, *bases: type) -> type[Module]:
    """Removing a parametrization expects its generated class on top, and copies of the module share the old one."""
    return type(generated.__name__, bases, {**vars(generated), "_is_generated": True})


def unpatched(kind: Any, keeps_layers: bool = False) -> Any:
    """The class that a module had before `patch`, under whatever classes PyTorch has since generated on top."""
    if "_derived_from" in vars(kind):
        return unpatched(kind._derived_from, keeps_layers)
    if "_is_generated" in vars(kind) and isinstance(kind, ReplacementMeta):
        bases = [unpatched(base, keeps_layers) for base in kind.__bases__]
        return kind if all(map(operator.is_, bases, kind.__bases__)) else _with_base(kind, *bases)
    return kind if keeps_layers else original_of(kind)


def class_before(module: Module) -> Any:
    """A layer that was built from one of our classes keeps that."""
    return unpatched(type(module), keeps_layers=id(module) in declarations.constructed)


def layer_mixins(original: type[Module]) -> tuple[type[Module], ...]:
    """Our layer, if the class derives from the one that it replaces. It goes between the two."""
    ours = next((ours for theirs, ours in declarations.layers().items() if issubclass(original, theirs)), None)
    return () if ours is None or issubclass(original, ours) else (ours,)


@cache
def _tuned_subclass(original: Any) -> type[Module]:
    return derive(original, (_new_tuned, (original,)), layer_mixins(original), **redirected_methods(original))


def _new_tuned(original: Any) -> Module:
    """Pickles name this function."""
    return object.__new__(_tuned_subclass(original))


def derive(
    original: type[Module], new: tuple[Callable[..., Module], Any], mixins: tuple[type, ...] = (), **members: Any
) -> type[Module]:
    """An equal subclass of the same name. Pickle cannot find it by that, so it gets `new`: a function and arguments."""
    if original.__reduce_ex__ is not object.__reduce_ex__ or original.__reduce__ is not object.__reduce__:
        raise Declined("its class has its own way of pickling")
    makers: Any = (each for each in type(original).__mro__ if each not in ReplacementMeta.__mro__)
    if any(vars(each).keys() & {"__new__", "__init__"} for each in makers):
        raise Declined("its metaclass would hear of a new class")
    if _goes_above_own_type(original):
        raise Declined("its class calls super(type(self), self), which no subclass can do")
    if (
        "forward" in members
        and not getattr(members["forward"], "is_redecorated", False)
        and inspect.isfunction(original.forward)
        and bytecode.reads_own_forward(original.forward.__code__)
    ):
        raise Declined("its forward asks whether a subclass has overridden it")

    def reduce(self: Module, protocol: int) -> Any:
        default = object.__reduce_ex__(self, 2)
        return (*new, *default[2:]) if type(self) is derived else default

    members |= {name: getattr(original, name) for name in ("__qualname__", "__doc__")}
    members["__module__"] = vars(original).get("__module__", original.__module__)  # a layer's is no plain text
    try:
        members |= {"__reduce_ex__": reduce, "_derived_from": original}
        theirs: Any = type(original)
        derived = _metaclass(theirs)(original.__name__, (_Unannounced, original, *mixins), members, replaces=original)
    except TypeError as error:
        raise Declined(f"its class cannot be subclassed: {error}") from None
    return derived


class _Unannounced(Module):
    """A derived class is no new kind of module, and a registry of those must not hear of it."""

    def __init_subclass__(cls, **options: Any) -> None:
        if "_derived_from" not in vars(cls):
            super().__init_subclass__(**options)


def _goes_above_own_type(kind: type) -> bool:
    methods = (member for owner in kind.__mro__ for member in vars(owner).values() if type(member) is FunctionType)
    return any(bytecode.goes_above_own_type(each.__code__) for each in methods if not is_library_code(each))


@cache
def _metaclass(theirs: type) -> Any:
    if issubclass(theirs, ReplacementMeta):
        return theirs
    return (
        ReplacementMeta if issubclass(ReplacementMeta, theirs) else type(theirs.__name__, (ReplacementMeta, theirs), {})
    )
