"""Turns a manifest row into workloads, and a workload back into a row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..definition.op import Op
from ..definition.signature import REQUIRED, Argument
from ..device import KINDS
from ..errors import ArgumentError, ManifestError, suggest
from ..workload import FULL_ALIGNMENT, TensorSpec, Workload, dtype_name
from ..yamlfile import Section, as_list

_ROW_KEYS = ("label", "tags", "dtypes", "dtype", "devices", "memory_format", "calls", "inputs")
_RESERVED = ("sweep", "direction", "requires_grad")
_TENSOR_KEYS = ("shape", "dtype", "strides", "align")
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_COMMON_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
_MEMORY_FORMATS = ("contiguous", "channels_last")


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    tags: tuple[str, ...]
    devices: tuple[str, ...]
    inputs: str | None
    calls: int


def read_row(op: Op, section: Section) -> Iterator[Row]:
    """A workload for each dtype, and for each row that the op makes of it."""
    settings = _settings(op, section)
    for key in _RESERVED:
        if key in settings:
            raise section.error(key, f"the key {key} is reserved, and this version does not support it")
    tags = tuple(str(tag) for tag in as_list(settings.get("tags")))
    devices = tuple(_one_of(section, "devices", kind, KINDS) for kind in as_list(settings.get("devices"))) or KINDS
    inputs = settings.get("inputs") and _one_of(section, "inputs", section["inputs"], tuple(op.inputs) or ("typical",))
    _one_of(section, "memory_format", settings.get("memory_format") or "contiguous", _MEMORY_FORMATS)
    if not _is_count(calls := settings.get("calls", 1)):
        raise section.error("calls", f"calls must be a whole number, not {calls!r}")
    label = section.spelling.get("label", settings["label"]) if settings.get("label") is not None else None
    for parts, workload in _expand(op, section):
        try:
            op.output_specs(workload)
        except (ValueError, RuntimeError) as error:
            raise _rejected(section, error) from None
        yield Row("-".join([label or parts[0], *parts[1:]]), workload, tags, devices, inputs, calls)


def workloads_of(op: Op, row: Mapping[str, Any]) -> list[Workload]:
    """The workloads of a row that comes from no file. The op's reference is not run."""
    section = Section(Path("row"), 1)
    section.update(row)
    return [workload for _, workload in _expand(op, section)]


def as_row(workload: Workload) -> dict[str, Any]:
    """The row that gives back this workload's key."""
    row: dict[str, Any] = {}
    for name, spec in workload.tensors.items():
        row.update({f"{name}_{key}": value for key, value in (spec.to_json() if spec else {"shape": None}).items()})
    return row | {name: _written(value) for name, value in {**workload.statics, **workload.scalars}.items()}


def _written(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_written(each) for each in value]
    return str(value) if isinstance(value, torch.dtype) else value


def _settings(op: Op, section: Section) -> dict[str, Any]:
    """The keys that are about the row itself. An op's argument of the same name comes first."""
    taken = set(op.names) - set(op.tensor_names)
    return {key: value for key, value in section.items() if key in (*_ROW_KEYS, *_RESERVED) and key not in taken}


def _expand(op: Op, section: Section) -> Iterator[tuple[list[str], Workload]]:
    """Each workload, after the parts of its name."""
    settings = _settings(op, section)
    if "dtype" in settings and "dtypes" in settings:
        raise section.error("dtype", "give dtypes or dtype, not both")
    given = {key: section[key] if key in op.names else _parse(section, key) for key in section if key not in settings}
    shapes = [value for key, value in given.items() if key.endswith("_shape") and isinstance(value, tuple)]
    name = "-".join("x".join(map(str, shape)) or "scalar" for shape in shapes) or op.name
    dtypes_key = "dtype" if "dtype" in settings else "dtypes"
    for dtype in [_dtype(section, dtypes_key, each) for each in as_list(settings.get(dtypes_key))] or ["float32"]:
        row = {**given, "dtypes": dtype}
        variants = op.rows(row) if op.rows else [row]
        for variant in variants:
            workload = _workload(op, variant, section)
            varied = [
                _name_of(key, value)
                for key, value in variant.items()
                if key in workload.statics and any(other.get(key) != value for other in variants)
            ]
            yield [name, dtype, *varied], workload


def _name_of(key: str, value: Any) -> str:
    return key if value is True else f"no-{key}" if value is False else f"{key}-{value}"


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 2**63


def _one_of(section: Section, key: str, value: Any, known: tuple[str, ...]) -> str:
    if value not in known:
        raise section.error(key, f"{key} cannot be {value!r}; {suggest(value, known)}")
    return value


def _dtype(section: Section, key: str, value: Any) -> str:
    name = dtype_name(str(value).lower())
    dtype = vars(torch).get(_SHORT_DTYPES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise section.error(key, f"unknown dtype {value!r}; {suggest(name, _COMMON_DTYPES)}")
    return dtype_name(dtype)


def _parse(section: Section, key: str) -> Any:
    value = section[key]
    if value is not None and key.endswith(("_shape", "_strides")):
        if not isinstance(value, list) or not all(map(_is_count, value)):
            raise section.error(
                key, f"{key} must be a list of whole numbers, none negative, such as [8, 64]; not {value!r}"
            )
        return tuple(value)
    return _dtype(section, key, value) if value is not None and key.endswith("_dtype") else value


def _workload(op: Op, row: dict[str, Any], section: Section) -> Workload:
    known = [*op.names, *op.modes, *(f"{name}_{key}" for name in op.tensor_names for key in _TENSOR_KEYS)]
    for key in row:
        if key not in known and key != "dtypes":
            # The op may have renamed it, so look for the key as it was typed.
            typed = next(
                (each for each in section if each == key or each.partition("_")[2] == key.partition("_")[2] != ""), key
            )
            typed = key if key in section else typed
            prefix = typed.partition("_")[0]
            spellings = [*known, *_ROW_KEYS, *([f"{prefix}_{each}" for each in _TENSOR_KEYS] if typed != key else [])]
            hint = suggest(typed, set(spellings) - set(op.tensor_names))
            raise section.error(typed, f"unknown key {typed!r} for {op.name}; {hint}")
    values: dict[str, Any] = {name: bool(row.get(name, False)) for name in op.modes}
    for argument in op.arguments:
        values[argument.name] = (_tensor if argument.kind == "tensor" else _plain)(argument, row, section)
    try:
        return op.workload(values)
    except (ValueError, RuntimeError) as error:
        raise _rejected(section, error) from None


def _rejected(section: Section, error: Exception) -> ManifestError:
    return section.error(next((key for key in section if key.endswith("_shape")), None), str(error))


def _plain(argument: Argument, row: dict[str, Any], section: Section) -> Any:
    value = row.get(argument.name, argument.default)
    if value is REQUIRED:
        raise section.error(None, f"the row needs {argument.name}")
    kind = (argument.type or "").removesuffix("[]")

    def with_dtypes(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(with_dtypes, value))
        if isinstance(value, str) and (kind == "ScalarType" or (kind != "str" and value.startswith("torch."))):
            return getattr(torch, _dtype(section, argument.name, value))
        return value

    try:
        return argument.normalise(with_dtypes(value))
    except ArgumentError as error:
        raise section.error(argument.name, str(error)) from None


def _tensor(argument: Argument, row: dict[str, Any], section: Section) -> TensorSpec | None:
    name = argument.name
    if row.get(name) is not None:
        raise section.error(name, f"{name} is a tensor; give its shape as {name}_shape")
    shape, dtype, strides, align = (row.get(f"{name}_{key}") for key in _TENSOR_KEYS)
    if shape is None or name in row:
        if argument.optional:
            return None
        raise section.error(None, f"the row needs {name}_shape")
    if strides is not None and len(strides) != len(shape):
        raise section.error(f"{name}_strides", f"{len(strides)} strides for a shape of {len(shape)} dimensions")
    channels_last = section.get("memory_format") == "channels_last" and "memory_format" not in row  # the op's own
    if strides is None and channels_last and len(shape) in (4, 5):
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    spec = TensorSpec(shape, dtype or row["dtypes"], strides, FULL_ALIGNMENT if align is None else align)
    if spec.align not in (1, 2, 4, 8, 16) or spec.align < spec.itemsize:
        raise section.error(
            f"{name}_align", f"an alignment is a power of two from {spec.itemsize} to 16 bytes, not {align!r}"
        )
    return spec
