"""Hashes a traced function by its structure: what its variables are called and where it was written are left out.

TVM's own structural hash has 64 bits and mixes small integers poorly, and two programs must never share a key.
"""

from __future__ import annotations

import hashlib
import json
from functools import cache
from typing import Any, NamedTuple

from tilelang import tvm
from tvm_ffi.core import _lookup_or_register_type_info_from_type_key as type_info

VARIABLES = ("tirx.Var", "tirx.SizeVar", "tirx.Buffer")  # equal ones are still different things
_INLINE = ("int", "bool", "float", "DataType")


class Structure(NamedTuple):
    hash: str
    texts: list[str]  # among which is any C that it carries
    names: list[str]  # of its variables


def structure_of(function: Any) -> Structure:
    graph = json.loads(tvm.ir.save_json(function.with_attr("global_symbol", "main")))
    hashes: list[str] = []
    texts, names = [], []
    for node in graph["nodes"]:  # each comes after those that it refers to, by their index
        kind, data = node["type"], node.get("data")
        if kind == "ffi.Array":
            data = [hashes[index] for index in data]
        elif kind == "ffi.Map":
            data = sorted([hashes[key], hashes[value]] for key, value in zip(data[::2], data[1::2], strict=True))
        elif kind == "ffi.String":
            texts.append(str(data))
        elif isinstance(data, dict):
            references = _references(kind)
            data = {name: hashes[value] if name in references else value for name, value in data.items()}
            data.pop("span", None)
            if kind in VARIABLES:
                names.append(graph["nodes"][node["data"]["name"]]["data"])
                data["name"] = len(names)
        hashes.append(hashlib.sha256(repr((kind, data)).encode()).hexdigest())
    return Structure(hashes[graph["root_index"]], texts, names)


@cache
def _references(kind: str) -> frozenset[str]:
    """The fields of a type that hold other nodes."""
    info: Any = type_info(kind)
    names = set()
    while info is not None:
        schemas = {field.name: json.loads(field.metadata["type_schema"]) for field in info.fields or ()}
        names |= {name for name, schema in schemas.items() if schema["type"] not in _INLINE}
        info = info.parent_type_info
    return frozenset(names)
