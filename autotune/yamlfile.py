"""Reads YAML so that every mistake can be reported with its file and line."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from .errors import ManifestError


class Section(dict[Any, Any]):
    """A YAML mapping that knows where it and its keys are."""

    def __init__(self, path: Path, line: int) -> None:
        super().__init__()
        self.path = path
        self.line = line
        self.lines: dict[Any, int] = {}
        self.spelling: dict[Any, str] = {}  # plain values as typed: a label `no` is not False

    def where(self, key: Any = None) -> str:
        return f"{self.path}:{self.lines.get(key, self.line)}"

    def error(self, key: Any, cause: str) -> ManifestError:
        return ManifestError(f"{self.where(key)}: {cause}")


class _Loader(yaml.SafeLoader):
    path: Path

    def construct_section(self, node: yaml.MappingNode) -> Section:
        section = Section(self.path, node.start_mark.line + 1)
        seen: dict[str, int] = {}
        for key_node, _ in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise ManifestError(f"{self.path}:{line}: a key must be a name, not a list or a mapping")
            if key_node.value in seen:
                raise ManifestError(
                    f"{self.path}:{line}: the key {key_node.value!r} repeats line {seen[key_node.value]}; remove one"
                )
            seen[key_node.value] = line
        merged = yaml.MappingNode(node.tag, list(node.value))
        self.flatten_mapping(merged)
        for key_node, value_node in merged.value:
            key = key_node.value
            section[key] = self.construct_object(value_node, deep=True)
            section.lines[key] = key_node.start_mark.line + 1
            if isinstance(value_node, yaml.ScalarNode):
                section.spelling[key] = value_node.value
        return section


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_section)
# YAML 1.1 reads 1e-5 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def read(path: Path) -> Section:
    """The mapping that a YAML file holds."""
    try:
        loader = _Loader(path.read_bytes())
        loader.path = path
        document = loader.get_single_data()
    except OSError as error:
        raise ManifestError(f"{path}: cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = str(error.problem).replace("found character '\\t' that cannot start any token", "a tab; use spaces")
        if error.context_mark and error.context:
            cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
        raise ManifestError(f"{path}:{mark.line + 1 if mark else 1}: broken YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = path.read_bytes()[: error.position].count(b"\n") + 1
        raise ManifestError(f"{path}:{line}: not text in UTF-8 or UTF-16: {error.reason}") from None
    except (RecursionError, ValueError) as error:
        raise ManifestError(f"{path}:1: broken YAML: {error}") from None
    if not isinstance(document, Section):
        raise ManifestError(
            f"{path}:1: {'the file is empty' if document is None else 'expected `name: value` entries'}"
        )
    return document


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
