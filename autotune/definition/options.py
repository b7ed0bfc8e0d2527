"""An option of `op` or `Template` is declared once, as `name: Annotated[type, Option(...)] = default`.

Its help, its normalisation and the error for a misspelt name follow from that, and a test holds the manual to it.
"""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..core.errors import suggest

Owner = TypeVar("Owner", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    description: str
    normalise: Callable[[Any], Any] = lambda value: value  # from any accepted form to the one that is kept


@functools.cache
def options_of(owner: Callable[..., Any]) -> dict[str, Option]:
    hints = inspect.get_annotations(owner, eval_str=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def normalised(owner: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: option.normalise(values[name]) for name, option in options_of(owner).items()}


def with_options(owner: Owner) -> Owner:
    """For a function or a dataclass: lists its options in its docstring, and checks the names that it is given."""
    options = options_of(owner)
    lines = (
        textwrap.fill(f"{name}: {each.description}", 100, subsequent_indent="    ", break_on_hyphens=False)
        for name, each in options.items()
    )
    owner.__doc__ = inspect.cleandoc(owner.__doc__ or "") + "\n\nArgs:\n" + textwrap.indent("\n".join(lines), "    ")
    function: Any = vars(owner)["__init__"] if inspect.isclass(owner) else owner

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name not in options:
                raise TypeError(f"{owner.__name__} has no option {name!r}; {suggest(name, options)}")
        return function(*args, **kwargs)

    # `help` would otherwise print each description a second time, inside the signature.
    signature, hints = inspect.signature(function), inspect.get_annotations(owner, eval_str=True)
    bare = [
        each.replace(annotation=hints[name].__origin__) if name in options else each
        for name, each in signature.parameters.items()
    ]
    vars(checked)["__signature__"] = signature.replace(parameters=bare)
    if not inspect.isclass(owner):
        return checked  # type: ignore[return-value]
    type.__setattr__(owner, "__init__", checked)
    return owner


def as_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
