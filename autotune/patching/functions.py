"""Puts ops in place of the PyTorch functions that a module's own code calls, such as `F.linear`.

The code is not changed. A copy of its function runs with globals that give the op in place of the function.
That works whatever the code does, and so serves the forwards that cannot be traced. A helper that computes a pattern
is replaced in the same way.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module

from ..core.torch_private import dynamo_callback
from ..runtime.watching import is_watched
from . import bytecode
from .calls import call_op
from .declarations import is_part_of_layer, stand_in
from .helpers import patterns_in, with_patterns
from .metaclass import disguised
from .module_tracer import has_global_hooks, has_own_call, is_generated, is_plain

_LIBRARIES = ("torch", "autotune", "autotune_kernels")


def is_library_code(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _paths(function: FunctionType) -> Iterator[list[Any]]:
    """What its dotted names stand for, as `[torch, torch.nn, F, F.linear]`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for first, *rest in bytecode.dotted_names(function.__code__):
        path = [cell_contents(cells[first]) if first in cells else function.__globals__.get(first)]
        while rest and isinstance(path[-1], ModuleType):
            path.append(vars(path[-1]).get(rest.pop(0)))  # `getattr` would make a lazy package import
        yield path


def cell_contents(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


def _named(function: Any, seen: set[Any], kind: type = object) -> Iterator[Any]:
    """What it names, and what its helpers and the methods of `kind` that it uses do."""
    if type(function) is not FunctionType or function in seen:
        return
    seen.add(function)
    named = [path[-1] for path in _paths(function)]
    yield from named
    helpers = [each for each in map(_code_of, named) if type(each) is FunctionType and not is_library_code(each)]
    names = {name for dotted in bytecode.dotted_names(function.__code__) for name in dotted[1:2]}
    methods = [_method(owner, name) for owner in kind.__mro__ for name in names & vars(owner).keys()]
    for each in (*helpers, *methods):
        yield from _named(each, seen, kind)


def _code_of(helper: Any) -> Any:
    """Some libraries wrap a helper in a module, so that they can exchange it."""
    if not isinstance(helper, Module) or helper._modules or type(forward := type(helper).forward) is not FunctionType:
        return helper
    return helper if bytecode.needs_own_globals(forward.__code__) else forward


def _patterns_of(value: Any) -> tuple[str, ...]:
    return patterns_in(value) if type(value) is FunctionType and not is_library_code(value) else ()


def _calls_any(function: Any, kind: type = object) -> bool:
    """Whether it may come to a registered function, or to a helper that computes a pattern."""
    return any(stand_in(each) or _patterns_of(each) for each in _named(function, set(), kind))


def patterns_in_helpers(kind: type[Module]) -> list[str]:
    return [name for each in _named(kind.forward, set(), kind) for name in _patterns_of(each)]


def _method(owner: type, name: str) -> Any:
    found = vars(owner)[name]
    return (
        None if owner is Module or is_generated(found) or is_part_of_layer(owner) else getattr(found, "__func__", found)
    )


def class_calls_any(kind: type[Module]) -> bool:
    """Whether its forward may come to a registered function, other than in a submodule."""
    return _calls_any(kind.forward, kind)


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
    if type(function) is not FunctionType:
        return function
    copy = _redirected(function, function.__code__)
    if copy.__defaults__ is not function.__defaults__ or copy.__kwdefaults__ is not function.__kwdefaults__:
        copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


@lru_cache(maxsize=1024)
def _redirected(function: FunctionType, code: CodeType) -> FunctionType:
    """Keyed by the code too, which notebooks reload in place."""
    table: dict[int, Any] = {}
    for *namespaces, last in () if is_library_code(function) else _paths(function):
        if op := stand_in(last):
            table[id(last)] = replica_of(last, table, partial(call_op, op, last))
        elif _patterns_of(last):
            table[id(last)] = replica_of(last, table, with_patterns(last))
        elif type(last) is FunctionType and not is_library_code(last) and _calls_any(last):
            table[id(last)] = replica_of(last, table, partial(_call_redirected, last))
        elif isinstance(last, Module) and not is_library_code(code_of := _code_of(last)) and _calls_any(code_of):
            table[id(last)] = replica_of(last, table, partial(_call_module, last))
        else:
            continue
        table |= {id(namespace): replica_of(namespace, table) for namespace in namespaces}
    if not table or bytecode.needs_own_globals(code):
        return function
    cells = [
        CellType(table[key]) if (key := id(cell_contents(cell))) in table else cell
        for cell in function.__closure__ or ()
    ]
    return FunctionType(code, _Globals(function, table), closure=tuple(cells))


def _call_redirected(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    return redirected(function)(*args, **kwargs)


def _call_module(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    if has_global_hooks() or not is_plain(module) or has_own_call(type(module)):
        return module(*args, **kwargs)
    return redirected(type(module).forward)(module, *args, **kwargs)


def replica_of(real: Any, table: dict[int, Any], call: Any = None) -> Any:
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
