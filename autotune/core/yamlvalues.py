"""What a YAML file is read into. Values stay text until whoever knows their type asks, so a label `no` is no False."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from .errors import AutotuneError, ManifestError

_MOST_MISTAKES = 100
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# No leading zeros: YAML 1.1 reads 064 as 52, and [1,024] was meant as one number.
_WHOLE = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99})")
_REAL = re.compile(r"[-+]?((0|[1-9](_?[0-9])*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
_short.maxlist, _short.maxlevel = 10, 2


class Bare(str):
    """A value that was written without quotes."""

    __slots__ = ()


class Items(list[Any]):
    """A YAML list that knows the line of each item."""

    __slots__ = ("lines",)
    lines: list[int]


class Section(dict[str, Any]):
    """A YAML mapping that knows where it and its keys are. `inherited` keys came from `<<`."""

    __slots__ = ("inherited", "line", "lines", "path")

    def __init__(self, path: Path, line: int) -> None:
        self.path, self.line = path, line
        self.lines: dict[str, int] = {}
        self.inherited: tuple[str, ...] = ()

    def where(self, key: str | None = None) -> str:
        return f"{self.path}:{self.lines.get(key or '', self.line)}"

    def error(self, key: str | None, cause: str) -> ManifestError:
        return ManifestError(f"{self.where(key)}: {cause}")

    def with_values(self, values: dict[str, Any]) -> Section:
        """Other content at the same place."""
        section = Section(self.path, self.line)
        section.update(values)
        section.lines, section.inherited = self.lines, self.inherited
        return section


class Mistakes(dict[str, None]):
    """Collects errors, so that all are reported at once and none twice."""

    def add(self, error: object) -> None:
        self.update(dict.fromkeys(str(error).split("\n")))

    @contextmanager
    def collecting(self, section: Section, key: str | None) -> Iterator[None]:
        """An error that names no place is given that of `key`."""
        try:
            yield
        except AutotuneError as error:
            self.add(error if isinstance(error, ManifestError) else section.error(key, " ".join(str(error).split())))

    def raise_any(self) -> None:
        if self:
            lines = sorted(self, key=_place)
            more = [f"and {len(lines) - _MOST_MISTAKES:,} more"] if len(lines) > _MOST_MISTAKES else []
            raise ManifestError("\n".join(lines[:_MOST_MISTAKES] + more))


def _place(message: str) -> tuple[str, int]:
    found = re.match(r"(.*?):(\d+): ", message)
    return (found[1], int(found[2])) if found else (message, 0)


@lru_cache(maxsize=4096)
def _resolve(text: str) -> Any:
    word = text.strip()
    if _WHOLE.fullmatch(word):
        return int(word)
    if _REAL.fullmatch(word):
        return float(word)
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    return _FLAGS.get(word.lower(), str(text))


def typed(value: Any, quoted_too: bool = True) -> Any:
    """Plain Python data, with numbers and booleans for the text that spells them."""
    if isinstance(value, str):
        return _resolve(value) if quoted_too or isinstance(value, Bare) else value
    if isinstance(value, list | tuple):
        return [typed(each, quoted_too) for each in value]
    return {key: typed(each, quoted_too) for key, each in value.items()} if isinstance(value, dict) else value


def whole(value: Any) -> Any:
    """As `typed`, but `1e3` and `64.0` are integers."""
    value = _resolve(value) if isinstance(value, str) else typed(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_none(value: Any) -> bool:
    return value is None or (isinstance(value, Bare) and value == "None")


def as_list(value: Any) -> list[Any]:
    """A lone value is a list of one."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def as_words(value: Any) -> list[Any]:
    """As `as_list`, for items that hold no commas: `a, b` and `(a, b)` are lists too."""
    if not isinstance(value, Bare) or "(" in value[1:]:
        return as_list(value)
    words = (word.strip() for word in (value[1:].removesuffix(")") if value[0] == "(" else value).split(","))
    return [word[1:-1] if word[0] == word[-1] in "'\"" else Bare(word) for word in words if word]


def shown(value: Any) -> str:
    """For a message: short, however large the value."""
    return _short.repr(typed(value, quoted_too=False))
