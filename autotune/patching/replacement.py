"""The function that takes a pattern's place in a forward: its op, or where that cannot serve, the calls as written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Node, map_arg

from ..core.device import KINDS
from ..core.torch_private import is_any_autocast_enabled
from ..runtime.codegen import Call, Source, unrolled
from .calls import attempt, call_op
from .declarations import Pattern
from .matching import op_of
from .terms import is_same

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN = (Tensor, torch.nn.Parameter)


class Steps(NamedTuple):
    """A pattern as a forward has it."""

    operands: Sequence[Any]
    nodes: Sequence[Node]
    results: Sequence[Node]
    layers: Mapping[Node, Node]  # by the call of a layer, the node that stands for it


def replacement(
    pattern: Pattern, kinds: Sequence[type], steps: Steps, is_lowered: bool
) -> Callable[..., tuple[Tensor, ...]]:
    """A function from the operands to a tuple of the results. `is_lowered`: the first one's reader follows autocast."""
    in_torch, on_ops = (_as_written(pattern.name, steps, with_ops) for with_ops in (False, True))
    run, is_single = pattern.run, len(steps.results) == 1
    seen: dict[Any, tuple[torch.dtype, bool] | None] = {}

    def serve(*values: Any) -> tuple[Tensor, ...]:
        if not is_compiling():  # the compiler fuses the calls itself, and with their neighbours
            key = (is_any_autocast_enabled() and tuple(map(_autocast_dtype, KINDS)), *map(_form, values))
            if key not in seen:
                seen[key] = _result_form(in_torch, values, is_lowered) if all(map(_fits, values, kinds)) else None
            if (form := seen[key]) and (found := attempt(run, form[0], *values)) is not None:
                first, *others = (found,) if is_single else found
                return first.contiguous() if form[1] else first, *others
        return on_ops(*values)

    serve.__name__ = pattern.name
    return serve


def _form(value: Any) -> Any:
    """All that has a say in the result's dtype, or in whether it is contiguous."""
    if type(value) not in _PLAIN or value.is_nested or value.layout is not torch.strided:
        return type(value)
    if value.is_contiguous():
        return value.dtype, value.ndim, value.is_cpu
    return value.dtype, value.is_cpu, value.shape.count(1), *sorted(range(value.ndim), key=value.stride().__getitem__)


def _autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _fits(value: Any, kind: type) -> bool:
    if isinstance(value, Tensor):
        return kind is not float and type(_form(value)) is tuple and value.dtype in _FLOATS
    return kind is object or (kind is float and type(value) in (int, float))


def _result_form(as_written: Callable[..., Any], values: Sequence[Any], is_lowered: bool) -> tuple[torch.dtype, bool]:
    """Its dtype, and whether it is contiguous. Casts, autocast and the operands' order all count, so it is run."""
    result, *_ = as_written(*(each.detach() if isinstance(each, Tensor) else each for each in values))
    kind = result.device.type
    return (is_lowered and kind in KINDS and _autocast_dtype(kind)) or result.dtype, result.is_contiguous()


def _as_written(name: str, steps: Steps, with_ops: bool) -> Callable[..., tuple[Tensor, ...]]:
    operands, nodes, results, layers = steps
    parameters = [f"operand_{index}" for index in range(len(operands))]

    def variable(node: Node) -> Source:
        pairs = zip(parameters, operands, strict=True)
        return Source(next((parameter for parameter, operand in pairs if is_same(operand, node)), node.name))

    def expression(node: Node) -> Source | Call:
        if node in layers:
            return variable(layers[node])
        arguments, keywords = map_arg((node.args, node.kwargs), variable)  # type: ignore[arg-type]
        if with_ops and (op := op_of(node)):
            return Call(call_op, [op, node.target, *arguments], keywords)
        return Call(node.target, arguments, keywords)

    statements = [(node.name, expression(node)) for node in nodes]
    return unrolled("as_written", name, parameters, statements, tuple(map(variable, results)))
