"""Finds which of its tensors a traced function reads and writes."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tilelang import tvm

READ, WRITE = 1, 2  # as in TileLang's own masks

_REGIONS = ("tl.region", "tl.tileop.region")


def accesses(function: Any) -> list[int]:
    """A mask for each parameter; 0 for a scalar, and for a tensor or a pointer that is not used.

    A pointer that is handed to other code counts as read and written.
    """
    tirx = tvm.tirx
    masks: Counter[Any] = Counter()  # by the variable that points to the data, which views and reshapes share
    loads: list[Any] = []
    located: set[Any] = set()  # loads that only say where a region or a pointer begins
    pointers: dict[Any, int] = {}

    def visit(node: Any) -> None:
        if isinstance(node, tirx.BufferStore):
            masks[node.buffer.data] |= WRITE
        elif isinstance(node, tirx.BufferLoad):
            loads.append(node)
        elif isinstance(node, tirx.Var) and node.dtype == "handle":
            pointers.setdefault(node, READ | WRITE)
        elif isinstance(node, tirx.SBlock):
            for each in node.match_buffers:
                masks[each.source.buffer.data] |= READ | WRITE
        elif isinstance(node, tirx.Call) and node.args:
            name, first = getattr(node.op, "name", ""), node.args[0]
            if isinstance(first, tirx.BufferLoad) and (mask := _mask_of(name, node.args)):
                masks[first.buffer.data] |= mask
                located.add(first)
            if name.endswith(".tvm_access_ptr"):
                masks[node.args[1]] |= _constant(node.args[4])
                pointers[node.args[1]] = 0
            if "atomic" in name and isinstance(first, tirx.Call) and isinstance(first.args[0], tirx.BufferLoad):
                masks[first.args[0].buffer.data] |= READ  # its region is marked as only written

    tirx.stmt_functor.post_order_visit(function.body, visit)
    for load in (each for each in loads if each not in located):
        masks[load.buffer.data] |= READ
    return [masks[each] | pointers.get(each, 0) for each in _data_of(function)]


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
