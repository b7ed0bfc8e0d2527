"""What a traced forward sees in place of objects, classes and functions, and the built-ins that take them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Protocol

from torch import Tensor

from . import metadata
from .report import Declined
from .trace import TensorProxy


class Handler(Protocol):
    """Gets all that a forward does with a `ObjectProxy`."""

    target: Any
    variable: str

    def guard_class(self) -> None: ...
    def attribute(self, name: str) -> Any: ...
    def method(self, name: str, after: type | None = None) -> Callable[..., Any]: ...
    def item(self, key: Any) -> Any: ...
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


def _traced(proxy: ObjectProxy) -> Handler:
    return object.__getattribute__(proxy, "traced")


def variable_of(proxy: ObjectProxy) -> str:
    return _traced(proxy).variable


class Incomparable:
    """Two proxies for one thing are different objects, so comparing them would give a wrong answer."""

    def __refuse(self, *_: Any) -> NoReturn:
        raise Declined("it compares or prints a module or a function")

    __eq__ = __hash__ = __contains__ = __repr__ = __refuse


class FunctionProxy(Incomparable):
    def __init__(self, function: Callable[..., Any], *leading: Any) -> None:
        self.__function = partial(function, *leading)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__function(*args, **kwargs)


class ObjectProxy(Incomparable):
    """For a module, a config or a dict. It has no attributes of its own that could hide theirs."""

    def __init__(self, traced: Handler) -> None:
        self.traced = traced

    def __getattribute__(self, name: str) -> Any:
        return ObjectProxy if name == "__class__" else _traced(self).attribute(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _traced(self).call(args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _traced(self).item(key)

    def __iter__(self) -> Any:
        return _traced(self).method("__iter__")()

    def __contains__(self, key: Any) -> bool:  # type: ignore[override]
        if not isinstance(_traced(self).target, dict):
            raise Declined("it compares or prints a module or a function")
        return _traced(self).method("__contains__")(key)

    def __len__(self) -> int:
        return _traced(self).method("__len__")()

    def __bool__(self) -> bool:
        traced = _traced(self)
        traced.guard_class()
        for name in ("__bool__", "__len__"):
            if hasattr(type(traced.target), name):
                return bool(traced.method(name)())
        return True


class ClassProxy(Incomparable):
    """Serves only as an argument of `super` and `isinstance`, unless it is given something to call."""

    def __init__(self, real: type, call: Callable[..., Any] | None = None) -> None:
        self._class, self._call = real, call or self._refuse

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Declined(f"it uses the class {self._class.__name__}")

    __getattr__ = _refuse


class _Super:
    def __init__(self, after: ClassProxy | None = None, instance: ObjectProxy | None = None) -> None:
        if after is None or instance is None:
            frame = sys._getframe(1)
            self.__after, instance = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        else:
            self.__after = after._class
        self.__traced = _traced(instance)

    def __getattr__(self, name: str) -> Any:
        return self.__traced.method(name, self.__after)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    if type(owner) is not ObjectProxy or name.startswith("__"):
        raise Declined(f"it looks up {name} by name")
    return getattr(owner, name, *default)


def _hasattr(owner: Any, name: str) -> bool:
    return _getattr(owner, name, NotImplemented) is not NotImplemented


def _isinstance(value: Any, classes: Any) -> bool:
    classes = classes if type(classes) is tuple else (classes,)
    classes = tuple(each._class if type(each) is ClassProxy else each for each in classes)
    if type(value) is ObjectProxy:
        _traced(value).guard_class()
        return isinstance(_traced(value).target, classes)
    if isinstance(value, Incomparable):
        raise Declined("it tests the type of a function or a class")
    if type(value) is not TensorProxy:
        return isinstance(value, classes)
    if "known" not in value.node.meta:  # only arguments, attributes and their sizes are
        raise Declined("it tests the type of a computed value")
    if issubclass(Tensor, classes) and not metadata.known(value.node):
        return True
    return value.decide(isinstance, classes)


BUILTINS = {"super": _Super, "getattr": _getattr, "hasattr": _hasattr, "isinstance": _isinstance}
