"""Finds which of its tensors a traced function reads and writes."""

from __future__ import annotations

from collections import defaultdict
from functools import partial, reduce
from operator import or_
from typing import Any

from tilelang import tvm

READ, WRITE = 1, 2  # as in TileLang's own masks
_READ_IN_PLACE = 4  # for a value that goes straight back into its tensor, as in `+=`

_REGIONS = ("tl.region", "tl.tileop.region")


def accesses(function: Any) -> list[int]:
    """A mask for each parameter; 0 for a scalar, and for a tensor or a pointer that is not used.

    A pointer that is handed to other code counts as read and written.
    """
    merged = (reduce(or_, masks) for masks in _uses(function))
    return [mask & (READ | WRITE) | READ * bool(mask & _READ_IN_PLACE) for mask in merged]


def may_be_workspaces(function: Any) -> list[bool]:
    """For each parameter, whether the function may make something else of what it has put there.

    One that it first reads is an update, unless it holds integers, as a counter or a lock does.
    """
    buffers = (function.buffer_map.get(each) for each in function.params)
    holds_floats = (each is not None and "float" in str(each.dtype) for each in buffers)
    return [
        reduce(or_, masks) & ~_READ_IN_PLACE == READ | WRITE and not (is_float and not masks[0] & WRITE)
        for masks, is_float in zip(_uses(function), holds_floats, strict=True)
    ]


def _uses(function: Any) -> list[list[int]]:
    """For each parameter, a mask for each use, in the order of the program."""
    tirx, parameters = tvm.tirx, set(_data_of(function))
    uses: list[tuple[Any, int, Any]] = []  # by the variable that points to the data, which views and reshapes share
    located: set[Any] = set()  # loads that only say where a region or a pointer begins
    in_place: set[Any] = set()
    pointers: dict[Any, int] = {}

    def visit_stored(data: Any, node: Any) -> None:
        if isinstance(node, tirx.BufferLoad) and node.buffer.data.same_as(data):
            in_place.add(node)

    def visit(node: Any) -> None:
        if isinstance(node, tirx.BufferStore):
            uses.append((node.buffer.data, WRITE, None))
            if node.buffer.data in parameters:
                tirx.stmt_functor.post_order_visit(node.value, partial(visit_stored, node.buffer.data))
        elif isinstance(node, tirx.BufferLoad):
            uses.append((node.buffer.data, READ, node))
        elif isinstance(node, tirx.Var) and node.dtype == "handle":
            pointers.setdefault(node, READ | WRITE)
        elif isinstance(node, tirx.SBlock):
            uses.extend((each.source.buffer.data, READ | WRITE, None) for each in node.match_buffers)
        elif isinstance(node, tirx.Call) and node.args:
            name, first = getattr(node.op, "name", ""), node.args[0]
            if isinstance(first, tirx.BufferLoad) and (mask := _mask_of(name, node.args)):
                uses.append((first.buffer.data, mask, None))
                located.add(first)
            if name.endswith(".tvm_access_ptr"):
                uses.append((node.args[1], _constant(node.args[4]), None))
                pointers[node.args[1]] = 0
            if "atomic" in name and isinstance(first, tirx.Call) and isinstance(first.args[0], tirx.BufferLoad):
                data = first.args[0].buffer.data  # its region, the last use, is marked as only written
                uses.insert(max(at for at, use in enumerate(uses) if use[0].same_as(data)), (data, READ, None))

    tirx.stmt_functor.post_order_visit(function.body, visit)
    masks: defaultdict[Any, list[int]] = defaultdict(list)
    for data, mask, load in (use for use in uses if use[2] not in located):
        masks[data].append(_READ_IN_PLACE if load in in_place else mask)
    return [[*masks[each], pointers.get(each, 0)] for each in _data_of(function)]


def holding_addresses(function: Any) -> list[int]:
    """The places of the parameters whose integers it takes as pointers, as it does those of a `T.Tensor` of `T.ptr`."""
    found: set[Any] = set()

    def visit(node: Any) -> None:
        if isinstance(node, tvm.tirx.Call) and node.dtype == "handle" and node.op.same_as(reinterpret):
            address = node.args[0]
            found.add(address.buffer.data if isinstance(address, tvm.tirx.BufferLoad) else address)

    reinterpret = tvm.ir.Op.get("tirx.reinterpret")
    tvm.tirx.stmt_functor.post_order_visit(function.body, visit)
    return [place for place, each in enumerate(_data_of(function)) if each in found]


def _data_of(function: Any) -> list[Any]:
    return [function.buffer_map[each].data if each in function.buffer_map else each for each in function.params]


def _mask_of(call: str, arguments: Any) -> int:
    if call in _REGIONS or call == "tl.access_ptr":
        return _constant(arguments[1 if call in _REGIONS else 2])
    return READ | WRITE if call.endswith(".address_of") else 0


def _constant(mask: Any) -> int:
    return int(mask) if isinstance(mask, int | tvm.tirx.IntImm) else READ | WRITE
