"""Makes a command's flags from its options' model."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from ..commands.options import Flag, Options

_JSON = Annotated[bool, typer.Option("--json", help="Print one JSON document, and no table.")]


def command(app: typer.Typer, name: str, **settings: Any) -> Callable[[Callable[..., int]], None]:
    """Registers a function of `options`, and perhaps `as_json`, that returns the exit status."""

    def register(function: Callable[..., int]) -> None:
        hints = typing.get_type_hints(function)
        model: type[Options] = hints["options"]

        def run(**values: Any) -> None:
            extras = {"as_json": values.pop("as_json")} if "as_json" in values else {}
            raise typer.Exit(function(model.given(**values), **extras))

        fields = {name: field for name, field in model.model_fields.items() if not field.exclude}
        flags = [_parameter(name, field) for name, field in fields.items()]
        if "as_json" in hints:
            flags.append(inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JSON))
        vars(run)["__signature__"] = inspect.Signature(flags)
        run.__annotations__ = {each.name: each.annotation for each in flags}
        app.command(name, help=function.__doc__, **settings)(run)

    return register


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """It defaults to None, so that the model can tell what the user gave."""
    flag = next((each for each in field.metadata if isinstance(each, Flag)), Flag((f"--{name.replace('_', '-')}",)))
    kind, choices = _plain_type(field.annotation)
    text = field.description or ""
    text += f" One of {', '.join(choices)}." * bool(choices)
    if not field.is_required() and (field.default or type(field.default) is int):
        text += f" Default {'on' if field.default is True else field.default}."
    if not flag.names:
        spelling: Any = typer.Argument(help=text, show_default=False)
    elif field.default is True:
        spelling = typer.Option(f"{flag.names[0]}/--no-{flag.names[0][2:]}", help=text, show_default=False)
    else:
        parser = _as_text if name in ("tags", "match") else None
        spelling = typer.Option(*flag.names, help=text, metavar=flag.metavar, parser=parser, show_default=False)
    default = inspect.Parameter.empty if field.is_required() else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, spelling]
    )


def _plain_type(annotation: Any) -> tuple[Any, tuple[str, ...]]:
    """Typer's type for a field, and the words that it may be. Limits are left to the model."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return str, arguments
    if origin is list:
        return list[_plain_type(arguments[0])[0]], ()  # type: ignore[misc]
    if arguments:  # annotated, or optional
        return _plain_type(arguments[0])
    return annotation if annotation in (bool, int, float, Path) else str, ()


def _as_text(word: str) -> str:
    """In an ASCII locale, Python leaves an argument's other bytes undecoded."""
    return word.encode(errors="surrogateescape").decode(errors="replace")
