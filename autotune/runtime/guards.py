"""Takes out of a compiled graph's guards those that check only this package's own objects, or repeat another.

Dynamo guards on all that it reads on its way through a layer and an op, and checks that at every step. What a program
can change stays guarded: the settings, the answers, the members of classes, and whatever is not ours.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..core.torch_private import Guard
from ..definition.families import BUILT_IN
from ..definition.op import Op
from .codegen import GENERATED

_VALUES = (type(None), bool, int, float, str)


class _Place(NamedTuple):
    """What an expression reads: an object that is always the same, and the steps from it to what may change."""

    start: Any
    steps: tuple[str, ...] = ()


def needless(guards: Sequence[Guard], scope: Mapping[str, Any]) -> Iterator[Guard]:
    """`scope` has the names that the guards' expressions use: `G` for the globals, and `L` for the locals."""
    typed = {guard.subjects[0] for guard in guards if guard.is_on_type}
    read: list[tuple[Guard, list[_Place]]] = []
    # Of equal guards the first stays, and a short expression is the quickest.
    for guard in sorted(guards, key=lambda each: len(each.subjects[0])):
        if all(each.startswith("G[") or "type(" in each or "__class__" in each for each in guard.subjects):
            with suppress(SyntaxError, AttributeError, LookupError, NameError):  # it stays
                nodes = (ast.parse(each, mode="eval").body for each in guard.subjects)
                read.append((guard, [_place(node, scope, typed) for node in nodes]))
    # A function whose code is guarded where it is a member, as `ReLU.forward`, needs no such guard of its own.
    members = (place for guard, (place, *_) in read if guard.check == "ID_MATCH" and place.steps[1:] == ("__code__",))
    covered = {id(getattr(start, steps[0], None)) for start, steps in members if isinstance(start, type | ModuleType)}
    seen: set[Any] = set()
    for guard, places in read:
        key = (guard.check, *((id(start), steps) for start, steps in places))
        if key in seen or all(_always_holds(guard, place, covered) for place in places):
            yield guard
        seen.add(key)


def _always_holds(guard: Guard, place: _Place, covered: set[int]) -> bool:
    if place.steps == ("__code__",):  # a program's may be reloaded in place
        return id(place.start) in covered or _is_ours(place.start)
    return not place.steps and (guard.is_on_identity or _is_frozen(place.start))


def _place(node: ast.expr, scope: Mapping[str, Any], typed: set[str]) -> _Place:
    """Raises LookupError unless it starts at something of ours. Each of `typed` has a guard on its type."""
    match node:
        case ast.Subscript(ast.Name("G"), ast.Constant(str(name))):
            if name.startswith(("__import_", "___unnamed_scope")) and _is_frozen(scope["G"][name]):  # Dynamo's names
                return _Place(scope["G"][name])
        case ast.Call(ast.Name("type"), [module]) | ast.Attribute(module, "__class__"):
            if (text := ast.unparse(module)) in typed and hasattr(kind := type(eval(text, dict(scope))), "_replaces"):
                return _Place(kind)
        case ast.Call(ast.Name("dict"), [inner]):
            start, steps = _place(inner, scope, typed)
            return _Place(start, (*steps, "dict()"))
        case ast.Subscript(inner, ast.Constant(key)):
            start, steps = _place(inner, scope, typed)
            return _Place(start, (*steps, f"[{key!r}]")) if steps or not _is_frozen(start) else _Place(start[key])
        case ast.Attribute(inner, name):
            start, steps = _place(inner, scope, typed)
            if isinstance(start, partial) and not steps and name == "keywords" and _is_frozen(start):
                return _Place(())
            return _Place(start, (*steps, name)) if steps or not _keeps(start, name) else _Place(getattr(start, name))
    raise LookupError


def _keeps(holder: Any, name: str) -> bool:
    """Whether the attribute is always the same object. A module's flags and numbers need not be."""
    if isinstance(holder, type):
        return name == "_shipped"  # a layer's record of PyTorch's code
    if _is_ours(holder):
        return name == "nowait"
    return _is_frozen(holder) and not (isinstance(holder, ModuleType) and type(getattr(holder, name)) in _VALUES)


def _is_frozen(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return _is_our_namespace(vars(value))
    if type(value) is dict:
        return GENERATED in value
    if type(value) is partial:
        return _is_ours(value.func) and not value.keywords
    return type(value) in (*_VALUES, tuple, CodeType, Op)


def _is_ours(function: Any) -> bool:
    """But for an op that has yet to count its outputs, whose function may be renewed in place."""
    if not (isinstance(function, FunctionType) and _is_our_namespace(function.__globals__)):
        return False
    return not (hasattr(function, "definition") and function.definition.counts_outputs_late)


def _is_our_namespace(names: dict[str, Any]) -> bool:
    return GENERATED in names or str(names.get("__name__")).partition(".")[0] in ("autotune", BUILT_IN)
