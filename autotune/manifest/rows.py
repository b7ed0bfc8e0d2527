"""Turns a manifest row with no sweep into workloads, and a workload back into a row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from ..core.errors import ArgumentError, ManifestError, suggest
from ..core.workload import FULL_ALIGNMENT, TensorSpec, Workload, channels_last_strides
from ..core.yamlvalues import Mistakes, Section, is_none, shown
from ..definition.op import Op
from ..definition.signature import REQUIRED, Argument
from .keys import ALIGNMENTS, SINGULAR, RowKeys, call_keys, other_keys, own_keys, type_of
from .validation import cause, validated


@dataclass
class Call:
    """One of a row's workloads. `completed` is the row as the op's `rows` callback made it."""

    workload: Workload
    dtype: str
    completed: dict[str, Any]
    varied: list[str]  # the static arguments by which it differs from the others that the callback made


@dataclass
class Row:
    settings: RowKeys
    given: dict[str, Any]  # the keys that describe the call, parsed
    calls: list[Call]


def read_row(op: Op, section: Section) -> Row:
    """A workload for each dtype, and for each row that the op makes of it."""
    mistakes = Mistakes()
    settings = _settings(op, section, mistakes)
    given = _parse(op, section, mistakes)
    calls = []
    for dtype in settings.dtypes:
        variants = _completed(op, {**given, "dtypes": dtype}, section, mistakes)
        for variant in variants:
            _check_keys(op, variant, section, mistakes)
        mistakes.raise_any()
        for variant in variants:
            workload = _workload(op, variant, section, settings)
            statics = workload.statics if len(variants) > 1 else ()
            varied = [key for key in statics if any(each.get(key) != variant.get(key) for each in variants)]
            calls.append(Call(workload, dtype, variant, varied))
    return Row(settings, given, calls)


def workloads_of(op: Op, row: Mapping[str, Any]) -> list[Workload]:
    """The workloads of a row that comes from no file. The op's reference is not run."""
    read = read_row(op, Section(Path("row"), 1).with_values({**row}))
    return [(op.varied(call.workload) if read.settings.varies else None) or call.workload for call in read.calls]


def as_row(workload: Workload) -> dict[str, Any]:
    """The row that gives back this workload's key."""
    row: dict[str, Any] = {}
    for name, spec in workload.tensors.items():
        row.update({f"{name}_{key}": value for key, value in (spec.to_json() if spec else {"shape": None}).items()})
    row |= {name: _written(value) for name, value in {**workload.statics, **workload.scalars}.items()}
    return row | ({"varies": True} if workload.varies else {})


def _written(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_written(each) for each in value]
    if isinstance(value, Enum):
        return value.value if isinstance(value, int | float | str) else value.name
    return str(value) if isinstance(value, torch.dtype) else value


def rejected(section: Section, error: Exception) -> ManifestError:
    return section.error(next((key for key in section if key.endswith("_shape")), None), " ".join(str(error).split()))


def _settings(op: Op, section: Section, mistakes: Mistakes) -> RowKeys:
    own = own_keys(op)
    given = {key: value for key, value in section.items() if key in own and value is not None}
    settings = validated(RowKeys, given, section, mistakes, context=op)
    for one, several in SINGULAR.items():
        if one in given and several in given:
            mistakes.add(section.error(one, f"give {several} or {one}, not both"))
    if "tensors" in given and "inputs" in given:
        mistakes.add(section.error("inputs", "give tensors or inputs, not both"))
    if "tensors" in given and settings.varies:
        mistakes.add(section.error("varies", "tensors come in one size; give tensors or varies, not both"))
    if "tensors" in given and settings.direction == "backward":
        mistakes.add(section.error("tensors", "tensors are those of a forward call; give the backward op its own row"))
    if "requires_grad" in given and "direction" not in given and settings.requires_grad != ():
        mistakes.add(section.error("requires_grad", "requires_grad needs `direction: backward` or `direction: both`"))
    return settings


def _parse(op: Op, section: Section, mistakes: Mistakes) -> dict[str, Any]:
    given, own, known = {}, own_keys(op), call_keys(op)
    for key, value in section.items():
        argument = known.get(key)
        takes_none = key.endswith("_shape") or key not in known or (argument and argument.optional and key in op.names)
        if key in own or (value is None and not takes_none):
            continue
        is_plain = argument is not None and argument.kind != "tensor"
        try:
            if is_plain and isinstance(value, str):
                given[key] = _argument_from_text(op, key, value)
            else:
                given[key] = type_of(op, key).validate_python(value) if is_plain or not is_none(value) else None
        except ValidationError as error:
            mistakes.add(section.error(key, cause(key, error.errors()[0])))
    return given


@lru_cache(maxsize=4096, typed=True)  # typed, because quoted and bare text may read differently
def _argument_from_text(op: Op, key: str, text: str) -> Any:
    """Cached, since the rows of a large manifest repeat a few words such as `true`."""
    return type_of(op, key).validate_python(text)


def _completed(op: Op, row: dict[str, Any], section: Section, mistakes: Mistakes) -> Sequence[dict[str, Any]]:
    try:
        return op.rows(row) if op.rows else [row]
    except ArgumentError as error:
        mistakes.add(rejected(section, error))
    except Exception as error:  # the op's own code, at a row that it did not expect
        if not mistakes:
            mistakes.add(section.error(None, f"{op.name} cannot read this row: {type(error).__name__}: {error}"))
    return []


def _check_keys(op: Op, row: dict[str, Any], section: Section, mistakes: Mistakes) -> None:
    known = call_keys(op)
    for key in row.keys() - known.keys() - {"dtypes"}:
        written = _as_written(key, section)
        choices = {*known, *own_keys(op), *(other_keys(op) or ())} - {*op.tensor_names, written}
        hint = "put a space after the colon" if ":" in key else suggest(written.lower(), choices)
        if hint.startswith("known") and written in section and section[written] is None:
            hint = "remove it, or if it continues a list put that in brackets, as in `dtypes: [fp16, bf16]`"
        elif hint.startswith("known"):
            hint = f"remove it, or if it is a swept size name it in a shape; `autotune ops` lists {op.name}'s arguments"
        mistakes.add(section.error(written, f"unknown key {written!r} for {op.name}; {hint}"))


def _as_written(key: str, section: Section) -> str:
    """The op may have renamed the key's tensor."""
    ending = key.partition("_")[2]
    return key if key in section else next((each for each in section if each.partition("_")[2] == ending != ""), key)


def _workload(op: Op, row: dict[str, Any], section: Section, settings: RowKeys) -> Workload:
    values: dict[str, Any] = {name: bool(row.get(name, False)) for name in op.modes}
    mistakes = Mistakes()
    for argument in op.arguments:
        try:
            if argument.kind == "tensor":
                values[argument.name] = _tensor(argument, row, section, settings.memory_format == "channels_last")
            elif (value := row.get(argument.name, argument.default)) is REQUIRED:
                raise section.error(None, f"the row needs {argument.name}")
            else:
                values[argument.name] = value
        except ManifestError as error:
            mistakes.add(error)
    mistakes.raise_any()
    try:
        return op.workload(values)
    except (ValueError, RuntimeError, TypeError) as error:
        raise rejected(section, error) from None


def _tensor(argument: Argument, row: dict[str, Any], section: Section, channels_last: bool) -> TensorSpec | None:
    name = argument.name
    if row.get(name) is not None:
        raise section.error(name, f"{name} is a tensor; give its shape as {name}_shape")
    shape, strides, align = row.get(f"{name}_shape"), row.get(f"{name}_strides"), row.get(f"{name}_align")
    if shape is None or name in row:
        if argument.optional:
            return None
        raise section.error(None, f"the row needs {name}_shape")
    if strides is not None and len(strides) != len(shape):
        problem = f"{len(strides)} strides for a shape of {len(shape)} dimensions; give one for each"
        raise section.error(_as_written(f"{name}_strides", section), problem)
    if strides is None and channels_last and len(shape) in (4, 5):
        strides = channels_last_strides(shape)
    spec = TensorSpec(shape, row.get(f"{name}_dtype") or row["dtypes"], strides, align or FULL_ALIGNMENT)
    if align is not None and (type(align) is not int or align not in ALIGNMENTS or align < spec.itemsize):
        problem = f"an alignment is a power of two from {spec.itemsize} to 16 bytes, not {shown(align)}"
        raise section.error(_as_written(f"{name}_align", section), problem)
    return spec
