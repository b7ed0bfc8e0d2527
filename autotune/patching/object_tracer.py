"""Traces what a forward does with a Python object, such as a config: read its attributes or items, call its methods."""

from __future__ import annotations

import inspect
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType
from typing import Any

from torch.compiler import is_dynamo_compiling

from .function_tracer import inline, wrap
from .proxies import FunctionProxy, ObjectProxy
from .report import Declined
from .trace import AFTER_OPAQUE, Trace

MISSING = object()
_FIELDS = (MemberDescriptorType, type(vars(namedtuple("Record", "field"))["field"]))
_DICT_READERS = ("__getitem__", "__contains__", "__iter__", "__len__", "get", "keys", "values", "items")


def has_own_method(target: Any, name: str) -> bool:
    """Whether it has been given one in place of its class's."""
    if is_dynamo_compiling():
        getattr(target, name)  # Dynamo guards on an attribute that is read, and not on a look into `__dict__`
    return name in target.__dict__


@dataclass
class TracedObject:
    """A real object, and the variable that holds it at run time."""

    trace: Trace
    target: Any
    variable: str
    may_be_another: bool = False  # an opaque call came before it was looked up

    def guard_class(self, recheck: bool = True) -> None:
        if recheck and self.may_be_another:
            raise Declined(f"it looks into a submodule {AFTER_OPAQUE}")
        self.trace.guard(f"type({self.variable}) is {self.trace.name_of(type(self.target))}", recheck)

    def passes_over(self, owner: type, name: str) -> bool:
        """Whether to trace the method that this class overrides, and not its own."""
        return False

    def method(self, name: str, after: type | None = None) -> Callable[..., Any]:
        """`after` is the first argument of `super`."""
        self.guard_class()
        classes = type(self.target).__mro__
        if after:  # by identity: a patched class equals its base
            classes = classes[[each is after for each in classes].index(True) + 1 :]
        for owner in classes:
            if name in vars(owner) and not self.passes_over(owner, name):
                if owner is dict and name in _DICT_READERS and _reads_as_dict(type(self.target)):
                    return FunctionProxy(getattr(_Entries(self), name))
                for each in (classes[0], vars(classes[0]).get("_derived_from", owner), owner):
                    if hasattr(each, name):
                        found = self.trace.name_of(getattr(each, name))
                        self.trace.guard(f"{self.trace.name_of(each)}.{name} is {found}", recheck=False)
                bound = () if isinstance(vars(owner)[name], staticmethod) else (ObjectProxy(self),)
                return FunctionProxy(inline, self.trace, getattr(owner, name), *bound)
        raise TypeError(f"{type(self.target).__name__} has no {name}")

    def attribute(self, name: str) -> Any:
        self.guard_class()
        kind = type(self.target)
        declared = next((vars(owner)[name] for owner in kind.__mro__ if name in vars(owner)), None)
        is_shadowed = name in getattr(self.target, "__dict__", ())
        if isinstance(kind.__getattribute__, FunctionType):  # it alone knows what a name stands for
            return self.value(name)
        if type(declared) is property and isinstance(declared.fget, FunctionType):
            # Dynamo would put no guard on `is` of the property itself.
            found, getter = f"{self.trace.name_of(kind)}.{name}", self.trace.name_of(declared.fget)
            self.trace.guard(f"type({found}) is property and {found}.fget is {getter}", recheck=False)
            return inline(self.trace, declared.fget, ObjectProxy(self))
        if (inspect.isroutine(declared) and not isinstance(declared, classmethod)) and not is_shadowed:
            if not isinstance(declared, FunctionType | staticmethod) and name not in _DICT_READERS:
                raise Declined(f"it uses {kind.__name__}.{name}, which tracing cannot follow")
            if hasattr(self.target, "__dict__"):
                self.trace.guard(f"not {self.trace.name_of(has_own_method)}({self.variable}, {name!r})")
            return self.method(name)
        if hasattr(declared, "__get__") and not isinstance(declared, _FIELDS) and not is_shadowed:
            raise Declined(f"it uses the descriptor {name}")
        return self.value(name)

    def value(self, name: str) -> Any:
        """An attribute that is neither a method nor a property."""
        trace, value = self.trace, getattr(self.target, name, MISSING)
        if trace.opaque_calls:
            raise Declined(f"it reads the attribute {name} {AFTER_OPAQUE}")
        if value is MISSING:
            trace.guard(f"not hasattr({self.variable}, {name!r})")
            raise AttributeError(f"{type(self.target).__name__} has no attribute {name!r}")
        source = f"getattr({self.variable}, {name!r}, {trace.name_of(MISSING)})"
        return wrap(trace, value, source, f"the attribute {name}")

    def item(self, key: Any) -> Any:
        return self.method("__getitem__")(key)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise TypeError(f"{type(self.target).__name__} is not callable")


def _reads_as_dict(kind: type) -> bool:
    return kind is OrderedDict or all(getattr(kind, name) is getattr(dict, name) for name in _DICT_READERS[:3])


class _Entries(Mapping[Any, Any]):
    """A dict's. Only those that the forward reads are guarded."""

    def __init__(self, owner: TracedObject) -> None:
        self.__owner = owner

    def __guard(self, condition: str, keys: tuple[Any, ...]) -> None:
        if self.__owner.trace.opaque_calls:
            raise Declined(f"it reads a dict {AFTER_OPAQUE}")
        if not all(type(key) in (str, int) for key in keys):
            raise Declined("it uses a dict whose keys are neither text nor integers")
        self.__owner.trace.guard(condition)

    def __contains__(self, key: Any) -> bool:
        found = type(key) in (str, int) and key in self.__owner.target
        self.__guard(f"{key!r} {'in' if found else 'not in'} {self.__owner.variable}", (key,))
        return found

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        owner = self.__owner
        return wrap(owner.trace, owner.target[key], f"{owner.variable}[{key!r}]", f"the entry {key}")

    def __iter__(self) -> Iterator[Any]:
        keys = tuple(self.__owner.target)
        self.__guard(f"tuple({self.__owner.variable}) == {keys!r}", keys)
        return iter(keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)
