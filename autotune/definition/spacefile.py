"""Search-space files: device kind, then template name, then each knob's values."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from .. import yamlfile
from ..device import KINDS
from ..errors import suggest
from ..yamlfile import Section


def read_knobs(parent: Section, key: str) -> dict[str, list[Any]]:
    """The `knob: [values]` mapping under `key`."""
    section = parent[key]
    if not isinstance(section, Section):
        raise parent.error(key, f"{key} must map knobs to their values, as in `threads: [128, 256]`")
    knobs = {name: yamlfile.as_list(values) for name, values in section.items()}
    for name, values in knobs.items():
        if not values:
            raise section.error(name, f"the knob {name} has no values")
    return knobs


@cache
def knobs_in(path: Path, kind: str, template: str) -> dict[str, list[Any]]:
    document = _document(path)
    templates = document.get(kind)
    if not isinstance(templates, Section) or template not in templates:
        raise document.error(kind, f"no knobs for the template {template!r} under `{kind}:`")
    return read_knobs(templates, template)


@cache
def _document(path: Path) -> Section:
    document = yamlfile.read(path)
    for kind in document:
        if kind not in KINDS:
            raise document.error(kind, f"unknown device kind {kind!r}; {suggest(kind, KINDS)}")
    return document
