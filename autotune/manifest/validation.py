"""The base of the manifest's pydantic models, and their errors with a file, a line and words that say what to do."""

from __future__ import annotations

import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from ..core.errors import suggest
from ..core.yamlvalues import Mistakes, Section, shown

# By pydantic's type of error.
_WORDING = {
    "missing": "must be given",
    "finite_number": "must be a number above 0, not {value}",
    "bool_type": "must be true or false, not {value}",
    "int_type": "must be a whole number, not {value}",
    "greater_than_equal": "must be a whole number of at least {ge}, not {value}",
    "float_type": "must be a number, not {value}",
    "greater_than": "must be a number above {gt:g}, not {value}",
    "less_than": "must be below {lt:,.0f}, not {value}",
    "string_type": "takes text, not {value}; put it in quotes",
    "string_too_long": "is over the limit of {max_length:,} characters; shorten it",
    "model_type": "must be a mapping, as in `{{key: value}}`; not {value}",
    "value_error": "{error}",
}


class Model(BaseModel):
    """Strict, because pydantic's own conversions would take `true` for the number 1, and `010` for 10."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True)


AnyModel = TypeVar("AnyModel", bound=Model)


def validated(
    model: type[AnyModel], values: dict[str, Any], section: Section, mistakes: Mistakes, context: Any = None
) -> AnyModel:
    """`values` are from `section`. A wrong one leaves its default, so that reading goes on to find other mistakes."""
    try:
        return model.model_validate(values, context=context)
    except ValidationError as failure:
        errors = failure.errors()
    for error in errors:
        owner: Any = model
        place, (*outer, key) = section, (part for part in error["loc"] if isinstance(part, str))
        for name in outer:
            owner, place = owner.model_fields[name].annotation, place[name]
        if error["type"] == "extra_forbidden":
            mistakes.add(place.error(key, f"unknown key {key!r}; {suggest(key, owner.model_fields)}"))
        else:
            mistakes.add(place.error(key, cause(key, error)))
    wrong = {error["loc"][0] for error in errors}
    return validated(model, {key: values[key] for key in values.keys() - wrong}, section, mistakes, context)


def cause(key: str, error: ErrorDetails) -> str:
    value, details = error["input"], error.get("ctx", {})
    if error["type"] == "literal_error":
        choices = re.findall(r"'(.*?)'", details["expected"])
        return f"{key} cannot be {shown(value)}; {suggest(value, choices)}"
    words = _WORDING.get(error["type"], "cannot be {value}").format(value=shown(value), **details)
    return words if words.startswith((f"{key} ", "unknown ")) else f"{key} {words}"
