"""An op's arguments, read from its reference's signature."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import torch

from ..errors import ArgumentError, DefinitionError

REQUIRED = inspect.Parameter.empty
_CONVERTERS: dict[str, Callable[[Any], Any]] = {"bool": bool, "int": int, "float": float}


@dataclass(frozen=True)
class Argument:
    name: str
    kind: Literal["tensor", "static", "scalar"]
    type: str | None  # in torch.library's words (Tensor, int, int[], ...), or None where it cannot be told
    optional: bool
    default: Any
    keyword_only: bool
    needs_list: bool = False  # as `list[int]` does, and `int | list[int]` does not

    def normalise(self, value: Any) -> Any:
        """One spelling for equal values, so that `1` and `True` or a list and a tuple share a key."""
        if isinstance(value, list | tuple):
            if self.kind == "scalar":
                raise ArgumentError(f"{self.name} must be one {self.type}, not {list(value)!r}")
            return tuple(map(self.normalise, value))
        if isinstance(value, torch.dtype) or (value is None and (self.optional or self.kind == "static")):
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


def read_arguments(reference: Callable[..., Any], scalars: Collection[str]) -> tuple[Argument, ...]:
    """Tensors are the parameters annotated as such, and unannotated ones with no default or a default of None."""
    arguments = []
    for parameter in inspect.signature(reference).parameters.values():
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise DefinitionError(f"{reference.__name__}: name every argument; *{name} cannot be part of a key")
        if name in ("workload", "device") or name.startswith("_"):
            raise DefinitionError(f"{reference.__name__}: an argument cannot be called {name!r}")
        annotation = "" if parameter.annotation is REQUIRED else str(parameter.annotation)
        type_name = _type_name(annotation, parameter.default, name in scalars)
        kind: Any = "scalar" if name in scalars else "tensor" if type_name == "Tensor" else "static"
        if kind == "scalar" and type_name not in _CONVERTERS:
            raise DefinitionError(f"{reference.__name__}: the run-time scalar {name} must be a float, int or bool")
        optional = parameter.default is None or "None" in annotation or "Optional" in annotation
        keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        needs_list = _needs_list(annotation, parameter.default)
        arguments.append(Argument(name, kind, type_name, optional, parameter.default, keyword_only, needs_list))
    if not any(argument.kind == "tensor" for argument in arguments):
        raise DefinitionError(f"{reference.__name__} takes no tensor, so its device cannot be told")
    return tuple(arguments)


def _type_name(annotation: str, default: Any, scalar: bool) -> str | None:
    if not annotation:
        if default is REQUIRED or default is None:
            return "float" if scalar else "Tensor"
        annotation = type(default).__name__
        if isinstance(default, list | tuple) and default:
            annotation += f" {type(default[0]).__name__}"
    words = set(re.findall(r"\w+", annotation))
    suffix = "[]" if words & {"list", "tuple", "List", "Tuple", "Sequence"} else ""
    names = {"Tensor": "Tensor", "float": "float", "int": "int", "bool": "bool", "str": "str", "dtype": "ScalarType"}
    return next((name + suffix for word, name in names.items() if word in words), None)


def _needs_list(annotation: str, default: Any) -> bool:
    rest, lists = re.subn(r"\b(list|tuple|List|Tuple|Sequence)\b(\[[^\]]*\])?", "", annotation)
    return lists > 0 and not re.search(r"\b(int|float|bool|str)\b", rest) and not isinstance(default, int | float | str)


def count_results(reference: Callable[..., Any]) -> int:
    """How many tensors the return annotation promises; one where there is none."""
    annotation = inspect.signature(reference).return_annotation
    if annotation is REQUIRED:
        return 1
    return len(re.findall(r"\bTensor\b", str(annotation)))
