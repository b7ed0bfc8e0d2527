"""Completes the knobs that `with_config` was given to a config of one workload, or says why they make none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.device import Device
from ..core.errors import ArgumentError, UnsupportedError, suggest
from ..core.space import Config
from ..core.workload import Workload
from ..definition.knobs import spelled
from ..definition.op import STRATEGY, Op
from ..definition.template import Template
from ..store.validity import is_like
from .selection import summarise


def completed(op: Op, workload: Workload, device: Device, knobs: Mapping[str, Any], tuned: Config | None) -> Config:
    """`tuned` is the workload's winner. The knobs that are left out get its values, or else the default's."""
    given = spelled(knobs)
    template = _template(op, workload, device, given.pop(STRATEGY, None), tuned)
    label = {STRATEGY: template.name} if len(op.templates_for(device.kind)) > 1 else {}
    branch = template.branch(workload, device, {}, {})
    base = {name: values[0] for name, values in branch.knobs.items()}  # for a space in which no config is valid
    if tuned and op.template_of(tuned, device.kind) is template:
        base = tuned
    else:
        base = template.default_config(workload, device, {}) or base
    known = {name: [value] for name, value in base.items() if name != STRATEGY} | dict(branch.knobs)
    for name, value in given.items():
        if name not in known:
            raise ArgumentError(_unknown_knob(op, template, name, known, label))
        if not is_like(value, known[name]):
            raise ArgumentError(f"the knob {name} of {op.name} cannot be {value!r}; it has values like {known[name]}")
    # Listed configs need not all have the same knobs, and the winner must not add any to a whole one.
    is_whole = bool(given) and any(each.keys() == given.keys() for each in branch.listed or ())
    config = {**label, **({} if is_whole else base), **given}
    if not branch.valid(config):
        raise ArgumentError(f"the `valid` of {template.name} refuses the config {config} for {summarise(workload)}")
    _require_declared(op, template, workload, device, knobs, config)
    return config


def _template(op: Op, workload: Workload, device: Device, strategy: str | None, tuned: Config | None) -> Template:
    if strategy is None:
        serving = op.serving(workload, device)
        if not serving:
            raise UnsupportedError(f"no {device.kind} template covers {summarise(workload)}")
        usual = tuned or op.default_config(workload, device)
        return (usual and op.template_of(usual, device.kind)) or serving[0]
    template = op.template_of({STRATEGY: strategy}, device.kind)
    if template is None:
        names = [each.name for each in op.templates_for(device.kind)]
        raise ArgumentError(f"{op.name} has no {device.kind} strategy {strategy!r}; {suggest(strategy, names)}")
    if not template.serves(workload, device):
        raise UnsupportedError(f"the strategy {strategy} does not cover {summarise(workload)}")
    return template


def _unknown_knob(op: Op, template: Template, name: str, known: Mapping[str, Any], label: Config) -> str:
    if not label:
        return f"{op.name} has no knob {name!r}; {suggest(name, known)}"
    cause = f"the strategy {template.name} of {op.name} has no knob {name!r}"
    return f"{cause} (strategy= chooses another strategy); {suggest(name, known)}"


def _require_declared(
    op: Op, template: Template, workload: Workload, device: Device, knobs: Mapping[str, Any], config: Config
) -> None:
    """A config holds only a function's name, by which the template is handed the one in its space."""
    if functions := {name: value for name, value in knobs.items() if callable(value) and not isinstance(value, str)}:
        handed = template.kernel_inputs(workload, device, {k: v for k, v in config.items() if k != STRATEGY})[0]
        for name, value in functions.items():
            if handed[name] != value:
                raise ArgumentError(f"the knob {name} of {op.name} takes only the functions that its space lists")
