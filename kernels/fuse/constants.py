"""Finds the globals and closed-over names that a function reads. Their values are built into its kernels."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType

Reader = Callable[[], object]
"""Gives the present value of one name."""


def readers_of(function: Callable[..., object], visited: set[int]) -> Iterator[Reader]:
    """For numbers, text and functions, also those that functions of the same module read."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or id(function) in visited:
        return
    visited.add(id(function))
    readers = [_global_reader(function.__globals__, name) for name in sorted(_names(function.__code__))]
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
            yield from readers_of(value, visited)


def _names(code: CodeType) -> set[str]:
    return {*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))}


def _global_reader(scope: dict[str, object], name: str) -> Reader:
    return lambda: scope.get(name)  # Dynamo 2.11 cannot follow a partial of a dict's method
