"""An op's arguments, read from its reference's signature."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from types import NoneType
from typing import Any, Literal

import torch

from ..core.errors import ArgumentError, DefinitionError, suggest
from .annotations import Choices, Several, Unresolved, choices_of

REQUIRED = inspect.Parameter.empty
_CONVERTERS: dict[str, Callable[[Any], Any]] = {"bool": bool, "int": int, "float": float}
_TYPE_NAMES = {torch.Tensor: "Tensor", float: "float", int: "int", bool: "bool", str: "str", torch.dtype: "ScalarType"}
"""A union has the first of these that it allows."""


@dataclass(frozen=True)
class Argument:
    name: str
    kind: Literal["tensor", "static", "scalar"]
    type: str | None  # in torch.library's words (Tensor, int, int[], ...), or None where it cannot be told
    optional: bool
    default: Any
    keyword_only: bool
    needs_list: bool = False  # as `list[int]` does, and `int | list[int]` does not
    takes_text: bool = False  # as `int | str` does, whose type is int
    enum: builtins.type[Enum] | None = None

    def normalise(self, value: Any) -> Any:
        """One spelling for equal values, so that `1` and `True` or a list and a tuple share a key."""
        if isinstance(value, list | tuple):
            if self.kind == "scalar":
                raise ArgumentError(f"{self.name} must be one {self.type}, not {list(value)!r}")
            return tuple(map(self.normalise, value))
        if isinstance(value, torch.dtype) or (value is None and (self.optional or self.kind == "static")):
            return value
        if self.enum is not None:
            return _member(self.name, self.enum, value)
        if self.takes_text and isinstance(value, str):
            return value
        if self.type == "int[]" and isinstance(value, Integral):  # NumPy's too
            return int(value)
        convert = _CONVERTERS.get(self.type or "")
        if convert is None and isinstance(value, int | float | str):
            return value
        if convert is not None and not isinstance(value, str | None):
            try:
                if convert(value) == value or convert is float:
                    return convert(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                pass
        raise ArgumentError(f"{self.name} must be {self.type or 'a number, text or a list of them'}, not {value!r}")


def _member(name: str, enum: type[Enum], value: Any) -> Enum:
    """A manifest gives a member by its name or its value."""
    for spelling, member in enum.__members__.items():
        if value is member or (isinstance(value, int | float | str) and value in (spelling, str(member))):
            return member
    try:
        return enum(value)
    except ValueError:
        raise ArgumentError(f"{name} cannot be {value!r}; {suggest(value, enum.__members__)}") from None


def read_arguments(reference: Callable[..., Any], scalars: Collection[str]) -> tuple[Argument, ...]:
    """Tensors are the parameters annotated as such, and unannotated ones with no default or a default of None."""
    parameters = inspect.signature(reference).parameters
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise DefinitionError(f"{reference.__name__}: name every argument; *{name} cannot be part of a key")
        if name in ("workload", "device") or name.startswith("_"):
            raise DefinitionError(f"{reference.__name__}: an argument cannot be called {name!r}")
    declared = {
        name: choices_of(each.annotation, reference) if each.annotation is not REQUIRED else None
        for name, each in parameters.items()
    }
    choices = {name: declared[name] or _implied(each.default, name in scalars) for name, each in parameters.items()}
    # An unknown name may be any type. It tells no more than no annotation where it cannot be a static argument's.
    has_tensor = any(torch.Tensor in each for each in choices.values())
    for name, parameter in parameters.items():
        if Unresolved in choices[name] and (name in scalars or not has_tensor):
            choices[name] += _implied(parameter.default, name in scalars)
    arguments = tuple(
        _argument(each, choices[name], declared[name] is not None, name in scalars) for name, each in parameters.items()
    )
    for each in arguments:
        if each.kind == "scalar" and each.type not in _CONVERTERS:
            raise DefinitionError(f"{reference.__name__}: the run-time scalar {each.name} must be a float, int or bool")
    if not any(argument.kind == "tensor" for argument in arguments):
        raise DefinitionError(f"{reference.__name__} takes no tensor, so its device cannot be told")
    return arguments


def _implied(default: Any, scalar: bool) -> Choices:
    if default is REQUIRED or default is None:
        return (float if scalar else torch.Tensor,)
    if isinstance(default, list | tuple):
        return (Several(tuple((type(each),) for each in default[:1])),)
    return (torch.Tensor if isinstance(default, torch.Tensor) else type(default),)


def _argument(parameter: inspect.Parameter, choices: Choices, is_annotated: bool, scalar: bool) -> Argument:
    alone, classes = [each for each in choices if isinstance(each, type)], list(_classes(choices))
    is_list = len(alone) < len(choices)
    type_name = _type_name(classes)
    takes_one = _type_name(alone) is not None or isinstance(parameter.default, int | float | str)
    # Members of other enums are numbers or text, and equal to their values.
    enums = [each for each in classes if issubclass(each, Enum) and not issubclass(each, int | float | str)]
    return Argument(
        parameter.name,
        "scalar" if scalar else "tensor" if type_name == "Tensor" and not is_list else "static",
        type_name and type_name + "[]" * is_list,
        optional=parameter.default is None or NoneType in choices,
        default=parameter.default,
        keyword_only=parameter.kind is parameter.KEYWORD_ONLY,
        needs_list=is_annotated and is_list and not takes_one,
        takes_text=str in classes and not scalar,
        enum=enums[0] if enums and type_name is None else None,
    )


def _classes(choices: Choices) -> Iterator[type]:
    for choice in choices:
        if isinstance(choice, Several):
            yield from (each for item in choice.items for each in _classes(item))
        else:
            yield choice


def _type_name(classes: Collection[type]) -> str | None:
    return next((name for kind, name in _TYPE_NAMES.items() if kind in classes), None)


def count_results(reference: Callable[..., Any]) -> int:
    """How many tensors the return annotation promises; one where there is none."""
    annotation = inspect.signature(reference).return_annotation
    return 1 if annotation is REQUIRED else _tensors_in(choices_of(annotation, reference))


def _tensors_in(choices: Choices) -> int:
    counts = (
        sum(map(_tensors_in, each.items)) if isinstance(each, Several) else each in (torch.Tensor, Unresolved)
        for each in choices
    )
    return int(max(counts, default=0))
