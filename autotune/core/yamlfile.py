"""Reads YAML or JSON so that every mistake has its file and line, and no file takes long to refuse.

PyYAML parses. The tree is built here from its events, since its own composer has no limits and loses repeated keys.
"""

from __future__ import annotations

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .errors import ManifestError, suggest
from .yamltext import LimitError, read_text, syntax_error
from .yamlvalues import Bare, Items, Mistakes, Section, as_list

MOST_DEPTH = 32
MOST_VALUES = 300_000
MOST_VALUES_WITH_ALIASES = 2_000_000
MOST_CHARACTERS = 10_000

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"the nesting is over the limit of {MOST_DEPTH} levels; flatten it"
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = ("str", "int", "float", "bool", "null", "seq", "map", "merge", "python/tuple")  # yaml.dump writes the last


@dataclass
class Document:
    """`anchoring` has the top-level keys under which an anchor is defined."""

    root: Section
    anchoring: set[str]


def read(path: Path, mistakes: Mistakes) -> Document:
    """Mistakes that leave the rest of the file readable are added to `mistakes`; the others are raised."""
    text = read_text(path)
    collecting = gc.isenabled()
    gc.disable()  # the tree has no cycles, and looking for them would double the time
    try:
        return _Builder(path, text, mistakes).document()
    except yaml.MarkedYAMLError as error:
        if error.problem_mark and "nesting depth" in str(error.problem):  # libyaml looks ahead, so may see it first
            raise LimitError(f"{path}:{error.problem_mark.line + 1}: {_TOO_DEEP}") from None
        raise syntax_error(path, text, error) from None
    finally:
        if collecting:
            gc.enable()


class _Builder:
    def __init__(self, path: Path, text: str, mistakes: Mistakes) -> None:
        self.path, self.mistakes = path, mistakes
        self.next_event = _Parser(text).get_event
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # the value, how many it holds, and how deep they go
        self.anchoring: set[str] = set()
        self.top_key = ""
        self.words: dict[str, Bare | None] = dict.fromkeys(_NULLS)  # one object for each spelling saves memory
        self.written = self.aliased = self.deepest = 0

    def at(self, event: Any, cause: str) -> str:
        return f"{self.path}:{event.start_mark.line + 1}: {cause}"

    def document(self) -> Document:
        root = None
        while not isinstance(event := self.next_event(), yaml.StreamEndEvent):
            if not isinstance(event, yaml.NodeEvent) or (value := self.value(event, 0, None)) is None:
                continue
            if not isinstance(value, Section):
                raise ManifestError(self.at(event, "expected `name: value` entries; a comment starts with #"))
            if root is not None:
                raise ManifestError(
                    self.at(event, "a second document starts here; remove its `---`, or split the file")
                )
            root = value
        return Document(Section(self.path, 1) if root is None else root, self.anchoring)

    def value(self, event: Any, depth: int, inside: str | None) -> Any:
        """`inside` is the bracket that the value is directly in, if any."""
        self.written += 1
        if self.written > MOST_VALUES:
            cause = f"the file is over the limit of {MOST_VALUES:,} keys and values; split it, or use sweep"
            raise LimitError(self.at(event, cause))
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self.alias(event, depth)
        if event.anchor is not None:
            return self.anchored(event, depth, inside)
        if event.tag is not None and event.tag.removeprefix("tag:yaml.org,2002:") not in (*_TAGS, "!"):
            self.mistakes.add(
                self.at(event, f"the tag {event.tag!r} has no meaning here; remove it, or quote the text")
            )
        if kind is not yaml.ScalarEvent:
            self.descend(event, depth + 1)
            return self.section(event, depth + 1) if kind is yaml.MappingStartEvent else self.items(event, depth + 1)
        text = event.value
        if len(text) > MOST_CHARACTERS:
            raise LimitError(self.at(event, f"a value is over the limit of {MOST_CHARACTERS:,} characters; shorten it"))
        if event.style if event.tag is None else event.tag.endswith(":str"):
            return text
        if inside and "(" in text:
            return self.parenthesised(event, inside)
        if text not in self.words:
            self.words[text] = Bare(text)
        return self.words[text]

    def descend(self, event: Any, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise LimitError(self.at(event, _TOO_DEEP))
        if depth > self.deepest:
            self.deepest = depth

    def anchored(self, event: Any, depth: int, inside: str | None) -> Any:
        name, event.anchor = event.anchor, None
        self.anchoring.add(self.top_key)
        before, deepest, self.deepest = self.written + self.aliased, self.deepest, depth
        value = self.value(event, depth, inside)
        self.anchors[name] = value, self.written + self.aliased - before, self.deepest - depth
        self.deepest = max(deepest, self.deepest)
        return value

    def alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            hint = suggest(event.anchor, self.anchors)
            raise ManifestError(self.at(event, f"*{event.anchor} needs a complete &{event.anchor} above it; {hint}"))
        value, count, height = self.anchors[event.anchor]
        self.aliased += count
        if self.written + self.aliased > MOST_VALUES_WITH_ALIASES:
            cause = f"aliases expand the file over the limit of {MOST_VALUES_WITH_ALIASES:,} values; nest fewer of them"
            raise LimitError(self.at(event, cause))
        self.descend(event, depth + height)
        return value

    def parenthesised(self, first: Any, inside: str) -> Bare:
        """Between brackets, YAML cuts `(8, 64)` at its commas. This puts it together again."""
        text = first.value
        while text.count("(") > text.count(")"):
            event = self.next_event()
            is_piece = isinstance(event, yaml.ScalarEvent) and len(text) < MOST_CHARACTERS
            if not is_piece or (inside == "{" and getattr(self.next_event(), "value", None) != ""):
                raise ManifestError(self.at(first, "a ( is never closed; close it, or quote the text"))
            text += f", {event.value}"
            self.written += 1
        return Bare(text)

    def items(self, start: Any, depth: int) -> Items:
        items, inside = Items(), "[" if start.flow_style else None
        items.lines = []
        while type(event := self.next_event()) is not yaml.SequenceEndEvent:
            value = self.value(event, depth, inside)
            if value is not None or getattr(event, "value", None):  # a dash with nothing after it is no item
                items.append(value)
                items.lines.append(event.start_mark.line + 1)
        return items

    def section(self, start: Any, depth: int) -> Section:
        section, inside = Section(self.path, start.start_mark.line + 1), "{" if start.flow_style else None
        merges: list[Any] = []
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            key = self.value(event, depth, None)
            if isinstance(key, list | dict):
                raise ManifestError(
                    self.at(event, "a key must be a name, not a list or a mapping; remove its brackets")
                )
            key = "null" if key is None else key.strip()
            if depth == 1:
                self.top_key = key
            value = self.value(self.next_event(), depth, inside)
            if key == "<<":
                merges += as_list(value)
            elif key in section:
                self.mistakes.add(self.at(event, f"the key {key!r} repeats line {section.lines[key]}; remove one"))
            else:
                section[key], section.lines[key] = value, event.start_mark.line + 1
        for other in merges:
            if not isinstance(other, Section):
                self.mistakes.add(self.at(start, "<< merges mappings only, as in `<<: *defaults`"))
                continue
            new = tuple(key for key in other if key not in section)
            section.inherited += new
            for key in new:
                section[key], section.lines[key] = other[key], other.lines[key]
        return section
