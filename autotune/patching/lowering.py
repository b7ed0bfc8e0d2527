"""Turns a trace into a function: its guards, then its calls in order, with each match as one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torch.compiler import is_compiling
from torch.fx import Node, map_arg
from torch.nn import Module

from ..core.errors import UnsupportedError
from ..runtime.codegen import Call, IfElse, Namespace, Source, Statement, unrolled
from . import joining, shortcuts
from .calls import attempt, call_op
from .joining import Join
from .matching import Match, op_of
from .trace import Trace, rechecked

MAX_VARIANTS = 16
_CALLS_THAT_PAY = 3  # for the entry into a generated forward

Variant = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""A function of `(self, args, kwargs)`. It gives `GUARD_FAILED`, having done nothing, unless its trace holds."""


def lower(trace: Trace, matches: list[Match], owner: str, as_written: str | None) -> Variant:
    """`as_written` is the expression that serves if the trace gains nothing. With none, the graph always serves."""
    joins = joining.find(trace, matches)
    guards = [*trace.guards]
    if as_written is None or matches or serves_functions(trace) or saves_calls(trace):
        if as_written and not (matches or serves_functions(trace)):  # a compiled graph has no calls to save
            guards.insert(0, " or ".join([f"not {trace.name_of(is_compiling)}()", *shortcuts.hopes(trace)]))
        for node in reversed(trace.graph.nodes):
            if not node.users and "known" in node.meta:  # it only led to a guard
                trace.graph.erase_node(node)
        *nodes, output = trace.graph.nodes
        statements = [*_statements(nodes, output, matches, joins, trace.namespace)]
        result = _operands(output.args[0], {})
    else:
        statements, result = [], Source(as_written)
    parameters = ("self", "args", "kwargs")
    return unrolled("fused_forward", owner, parameters, statements, result, guards, trace.namespace)


def serves_functions(trace: Trace) -> bool:
    """Whether it has calls for ops, and nothing can break its guards in the middle."""
    calls = (node for node in trace.graph.nodes if op_of(node) or "pattern" in node.meta)
    return not (trace.declined or trace.opaque_calls) and any(calls)


def saves_calls(trace: Trace) -> bool:
    """Whether it is quicker than the forward by the calls of modules alone. That pays for those of our layers.

    A shortcut spans two calls or more, which pay for most of it, and may come to serve at any time.
    """
    is_enough = trace.saved_calls >= _CALLS_THAT_PAY or bool(shortcuts.hopes(trace))
    return not (trace.declined or trace.opaque_calls) and is_enough


def _statements(
    nodes: list[Node], output: Node, matches: list[Match], joins: Mapping[Node, Join], namespace: Namespace
) -> Iterator[Statement]:
    sites = {match.site: match for match in matches}
    moved = {node for match in matches for node in match.nodes} | {join.earlier for join in joins.values()}
    groups = {
        node: sites[node].nodes if node in sites else [node] for node in nodes if node in sites or node not in moved
    }
    groups |= {site: [join.earlier, *groups[site]] for site, join in joins.items()}
    last_use: dict[Node, Node] = {}
    for site, group in (groups | {output: [output]}).items():
        inputs = [each for node in group for each in node.all_input_nodes if each not in group]
        last_use.update(dict.fromkeys([*inputs, group[-1]], site))
    # An activation is freed after its last use, or inference would hold all of them at once.
    freed: dict[Node, list[Statement]] = {}
    for node, site in last_use.items():
        if node.target is not rechecked:
            freed.setdefault(site, []).append((node.name, None))
    by_earlier = {join.earlier: join for join in joins.values()}
    for node in nodes:
        if join := by_earlier.get(node):
            yield from _unless_joining(join, freed.get(join.match.site, []))
        elif node in groups:
            statements = _fused(sites[node], namespace) if node in sites else _unfused(node)
            yield from _joined(joins[node], next(statements), freed.get(node, [])) if node in joins else statements
            yield from freed.get(node, ())


def _unfused(node: Node) -> Iterator[Statement]:
    if "shortcut" in node.meta:
        yield from shortcuts.statements(node, _expression(node, {}))
    elif node.target is not rechecked:
        yield node.name, _expression(node, {})
    elif node.args[1] == "binding":
        yield None, Source(str(node.args[0]))
    elif node.args[1] == "needed":
        yield None, IfElse([Source(str(node.args[0]))], None, Call(_refuse_change, [Source("self")]))


def _fused(match: Match, namespace: Namespace) -> Iterator[Statement]:
    """The fusion's call where its conditions hold, and otherwise the calls that it stands for."""
    rechecks = _rechecks_around(match)
    yield from ((None, Source(code)) for code, kind in rechecks if kind == "binding")  # later steps have moved up here
    leading = match.call.args if match.call else (Source(str(match.nodes[0].target)), match.input)
    arguments, keywords = _operands(([*leading, *match.operands], match.call.kwargs if match.call else {}), {})
    conditions: list[Any] = [Source(code) for code, kind in rechecks if kind == "fusion"]
    conditions += map(Source, match.conditions)
    conditions += [Call(match.fusion.accepts, arguments, keywords)] if match.fusion.accepts else []
    conditions += [Source(f"{operand.name}.stride() == {match.input.name}.stride()") for operand in match.leading]
    unfused: dict[Node, Any] = {}
    for node in match.nodes:
        unfused[node] = _expression(node, unfused)
        if gate := match.gates.get(node):  # its operand is read twice, and must be computed once
            function = Source(str(gate.target)) if gate.op == "call_module" else gate.target
            unfused[node] = Call(_times_gate, [unfused[gate.all_input_nodes[0]], function])
    last = match.nodes[-1]
    call: Call | Source = Call(match.fusion.run, arguments)
    if match.call:
        attempted = namespace.write(Call(attempt, [match.fusion.run, *arguments], keywords))
        conditions.append(Source(f"({last.name} := {attempted}) is not None"))
        call = Source(last.name)
    yield last.name, IfElse(conditions, call, unfused[last]) if conditions else call


def _unless_joining(join: Join, freed: list[Statement]) -> Iterator[Statement]:
    """The earlier layer keeps its place if it can, since that decides the order in which gradients are added."""
    earlier, is_idle = join.earlier, join.match.fusion.is_idle
    (input,) = earlier.all_input_nodes
    yield earlier.name, is_idle and IfElse([Call(is_idle, [Source(input.name)])], _expression(earlier, {}), None)
    if (input.name, None) in freed and len(input.users) == 1:  # another user may be waiting too
        yield input.name, IfElse([Source(f"{earlier.name} is None")], Source(input.name), None)


def _joined(join: Join, shorter: Statement, freed: list[Statement]) -> Iterator[Statement]:
    """The join's call where its conditions hold, and otherwise the earlier layer and then the `shorter` call."""
    (earlier, match), (name, otherwise) = join, shorter
    (input,) = earlier.all_input_nodes
    given = [input, *match.call.args[1:]] if match.call else [Source(str(match.nodes[0].target)), input]
    leading = [Source(str(earlier.target)), *given, *match.operands]
    arguments, keywords = _operands((leading, match.call.kwargs if match.call else {}), {})
    waits = Source(f"{earlier.name} is None")
    conditions = [waits, *map(Source, match.conditions), Call(match.fusion.accepts, arguments, keywords)]
    yield name, IfElse(conditions, Call(match.fusion.run, arguments, keywords), None)
    yield earlier.name, IfElse([waits, Source(f"{name} is None")], _expression(earlier, {}), Source(earlier.name))
    if (input.name, None) in freed and not any(input in node.all_input_nodes for node in match.nodes):
        yield input.name, None
    yield name, IfElse([Source(f"{name} is not None")], Source(str(name)), otherwise)
    yield earlier.name, None


def _times_gate(value: Any, gate: Any) -> Any:
    return value * (getattr(value, gate)() if isinstance(gate, str) else gate(value))


def _rechecks_around(match: Match) -> list[Any]:
    """Those of its first call, and all up to its last."""
    node, found = match.nodes[0], []
    while node.prev.target is rechecked:
        node = node.prev
    while node is not match.nodes[-1]:
        found += [node.args] * (node.target is rechecked)
        node = node.next
    return found


def _expression(node: Node, inlined: Mapping[Node, Any]) -> Source | Call:
    if node.op == "get_attr":
        return Source(str(node.target))
    arguments, keywords = _operands(node.args, inlined), _operands(node.kwargs, inlined)
    if op := op_of(node):
        return Call(call_op, [op, node.target, *arguments], keywords)
    if "forward" in node.meta:
        return Call(node.meta["forward"], [Source(str(node.target)), *arguments], keywords)
    return Call(Source(str(node.target)) if node.op == "call_module" else node.target, arguments, keywords)


def _operands(value: Any, inlined: Mapping[Node, Any]) -> Any:
    return map_arg(value, lambda node: inlined.get(node, Source(node.name)))


def _refuse_change(module: Module) -> NoReturn:
    raise UnsupportedError(
        f"a submodule or a hook replaced a class or a function that {type(module).__name__} uses, in the middle of "
        "its fused forward; patch this model with fuse=False"
    )
