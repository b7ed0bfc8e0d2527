"""The JSON Schema of a manifest, for the ops that exist. It is for editors: loading checks more."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from ..definition.op import STRATEGY, Op
from . import keys

Schema = dict[str, Any]


class _AsWritten(GenerateJsonSchema):
    """What YAML allows beyond the models: a lone value for a list, nothing under a key, and `<<`."""

    def tuple_schema(self, schema: Any) -> Schema:
        return _some(super().tuple_schema(schema)["items"])

    def model_fields_schema(self, schema: Any) -> Schema:
        return _closed(super().model_fields_schema(schema)["properties"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def manifest_schema(ops: Sequence[Op]) -> Schema:
    """Other top-level keys are allowed: they may be imported ops, or hold anchors."""
    file = keys.FileKeys.model_json_schema(schema_generator=_AsWritten)
    row = keys.RowKeys.model_json_schema(schema_generator=_AsWritten)
    definitions = file["$defs"] | {key: row["properties"][key] for key in keys.RowKeys.model_fields}
    definitions |= {name: kind.json_schema() for name, kind in keys.TENSOR_KEYS.items()}

    def shared(name: str, schema: Schema) -> Schema:
        """Ops of one family repeat each other, so a part goes by the first op that has it."""
        name = next((known for known, each in definitions.items() if each == schema), name)
        definitions[name] = schema
        return _ref(name)

    top = {key: file["properties"][key] for key in keys.FileKeys.model_fields}
    for op in sorted(ops, key=lambda op: op.name):
        entry = _entry(op, shared(f"space.{op.name}", _space(op)), shared(f"row.{op.name}", _row(op)))
        top |= dict.fromkeys((op.name, *op.aliases), shared(f"op.{op.name}", entry))
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "autotune manifest",
        "type": "object",
        "properties": top,
        "$defs": definitions,
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _some(item: Schema) -> Schema:
    """A list, a lone value, or nothing."""
    return {"anyOf": [{"type": ["array", "null"], "items": item}, item]}


def _closed(properties: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": {**properties, "<<": {}}, "additionalProperties": False}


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
    return space | {"additionalProperties": not all_known, "description": "Narrows or widens a knob."}


def _row(op: Op) -> Schema:
    of_tensors = {kind: _ref(name) for name, kind in keys.TENSOR_KEYS.items()}
    row: Schema = {}
    for key in (*(key for key in keys.call_keys(op) if key not in op.tensor_names), *(keys.other_keys(op) or ())):
        row[key] = of_tensors.get(kind := keys.type_of(op, key)) or kind.json_schema()
    for argument in op.arguments:
        default = argument.default
        is_json = isinstance(default, int | str) or (isinstance(default, float) and math.isfinite(default))
        if is_json and argument.kind != "tensor":
            row[argument.name]["default"] = default
    for key in sorted(keys.own_keys(op)):
        row[key] = _ref(keys.SINGULAR.get(key, key))
        if key == "inputs":
            row[key] = {"enum": list(keys.generators(op)), "description": keys.RowKeys.model_fields[key].description}
    return _closed(row) | {"additionalProperties": keys.other_keys(op) is None}
