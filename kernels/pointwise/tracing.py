"""Runs a Python function on symbolic values, and notes the outside names that it reads."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from autotune import DefinitionError, UnsupportedError
from autotune.definition.annotations import choices_of

from .formula import Formula
from .promotion import NUMBER_DTYPES
from .values import Value

_RESERVED = ("out", "grad_out", "wanted", "needs", "shapes", "strides")


@dataclass(frozen=True, eq=False)
class Trace:
    signature: inspect.Signature  # with each parameter annotated as `Tensor`, `float`, `int` or `bool`
    result: Value
    formula: Formula
    readers: tuple[Callable[[], Any], ...]  # of the globals and closure cells that the function reaches
    seen: tuple[Any, ...]  # what they gave

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker needs only the formula, and a reader holds all of its module's globals."""
        return Trace, (self.signature, self.result, self.formula, (), ())

    def is_current(self) -> bool:
        for reader, before in zip(self.readers, self.seen, strict=True):
            if (now := reader()) is not before and (type(now) is not type(before) or now != before):
                return False
        return True


def _kind(fused: Callable[..., Any], function: str, parameter: inspect.Parameter) -> str:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD, parameter.POSITIONAL_ONLY):
        raise DefinitionError(f"{function}: every argument of a fused function needs a name, unlike {parameter}")
    if parameter.name in _RESERVED:
        raise DefinitionError(f"{function}: an argument of a fused function cannot be called {parameter.name!r}")
    if parameter.annotation is not parameter.empty:
        words = [each.__name__ for each in choices_of(parameter.annotation, fused) if isinstance(each, type)]
        words += ["Tensor"] * (words == ["Unresolved"] and parameter.default is parameter.empty)
    else:
        words = ["Tensor" if parameter.default is parameter.empty else type(parameter.default).__name__]
        words = ["float"] if words == ["int"] else words  # `slope=1` may well be called with 0.5
    kind = next((each for each in ("Tensor", "float", "int", "bool") if each in words), None)
    if kind is None or parameter.default is None:
        raise DefinitionError(f"{function}: {parameter.name} must be a tensor or a number; close over anything else")
    return kind


def _parameters(function: Callable[..., Any], title: str) -> list[inspect.Parameter]:
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:
        raise DefinitionError(f"{title} has no signature to read; wrap it in a lambda") from None
    return [each.replace(annotation=_kind(function, title, each)) for each in declared]


def trace(function: Callable[..., Any], title: str) -> Trace:
    parameters = _parameters(function, title)
    dtypes = {kind.__name__: dtype for kind, dtype in NUMBER_DTYPES.items()}
    values = {
        each.name: Value("scalar", each.name, dtypes[each.annotation])
        if each.annotation in dtypes
        else Value("tensor", each.name)
        for each in parameters
    }
    try:
        result = function(**values)
    except UnsupportedError as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [each for each in frames if each.filename == frames[0].filename]
        raise UnsupportedError(f"{title}: {error}, at {own[-1].filename}:{own[-1].lineno}") from None
    if not isinstance(result, Value) or result.is_number:
        given = "a number" if isinstance(result, Value) else f"a {type(result).__name__}"
        raise UnsupportedError(f"{title}: a fused function returns one tensor made from its arguments, not {given}")
    readers = tuple(_readers(function, set()))
    seen = tuple(reader() for reader in readers)
    return Trace(inspect.Signature(parameters), result, Formula.of({"out": result}), readers, seen)


def _names(code: CodeType) -> set[str]:
    return {*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))}


def _reader(scope: dict[str, Any], name: str) -> Callable[[], Any]:
    return lambda: scope.get(name)  # Dynamo 2.11 cannot follow a partial of a dict's method


def _readers(function: Any, visited: set[int]) -> Iterator[Callable[[], Any]]:
    """For numbers, text and functions, also those that functions of the same module read."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or id(function) in visited:
        return
    visited.add(id(function))
    scope = function.__globals__
    readers: list[Callable[[], Any]] = [_reader(scope, name) for name in sorted(_names(function.__code__))]
    readers += [partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
    for reader in readers:
        try:
            value = reader()
        except ValueError:  # a cell that is not assigned yet
            continue
        if isinstance(value, int | float | str):
            yield reader
        elif isinstance(value, FunctionType) and inspect.unwrap(value).__module__ == function.__module__:
            yield reader
            yield from _readers(value, visited)
