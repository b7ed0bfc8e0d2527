"""Search-space files: device kind, then template name, then each knob's values."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any

from ..core import yamlfile
from ..core.device import KINDS
from ..core.errors import suggest
from ..core.yamlvalues import Mistakes, Section, as_words, is_none, shown, typed

Knobs = dict[str, list[Any]]

# 064, or two numbers with no comma between them.
_BROKEN_NUMBER = re.compile(r"0\d+|\d+([ ;]+\d+)+")


def read_knobs(parent: Section, key: str, mistakes: Mistakes) -> Knobs:
    """The `knob: [values]` mapping under `key`."""
    section = parent.get(key)
    if not isinstance(section, Section):
        if section is not None:
            mistakes.add(parent.error(key, f"{key} must map knobs to their values, as in `threads: [128, 256]`"))
        return {}
    knobs = {}
    for name in section:
        with mistakes.collecting(section, name):
            knobs[name] = _values(section, name)
    return knobs


def _values(section: Section, name: str) -> list[Any]:
    written = as_words(section[name])
    if isinstance(section[name], Section):
        raise section.error(name, f"the knob {name} needs a list of values, as in [128, 256]; check the indentation")
    if not written:
        raise section.error(name, f"the knob {name} has no values; list some, or remove it")
    values = [_value(each) for each in written]
    words = [value for value in values if isinstance(value, str)]
    for word in words:
        if _BROKEN_NUMBER.fullmatch(word):
            fix = "write numbers with commas between them and no leading zeros"
            raise section.error(name, f"the knob {name} has the value {shown(word)}; {fix}")
    # Among other words, `off` and `no` are words too.
    return [
        str(text) if words and isinstance(value, bool) and text.lower() not in ("true", "false") else value
        for text, value in zip(written, values, strict=True)
    ]


def _value(written: Any) -> Any:
    if isinstance(written, str) and written.startswith("("):
        return typed(as_words(written))
    return None if is_none(written) else typed(written)


@cache
def knobs_in(path: Path, kind: str, template: str) -> Knobs:
    document, spaces = _read(path)
    templates = spaces.get(kind, {})
    if template not in templates:
        hint = suggest(template, templates).replace("did you mean", "is it misspelt as")
        raise document.error(kind, f"no knobs for the template {template!r} under `{kind}:`; {hint}")
    return templates[template]


def all_knobs(path: Path, template: str) -> Knobs:
    """Of a template that is for any device. The file need not have a space for each."""
    kinds = [kind for kind, templates in _read(path)[1].items() if template in templates]
    return {name: values for kind in kinds or ["cuda"] for name, values in knobs_in(path, kind, template).items()}


@cache
def _read(path: Path) -> tuple[Section, dict[str, dict[str, Knobs]]]:
    mistakes = Mistakes()
    document = yamlfile.read(path, mistakes)
    root, spaces = document.root, {}
    for key, templates in root.items():
        if (kind := key.lower()) not in KINDS:
            if key not in document.anchoring:
                mistakes.add(root.error(key, f"unknown device kind {key!r}; {suggest(key, KINDS)}"))
        elif kind in spaces:
            mistakes.add(root.error(key, f"the device kind {kind} is given twice; remove one"))
        elif isinstance(templates, Section):
            spaces[kind] = {name: read_knobs(templates, name, mistakes) for name in templates}
        elif templates is not None:
            mistakes.add(root.error(key, f"{key} must map templates to knobs, as in `tiled: {{threads: [128]}}`"))
    mistakes.raise_any()
    return root, spaces
