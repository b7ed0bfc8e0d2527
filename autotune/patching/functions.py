"""Puts ops in place of the PyTorch functions that a module's own code calls, such as `F.linear`.

The code is not changed. A copy of its function runs with globals that give the op in place of the function.
That works whatever the code does, and so serves the forwards that cannot be traced.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module

from ..core.errors import ArgumentError, UnsupportedError
from ..core.torch_private import dynamo_callback
from ..runtime import settings
from ..runtime.watching import count_torch_call, is_watched
from . import bytecode
from .declarations import is_part_of_layer, stand_in
from .metaclass import disguised
from .module_tracer import is_generated

_LIBRARIES = ("torch", "autotune", "autotune_kernels")


def attempt(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """None if the op refuses the arguments. PyTorch may take them, and otherwise raises what it always did."""
    try:
        return run(*args, **kwargs)
    except (ArgumentError, UnsupportedError, TypeError):
        if not settings.current().allow_torch:
            raise
        return None


def call_op(op: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `attempt`, which is written out to save a call."""
    try:
        return op(*args, **kwargs)
    except (ArgumentError, UnsupportedError, TypeError):
        if not settings.current().allow_torch:
            raise
    count_torch_call()
    return function(*args, **kwargs)


def is_library_code(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _paths(function: FunctionType) -> Iterator[list[Any]]:
    """What its dotted names stand for, as `[torch, torch.nn, F, F.linear]`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for first, *rest in bytecode.dotted_names(function.__code__):
        path = [_contents(cells[first]) if first in cells else function.__globals__.get(first)]
        while rest and isinstance(path[-1], ModuleType):
            path.append(vars(path[-1]).get(rest.pop(0)))  # `getattr` would make a lazy package import
        yield path


def _contents(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


def _calls_any(function: Any, seen: set[Any], kind: type = object) -> bool:
    """Whether it names a registered function, or a helper or a method of `kind` that does."""
    if type(function) is not FunctionType or function in seen:
        return False
    seen.add(function)
    named = [path[-1] for path in _paths(function)]
    helpers = [each for each in named if type(each) is FunctionType and not is_library_code(each)]
    names = {name for dotted in bytecode.dotted_names(function.__code__) for name in dotted[1:2]}
    methods = [_method(owner, name) for owner in kind.__mro__ for name in names & vars(owner).keys()]
    return any(map(stand_in, named)) or any(_calls_any(each, seen, kind) for each in (*helpers, *methods))


def _method(owner: type, name: str) -> Any:
    found = vars(owner)[name]
    return (
        None if owner is Module or is_generated(found) or is_part_of_layer(owner) else getattr(found, "__func__", found)
    )


def class_calls_any(kind: type[Module]) -> bool:
    """Whether its forward may come to a registered function, other than in a submodule."""
    return _calls_any(kind.forward, set(), kind)


def redirected_methods(kind: type[Module]) -> dict[str, Any]:
    """Overrides for those of its methods, other than `forward`, that name a registered function."""
    declared = {name: member for owner in reversed(kind.__mro__) for name, member in vars(owner).items()}
    return {
        name: _override(kind, name)
        for name, member in declared.items()
        if type(member) is FunctionType and name != "forward" and not name.startswith("__")
        if not is_library_code(member) and redirected(member) is not member
    }


def _override(kind: type[Module], name: str) -> Any:
    choose = on_ops  # the method gets other globals

    def template(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return choose(getattr(kind, name))(self, *args, **kwargs)

    method = disguised(template, getattr(kind, name))
    method.generated = method
    return method


def on_ops(function: Any) -> Any:
    """What to call now in its place. Dynamo can read only real globals, so it gets the function itself."""
    return function if is_compiling() or dynamo_callback() or is_watched(False) else redirected(function)


def redirected(function: Any) -> Any:
    """The function itself, if it names no registered function or would notice the change."""
    return _redirected(function, function.__code__) if type(function) is FunctionType else function


@lru_cache(maxsize=1024)
def _redirected(function: FunctionType, code: CodeType) -> FunctionType:
    """Keyed by the code too, which notebooks reload in place."""
    table: dict[int, Any] = {}
    for *namespaces, last in () if is_library_code(function) else _paths(function):
        if op := stand_in(last):
            table[id(last)] = _stand_in(last, table, partial(call_op, op, last))
        elif type(last) is FunctionType and not is_library_code(last) and _calls_any(last, set()):
            table[id(last)] = _stand_in(last, table, partial(_call_redirected, last))
        else:
            continue
        table |= {id(namespace): _stand_in(namespace, table) for namespace in namespaces}
    if not table or bytecode.needs_own_globals(code):
        return function
    cells = [
        CellType(table[key]) if (key := id(_contents(cell))) in table else cell for cell in function.__closure__ or ()
    ]
    copy = FunctionType(code, _Globals(function, table), None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _call_redirected(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    return redirected(function)(*args, **kwargs)


def _stand_in(real: Any, table: dict[int, Any], call: Any = None) -> Any:
    """Equals `real`, and has its attributes, or their stand-ins."""

    def attribute(_: Any, name: str) -> Any:
        if name == "__reduce_ex__":  # the forward may have kept it in its module
            return lambda protocol: (operator.getitem, ((real,), 0))
        return table.get(id(found := getattr(real, name)), found)

    members = {
        "__getattribute__": attribute,
        "__setattr__": lambda _, name, value: setattr(real, name, value),
        "__delattr__": lambda _, name: delattr(real, name),
        "__call__": staticmethod(call),
        "__eq__": lambda _, other: real == other,
        "__hash__": lambda _: hash(real),
        "__repr__": lambda _: repr(real),
    }
    return type("StandIn", (), members)()


class _Globals(dict[str, Any]):
    """Holds only what the interpreter reads directly, so that all else is read from the real ones, as it is now."""

    def __init__(self, function: Any, table: dict[int, Any]) -> None:
        self.real, self.builtins, self.table = function.__globals__, function.__builtins__, table
        super().__init__(
            {name: self.real[name] for name in ("__name__", "__package__", "__spec__") if name in self.real}
        )

    def __missing__(self, name: str) -> Any:
        found = self.real[name] if name in self.real else self.builtins[name]
        return self.table.get(id(found), found)
