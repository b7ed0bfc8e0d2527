"""The JSON Schema of a manifest, for the ops that exist. It is for editors: loading checks more."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..core.device import KINDS
from ..definition.op import STRATEGY, Op
from ..definition.signature import Argument
from .options import SAMPLERS, TuningKeys
from .rows import ALIGNMENTS, call_keys, other_keys
from .settings import DIRECTIONS, MEMORY_FORMATS, SINGULAR, own_keys
from .spellings import COMMON_DTYPES, SHORT_DTYPES

Schema = dict[str, Any]

_TEXT: Schema = {"type": ["string", "number", "boolean", "null"]}
_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "str": "string"}
_OTHER_DTYPES = r"^(torch\.)?(half|[Bb]?[Ff]loat|double|u?int|long|short|bool|complex)([0-9]+\w*)?$"
_TUNING = {
    "trials": "The most trials per workload, in total over resumed runs.",
    "seed": "Seeds the sampler.",
    "sampler": "What chooses the configs to try.",
    "early_stop": "Stop at the floor, or when nothing improves.",
    "warm_start": "Learn from the nearest tuned workloads.",
    "time_limit": "Seconds for the whole run.",
    "timeout": "Seconds for one run of a kernel.",
    "build_timeout": "Seconds for one step of a build.",
    "jobs": "Parallel builds.",
}


def manifest_schema(ops: Sequence[Op]) -> Schema:
    """Other top-level keys are allowed: they may be imported ops, or hold anchors."""
    definitions = _shared()

    def shared(name: str, schema: Schema) -> Schema:
        """Ops of one family repeat each other, so a part goes by the first op that has it."""
        name = next((known for known, each in definitions.items() if each == schema), name)
        definitions[name] = schema
        return _ref(name)

    for op in ops:
        definitions[f"op.{op.name}"] = _entry(
            op, shared(f"space.{op.name}", _space(op)), shared(f"row.{op.name}", _row(op))
        )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "autotune manifest",
        "type": "object",
        "properties": {
            "imports": _some({"type": "string"}) | _says("Files or modules that define ops. This runs their code."),
            "tuning": _closed({key: _option(key) for key in TuningKeys.model_fields}),
            **{name: _ref(f"op.{op.name}") for op in ops for name in (op.name, *op.aliases)},
        },
        "definitions": definitions,
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _says(description: str) -> Schema:
    return {"description": description}


def _some(item: Schema) -> Schema:
    """A list, a lone value, or nothing."""
    return {"anyOf": [{"type": ["array", "null"], "items": item}, item]}


def _closed(properties: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": {**properties, "<<": {}}, "additionalProperties": False}


def _option(key: str) -> Schema:
    default = TuningKeys.model_fields[key].default
    if key == "sampler":
        kind: Schema = {"enum": list(SAMPLERS)}
    elif isinstance(default, bool):
        kind = {"type": "boolean"}
    else:
        kind = {"type": "integer" if key in ("trials", "seed", "jobs") else "number", "minimum": 0}
    return kind | _says(_TUNING[key]) | ({} if default is None else {"default": default})


def _shared() -> Schema:
    size = {"type": ["integer", "string"], "minimum": 0}
    sizes = {"type": ["array", "string", "integer", "null"], "items": size}
    dtype = {"anyOf": [{"enum": [*COMMON_DTYPES, *SHORT_DTYPES]}, {"type": "string", "pattern": _OTHER_DTYPES}]}
    return {
        "shape": sizes | _says("Sizes, or names from sweep. null leaves an optional tensor out."),
        "strides": sizes | _says("In elements. By default the tensor is contiguous."),
        "dtype": dtype,
        "align": {"enum": list(ALIGNMENTS)} | _says("The alignment of the tensor's address, in bytes."),
        "label": _TEXT | _says("Stands for the shapes in the id."),
        "tags": _some(_TEXT) | _says("--tag selects by these."),
        "dtypes": _some(_ref("dtype")) | _says("One workload for each. By default float32."),
        "devices": _some({"enum": list(KINDS)}) | _says("The row is skipped on any other kind of device."),
        "sweep": {"type": ["object", "null"], "additionalProperties": {"minItems": 1}}
        | _says("Lists of values for the row's keys and named dimensions. The row stands for their cross product."),
        "direction": {"enum": list(DIRECTIONS)} | _says("backward stands for the workloads of the op's gradient."),
        "requires_grad": _some({"type": ["string", "boolean"]}) | _says("The inputs that get a gradient."),
        "memory_format": {"enum": list(MEMORY_FORMATS)} | _says("The layout of the 4-D and 5-D tensors."),
        "calls": {"type": "integer", "minimum": 0} | _says("How often the program runs it."),
    }


def _entry(op: Op, space: Schema, row: Schema) -> Schema:
    return {
        "description": (op.reference.__doc__ or op.name).strip().splitlines()[0],
        "type": ["object", "null"],
        "properties": {"space": space, "workloads": {}},
        # TileOPs' signature may declare further keys for the rows.
        "if": {"required": ["signature"], "properties": {"signature": {"required": ["forall"]}}},
        "else": {"properties": {"workloads": _some(row)}},
    }


def _space(op: Op) -> Schema:
    knobs = {knob for template in op.templates for knob in template.fixed_knobs()}
    strategies = _some({"enum": sorted({template.name for template in op.templates if not template.generic})})
    # The values are left out: a manifest may widen them.
    space = _closed({STRATEGY: strategies, **{knob: {"minItems": 1} for knob in sorted(knobs)}})
    all_known = all(template.generic or template.fixed_knobs() for template in op.templates)
    return space | {"additionalProperties": not all_known} | _says("Narrows or widens a knob.")


def _row(op: Op) -> Schema:
    keys: Schema = {}
    for key, argument in {**call_keys(op), **dict.fromkeys(other_keys(op) or ())}.items():
        ending = key.rpartition("_")[2]
        if argument is not None and argument.kind != "tensor":
            keys[key] = _argument(argument)
        elif ending in ("shape", "strides", "dtype", "align"):
            keys[key] = _ref(ending)
        elif argument is None:
            keys[key] = {"type": "boolean"} if key in op.modes else {}
    for key in sorted(own_keys(op)):
        inputs = {"enum": list(op.inputs) or ["typical"]} | _says("The generator of the data that is timed.")
        keys[key] = inputs if key == "inputs" else _ref(SINGULAR.get(key, key))
    return _closed(keys) | {"additionalProperties": other_keys(op) is None}


def _argument(argument: Argument) -> Schema:
    name = argument.type or ""
    kind = _TYPES.get(name.removesuffix("[]"))
    # An editor that follows YAML 1.1 reads 1e-5 as text.
    is_list = name.endswith("[]")  # which may be written as text
    is_text = kind == "number" or is_list or (argument.takes_text and kind != "string")
    types = [kind, *["string"] * is_text, *["array"] * is_list, *["null"] * argument.optional]
    described = _ref("dtype") if name == "ScalarType" else {"type": types} if kind else {}
    default = argument.default
    is_json = isinstance(default, int | str) or (isinstance(default, float) and math.isfinite(default))
    return described | ({"default": default} if is_json else {})
