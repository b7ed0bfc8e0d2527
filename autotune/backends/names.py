"""The names of a traced function's variables, which end up in C."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from tilelang import tvm
from tvm.script.ir_builder import IRBuilder

from .structure import VARIABLES

# Python takes these as names, and C++ or CUDA does not.
_RESERVED = re.compile(
    "alignas|alignof|asm|auto|bitand|bitor|bool|case|catch|char|compl|concept|const|const_cast|consteval|constexpr|"
    "constinit|decltype|default|delete|do|double|dynamic_cast|enum|errno|explicit|export|extern|false|float|friend|"
    "goto|inline|int|linux|long|mutable|namespace|new|noexcept|nullptr|operator|(not|or|and|xor)_eq|xor|private|"
    "protected|public|register|reinterpret_cast|requires|short|signed|sizeof|static|static_assert|static_cast|struct|"
    "switch|template|this|thread_local|throw|true|typedef|typeid|typename|union|unix|unsigned|using|virtual|void|"
    "volatile|blockDim|blockIdx|gridDim|threadIdx|warpSize|EOF|INFINITY|NAN|NULL"
)


def tell_parameters_apart(function: Any) -> None:
    """Parameters are found by name, and TileLang renames one after any variable that holds it or an alias of it."""
    taken = set()
    for position, param in enumerate(function.params):
        parameter = function.buffer_map.get(param, param)
        name = parameter.name if parameter.name not in taken else f"{parameter.name}_{position}"
        if name != parameter.name or name != getattr(parameter, "data", parameter).name:
            IRBuilder.name(name, parameter)
        taken.add(name)


def tell_sizes_apart(buffers: Iterable[Any]) -> None:
    """A launch finds dynamic sizes by name, and a key ignores names, so two variables must not share one."""
    first: dict[str, Any] = {}
    for buffer in buffers:
        for size in (each for each in (*buffer.shape, *buffer.strides) if isinstance(each, tvm.tirx.Var)):
            while not first.setdefault(size.name, size).same_as(size):
                IRBuilder.name(f"{buffer.name}_{size.name}", size)


def fit_for_c(function: Any, names: Iterable[str]) -> Any:
    """The function with every name that a compiler would refuse spelled another way."""
    if all(_fitted(name) == name for name in names):
        return function
    graph = json.loads(tvm.ir.save_json(function))
    nodes = graph["nodes"]
    # A string may be a name and a value at once, so the new names are nodes of their own.
    for node in nodes[:]:
        if node["type"] in VARIABLES:
            name = nodes[node["data"]["name"]]["data"]
            if _fitted(name) != name:
                node["data"]["name"] = len(nodes)
                nodes.append({"type": "ffi.String", "data": _fitted(name)})
    return tvm.ir.load_json(json.dumps(graph))


def _fitted(name: str) -> str:
    return (
        f"{name}_"
        if _RESERVED.fullmatch(name)
        else name.encode("ascii", "backslashreplace").decode().replace("\\", "_")
    )
