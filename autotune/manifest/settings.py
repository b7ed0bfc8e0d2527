"""The keys of a row that are about the row itself, and no argument of its op."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..core.device import KINDS
from ..core.errors import ArgumentError
from ..core.yamlvalues import Mistakes, Section, as_words, shown, typed, whole
from ..definition.op import Op
from . import spellings

DIRECTIONS = ("forward", "backward", "both")
MEMORY_FORMATS = ("contiguous", "channels_last")
MOST_LABEL_CHARACTERS = 1000
SINGULAR = {"dtype": "dtypes", "device": "devices"}
ROW_KEYS = (
    "label", "tags", "dtypes", "devices", "sweep", "direction", "requires_grad", "memory_format", "inputs", "calls",
    *SINGULAR,
)  # fmt: skip
_PYTORCH_FORMATS = {"contiguous_format": "contiguous", "channels_last_3d": "channels_last"}


@dataclass
class Settings:
    label: str = ""
    tags: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ("float32",)
    devices: tuple[str, ...] = ()
    direction: str = "forward"
    requires_grad: tuple[str, ...] | None = None  # None: every input that can have a gradient
    memory_format: str = "contiguous"
    inputs: str | None = None
    calls: int = 1


@cache
def own_keys(op: Op) -> frozenset[str]:
    """An op's plain argument of the same name comes first."""
    return frozenset(ROW_KEYS) - (set(op.names) - set(op.tensor_names))


def read_settings(op: Op, row: Section, mistakes: Mistakes) -> Settings:
    settings, own = Settings(), own_keys(op)
    given = {key: value for key, value in row.items() if key in own and value is not None}
    for key, value in given.items():
        name = SINGULAR.get(key, key)
        try:
            if name != key and name in given:
                raise ArgumentError(f"give {name} or {key}, not both")
            setattr(settings, name, _read(op, name, value))
        except ArgumentError as error:
            for cause in str(error).split("\n"):
                mistakes.add(row.error(key, cause))
    if "requires_grad" in given and "direction" not in given and settings.requires_grad != ():
        mistakes.add(row.error("requires_grad", "requires_grad needs `direction: backward` or `direction: both`"))
    return settings


def _read(op: Op, key: str, value: Any) -> Any:
    if key == "label":
        return _text(key, value)
    if key == "calls":
        if not spellings.is_count(calls := whole(value)):
            raise ArgumentError(f"calls must be a whole number, not {shown(value)}")
        return calls
    if key == "direction":
        return spellings.one_of(key, value, DIRECTIONS)
    if key == "inputs":
        return spellings.one_of(key, value, tuple(op.inputs) or ("typical",))
    if key == "memory_format":
        named = _PYTORCH_FORMATS.get(value.removeprefix("torch."), value) if isinstance(value, str) else value
        return spellings.one_of(key, named, MEMORY_FORMATS)
    if key == "requires_grad" and isinstance(typed(value), bool):
        return None if typed(value) else ()
    words = _words(key, value)
    return words or ("float32",) if key == "dtypes" else words


def _words(key: str, value: Any) -> tuple[str, ...]:
    words, causes = [], []
    for word in as_words(value):
        try:
            if word is None or word == "":
                continue
            if key == "dtypes":
                words.append(spellings.dtype(word))
            else:
                words.append(spellings.one_of(key, word, KINDS) if key == "devices" else _text(key, word))
        except ArgumentError as error:
            causes.append(str(error))
    if causes:
        raise ArgumentError("\n".join(causes))
    return tuple(dict.fromkeys(words))


def _text(key: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise ArgumentError(f"{key} takes text, not {shown(value)}; put it in quotes")
    if len(str(value)) > MOST_LABEL_CHARACTERS:
        raise ArgumentError(f"the text of {key} is over the limit of {MOST_LABEL_CHARACTERS:,} characters; shorten it")
    return normalised(str(value).strip())


def normalised(text: str) -> str:
    """Accents are typed as one character or as two, and must match either way."""
    return unicodedata.normalize("NFC", text)
