"""An entry's `space`, checked against the knobs that its op declares."""

from __future__ import annotations

from typing import Any

from ..core.device import Device
from ..core.errors import ArgumentError, suggest
from ..core.workload import Workload
from ..core.yamlvalues import Mistakes, Section, as_words, shown, whole
from ..definition.op import STRATEGY, Op
from ..definition.spacefile import Knobs


def checked(op: Op, section: Section, knobs: Knobs, workload: Workload, device: Device, mistakes: Mistakes) -> Knobs:
    """`knobs`, in the types of the declared values. A knob of another kind of device is no mistake."""
    declared: Knobs = {STRATEGY: [template.name for template in op.templates]}
    for template in op.templates:
        for knob, values in template.knobs(workload, device).items():
            declared.setdefault(knob, []).extend(values)
    overrides: Knobs = {}
    for knob, values in knobs.items():
        if knob not in declared:
            mistakes.add(section.error(knob, f"{op.name} has no knob {knob!r}; {suggest(knob, declared)}"))
            continue
        for text, value in zip(as_words(section[knob]), values, strict=True):
            with mistakes.collecting(section, knob):
                overrides.setdefault(knob, []).append(_like(declared[knob], op, knob, text, value))
    return overrides


def _like(declared: list[Any], op: Op, knob: str, text: Any, value: Any) -> Any:
    kinds = {type(each) for each in declared}
    if isinstance(text, str) and (text in declared or kinds == {str}):
        value = str(text)
    elif float not in kinds and isinstance(value, float):
        value = whole(value)
    if knob == STRATEGY and value not in declared:
        raise ArgumentError(f"{op.name} has no strategy {shown(value)}; {suggest(value, declared)}")
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        raise ArgumentError(f"the knob {knob} takes values like {declared[0]!r}, not {shown(value)}")
    return value
