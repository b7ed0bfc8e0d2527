"""Classes that equal the class that they replace, since PyTorch's tools and many others go by `type(module)`."""

from __future__ import annotations

import functools
import inspect
from abc import ABCMeta
from collections.abc import Callable
from types import FunctionType
from typing import Any


class ReplacementMeta(ABCMeta):
    """A class declared with `replaces=` equals that class, and hashes as it does. Its subclasses do not.

    It derives from `ABCMeta` only so that a subclass may also have an abstract base.
    """

    def __new__(cls, name: str, bases: Any, members: dict[str, Any], replaces: Any = None, **options: Any) -> Any:
        if replaces is not None:
            members = {**members, "_replaces": original_of(replaces)}
            if members["__module__"] != replaces.__module__:
                members["__module__"] = _ModuleName(members["__module__"])
        if "__module__" not in members:  # a call of `type` made it, and no class statement
            members = {**members, "_is_generated": True}
        return super().__new__(cls, name, bases, members, **options)

    def __eq__(cls, other: object) -> bool:
        return original_of(cls) is original_of(other) if isinstance(other, type) else NotImplemented

    def __hash__(cls) -> int:
        return type.__hash__(original_of(cls))

    def __setattr__(cls, name: str, value: Any) -> None:
        """What is written through `type(self)` is meant for the class that `patch` derived this one from."""
        is_its_own = name in vars(cls) or name.startswith(("__", "_abc_")) or "_derived_from" not in vars(cls)
        super().__setattr__(name, value) if is_its_own else setattr(vars(cls)["_derived_from"], name, value)

    # ABCMeta's own would remember their answers by equality.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


def original_of(kind: type) -> type:
    return vars(kind).get("_replaces", kind)


def disguised(function: Callable[..., Any], forward: Callable[..., Any]) -> Any:
    """A copy of `function`, which must read no globals, that tools take for `forward`.

    TorchScript compiles the wrapped function's source, and looks up its names in the wrapper's globals. torch.compile
    limits recompilations per code object, so each copy has its own.
    """
    copy: Any = FunctionType(
        function.__code__.replace(), getattr(forward, "__globals__", {}), closure=function.__closure__
    )
    functools.update_wrapper(copy, forward)
    copy.__signature__ = inspect.signature(forward)
    return copy


class _ModuleName(str):
    """A `__module__`. Pickle asks the class for ours; torch.fx asks the instance, to know a layer of PyTorch's."""

    def __get__(self, instance: Any, owner: type) -> str:
        return str(self) if instance is None else original_of(owner).__module__
