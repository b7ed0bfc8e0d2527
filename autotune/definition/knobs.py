"""A config is JSON, so that it can be stored. A template gets its knobs' values back as they were declared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch

from ..core.errors import DefinitionError
from ..core.space import Config, config_key

PLAIN = (bool, int, float, str, type(None))

Declared = Mapping[str, Sequence[Any]] | Sequence[Config]
"""A space as its author wrote it: values by knob, or a list of configs."""


def spelled(value: Any) -> Any:
    """As it is written in a config."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, list | tuple):
        return [spelled(item) for item in value]
    if isinstance(value, Mapping):
        return {str(spelled(key)): spelled(item) for key, item in value.items()}
    if isinstance(value, Enum):
        return spelled(value.value) if isinstance(value, int | str) else value.name
    if isinstance(value, torch.dtype | str):  # TileLang's dtypes are a kind of text
        return str(value).removeprefix("torch.")
    if getattr(value, "ndim", None) == 0:  # NumPy's numbers
        return value.item()
    if getattr(value, "__name__", "").isidentifier():
        return value.__name__
    raise DefinitionError(f"a knob cannot be {value!r}: use a number, text, a dtype, an enum or a named function")


class Originals:
    """The declared values that are not written as they are, by knob and spelling."""

    def __init__(self, *spaces: Declared) -> None:
        self._values: dict[str, Any] = {}
        for space in spaces:
            rows = [space] if isinstance(space, Mapping) else [{k: [v] for k, v in row.items()} for row in space]
            for name, value in ((name, value) for row in rows for name, values in row.items() for value in values):
                if type(value) not in PLAIN:
                    written = spelled(value)
                    if self._values.setdefault(config_key({name: written}), value) != value:
                        raise DefinitionError(f"two values of the knob {name} are both called {written!r}")

    def of(self, config: Config) -> Config:
        if not self._values:
            return config
        return {name: self._values.get(config_key({name: value}), value) for name, value in config.items()}
