"""The base of the manifest's pydantic models, and their errors in words that say what to change."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from ..core.errors import suggest
from ..core.yamlvalues import shown


class Model(BaseModel):
    """Strict, because pydantic's own conversions would take `true` for the number 1."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True)


def causes(model: type[Model], error: ValidationError) -> Iterator[tuple[str, str]]:
    """Each key that is wrong, and why."""
    keys = model.model_json_schema()["properties"]
    for each in error.errors():
        key, value = str(each["loc"][0]), each["input"]
        if key not in keys:
            yield key, f"unknown key {key!r}; {suggest(key, keys)}"
        elif "enum" in keys[key]:
            yield key, f"{key} cannot be {shown(value)}; {suggest(value, keys[key]['enum'])}"
        else:
            yield key, f"{key} must be {_expected(keys[key])}, not {shown(value)}"


def _expected(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    if schema["type"] == "integer":
        return f"a whole number of at least {schema['minimum']}"
    return "true or false" if schema["type"] == "boolean" else "a positive number of seconds"
