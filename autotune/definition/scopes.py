"""The names that a function's string annotations can mean."""

from __future__ import annotations

import ast
import builtins
import collections.abc
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

_USUAL_HOMES = (typing, collections.abc, torch, torch.nn)


class Scope(dict[str, Any]):
    """Serves as the locals of `eval`. Each name is looked up when it is first needed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        function = inspect.unwrap(function)
        while isinstance(function, partial):
            function = inspect.unwrap(function.func)
        self._function = function
        self.module: str = getattr(function, "__module__", "")
        module = sys.modules.get(self.module)
        self._globals: dict[str, Any] = getattr(function, "__globals__", vars(module) if module else {})

    def __missing__(self, name: str) -> Any:
        for names in self._namespaces(name):
            if name in names:
                return self.setdefault(name, names[name])
        raise KeyError(name)

    def _namespaces(self, name: str) -> Iterator[Mapping[str, Any]]:
        yield {each.__name__: each for each in getattr(self._function, "__type_params__", ())}
        if "." in getattr(self._function, "__qualname__", ""):
            yield from self._enclosing()
        yield from (self._globals, vars(builtins), {"torch": torch})
        yield self._not_yet_run(name)
        yield from map(vars, _USUAL_HOMES)

    def _enclosing(self) -> Iterator[Mapping[str, Any]]:
        """The locals of the functions and classes around it, which are still running when it is decorated."""
        code, frame = getattr(self._function, "__code__", None), inspect.currentframe()
        while frame is not None and code is not None:
            if any(constant is code for constant in frame.f_code.co_consts):
                yield frame.f_locals
                code = frame.f_code
            frame = frame.f_back

    def _not_yet_run(self, name: str) -> dict[str, Any]:
        """Runs the import or alias that binds `name`, under `if TYPE_CHECKING` or further down, in this scope."""
        for statement in _top_level(self._globals.get("__file__", "")):
            if _narrow(statement, name):
                self[name] = object  # an alias may refer to itself
                try:
                    exec(compile(ast.Module([statement], []), "<annotation>", "exec"), dict(self._globals), self)
                except Exception:  # it may be guarded because it cannot be imported
                    del self[name]
                else:
                    return self
        return {}


def _top_level(path: str) -> Iterator[ast.stmt]:
    try:
        module = ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for statement in module.body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test).endswith("TYPE_CHECKING"):
            yield from statement.body
        else:
            yield statement


def _narrow(statement: ast.stmt, name: str) -> bool:
    """Whether it is an import or an alias that binds `name`. An import is left with no other names."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        statement.names = [each for each in statement.names if name == (each.asname or each.name.partition(".")[0])]
        return bool(statement.names)
    if type(statement).__name__ not in ("Assign", "AnnAssign", "TypeAlias"):  # the last is new in Python 3.12
        return False
    targets = (each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.Name))
    return any(each.id == name and isinstance(each.ctx, ast.Store) for each in targets)
