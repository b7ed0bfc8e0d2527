"""Classes that equal the class that they replace, since PyTorch's tools and many others go by `type(module)`."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any


class Alike(ABCMeta):
    """A class declared with `replaces=` equals that class, and hashes as it does. Its subclasses do not.

    It derives from `ABCMeta` only so that a subclass may also have an abstract base.
    """

    def __new__(cls, name: str, bases: Any, members: dict[str, Any], replaces: Any = None, **options: Any) -> Any:
        if replaces is not None:
            members = {**members, "_replaces": original_of(replaces)}
            if members["__module__"] != replaces.__module__:
                members["__module__"] = _Home(members["__module__"])
        return super().__new__(cls, name, bases, members, **options)

    def __eq__(cls, other: object) -> bool:
        return original_of(cls) is original_of(other) if isinstance(other, type) else NotImplemented

    def __hash__(cls) -> int:
        return type.__hash__(original_of(cls))

    # ABCMeta's own would remember their answers by equality.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


def original_of(kind: type) -> type:
    return vars(kind).get("_replaces", kind)


class _Home(str):
    """A `__module__`. Pickle asks the class for ours; torch.fx asks the instance, to know a layer of PyTorch's."""

    def __get__(self, instance: Any, owner: type) -> str:
        return str(self) if instance is None else original_of(owner).__module__
