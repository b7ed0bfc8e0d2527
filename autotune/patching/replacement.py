"""The function that takes a pattern's place in a forward: its op, or where that cannot serve, the calls as written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Node, map_arg

from ..core.device import KINDS
from ..core.torch_private import is_alias_of, is_func_transforming
from ..runtime.codegen import Call, IfElse, Namespace, Source, unrolled
from ..runtime.watching import unwatched
from .calls import attempt, call_op
from .declarations import Pattern
from .matching import op_of
from .terms import is_same

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN = (Tensor, torch.nn.Parameter)
_UNSEEN = object()


class Steps(NamedTuple):
    """A pattern as a forward has it."""

    operands: Sequence[Any]
    nodes: Sequence[Node]
    results: Sequence[Node]
    layers: Mapping[Node, Node]  # by the call of a layer, the node that stands for it
    at_risk: Sequence[int]  # the operands that the op may save, and that other code may overwrite
    is_lowered: bool  # whether the first result's only reader follows autocast


class _Form(NamedTuple):
    """What the calls as written make of one kind of operands."""

    dtype: torch.dtype
    is_contiguous: bool
    copied: list[int]  # the operands at risk that these calls do not save


def replacement(pattern: Pattern, kinds: Sequence[type], steps: Steps) -> Callable[..., Any]:
    """A function from the operands to a tuple of the results. That of a shortcut gives its one result, or None."""
    in_torch = _as_written(pattern.name, steps, with_ops=False)
    on_ops = _nothing if pattern.accepts else _as_written(pattern.name, steps, with_ops=True)
    run, is_single = pattern.run, len(steps.results) == 1
    key_of, seen = _key_function(pattern.name, kinds), dict[Any, Any]()

    def serve(*values: Any) -> tuple[Tensor, ...]:
        if is_compiling() or is_func_transforming():  # the compiler fuses the calls itself, and with their neighbours
            return on_ops(*values)
        if (form := seen.get(key := key_of(*values), _UNSEEN)) is _UNSEEN:
            fits = all(map(_fits, values, kinds))
            form = seen[key] = _result_form(in_torch, pattern, values, steps) if fits else None
        if form:
            given = [*values]
            for index in form.copied:
                given[index] = values[index].clone()
            if (found := attempt(run, form.dtype, *given)) is not None:
                first, *others = (found,) if is_single else found
                return first.contiguous() if form.is_contiguous else first, *others
        return on_ops(*values)

    def try_shortcut(*values: Any) -> Tensor | None:
        if is_compiling():  # the compiler drops these calls, since only the form of their result is used
            (written,) = in_torch(*values)
            return attempt(run, _dtype(written, steps.is_lowered), *values) if written.is_contiguous() else None
        return None if is_func_transforming() else serve(*values)[0]

    serve.__name__ = try_shortcut.__name__ = pattern.name
    return try_shortcut if pattern.accepts else serve


def _nothing(*values: Any) -> tuple[Any, ...]:
    return (None,)


def _key_function(name: str, kinds: Sequence[type]) -> Callable[..., Any]:
    """Written out, since a step that is bound by the host pays about a microsecond for each of Python's frames."""
    parameters, namespace = [f"operand_{index}" for index in range(len(kinds))], Namespace()
    plain, strided, form = map(namespace.name_of, (_PLAIN, torch.strided, _form))
    casts = [
        IfElse([Call(torch.is_autocast_enabled, [kind])], Call(torch.get_autocast_dtype, [kind]), None)
        for kind in KINDS
    ]
    forms = [
        Source(
            f"(type({x}) if type({x}) not in {plain} else ({x}.dtype, {x}.is_cpu, {x}.requires_grad, {x}.ndim) "
            f"if not {x}.is_nested and {x}.layout is {strided} and {x}.is_contiguous() else {form}({x}))"
        )
        for x in parameters
    ]
    return unrolled("key_of", name, parameters, [], (*casts, Call(torch.is_grad_enabled), *forms), namespace=namespace)


def _form(value: Any) -> Any:
    """All that has a say in a `_Form`."""
    if type(value) not in _PLAIN or value.is_nested or value.layout is not torch.strided:
        return type(value)
    if value.is_contiguous():
        return value.dtype, value.is_cpu, value.requires_grad, value.ndim
    order = sorted(range(value.ndim), key=value.stride().__getitem__)
    return value.dtype, value.is_cpu, value.requires_grad, value.shape.count(1), *order


def _autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _fits(value: Any, kind: type) -> bool:
    if isinstance(value, Tensor):
        return kind is not float and type(_form(value)) is tuple and value.dtype in _FLOATS
    return kind is object or (kind is float and type(value) in (int, float))


def _result_form(as_written: Callable[..., Any], pattern: Pattern, values: Sequence[Any], steps: Steps) -> _Form | None:
    """Casts, autocast and the operands' order all count, so the calls are run.

    No mode or hook may see that, since a checkpoint's second pass must make the same calls as its first.
    """
    unsaved = [index for index in steps.at_risk if isinstance(values[index], Tensor)]

    def note(saved: Tensor) -> None:
        unsaved[:] = [index for index in unsaved if not is_alias_of(saved, values[index])]

    with unwatched(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        result, *others = as_written(*values)
        if others and [each.dtype for each in others] != _further_dtypes(pattern, values):
            return None
    if pattern.accepts and not result.is_contiguous():  # as a sum is whose other operand is transposed
        return None
    return _Form(_dtype(result, steps.is_lowered), result.is_contiguous(), unsaved * result.requires_grad)


def _dtype(result: Tensor, is_lowered: bool) -> torch.dtype:
    kind = result.device.type
    return (is_lowered and kind in KINDS and _autocast_dtype(kind)) or result.dtype


def _further_dtypes(pattern: Pattern, values: Sequence[Any]) -> list[torch.dtype] | None:
    """`run` is told only the first result's dtype. It gives the others as a spelling does, with no casts."""
    try:
        with torch.no_grad():
            return [each.dtype for each in pattern.spellings[0](*values)[1:]]
    except RuntimeError:  # it needs those casts
        return None


def _as_written(name: str, steps: Steps, with_ops: bool) -> Callable[..., tuple[Tensor, ...]]:
    operands, nodes, results, layers, *_ = steps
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
