"""A pattern that serves only some calls is a *shortcut*. It is tried first, and the steps that it spans stay.

So a call that it does not accept runs what it would have run anyway, with any other patterns among those steps.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ..runtime.codegen import Call, IfElse, Source, Statement
from .declarations import Pattern
from .trace import Trace


@dataclass(frozen=True)
class Shortcut:
    pattern: Pattern
    function: Callable[..., Any]  # of the operands; it gives the result or None
    operands: Sequence[Any]
    nodes: Collection[Node]  # as they were before other patterns were replaced
    last: Node
    guards: Sequence[str]  # that the code of its layers needs


def mark(shortcuts: Iterable[Shortcut], trace: Trace, calls: Collection[Node]) -> None:
    """Those that the `calls` of other patterns have left whole, and that overlap no earlier one."""
    present = set(trace.graph.nodes)
    for shortcut in shortcuts:
        computed = [each for each in shortcut.operands if isinstance(each, Node) and each.op != "get_attr"]
        if not present.issuperset([shortcut.last, *computed]):
            continue
        steps = _steps(shortcut.last, computed)
        users = (user for node in steps[:-1] for user in node.users if user.users or "known" not in user.meta)
        is_own = all((node in shortcut.nodes or node in calls) and "shortcut" not in node.meta for node in steps)
        if is_own and set(steps).issuperset(users) and all(each < steps[0] for each in computed):
            steps[0].meta["tries_shortcut"] = True
            for node in steps:
                node.meta["shortcut"] = shortcut


def _steps(last: Node, operands: Collection[Node]) -> list[Node]:
    found, waiting = set(), [last]
    while waiting:
        if (node := waiting.pop()) not in found and node not in operands and node.op != "get_attr":
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)


def hopes(trace: Trace) -> list[str]:
    """For each kind of shortcut in the trace, the condition that it could serve."""
    patterns = (node.meta["shortcut"].pattern for node in trace.graph.nodes if "tries_shortcut" in node.meta)
    tests = dict.fromkeys(pattern.is_idle for pattern in patterns)
    return [f"not {trace.name_of(test)}()" if test else "True" for test in tests]


def statements(node: Node, expression: Any) -> Iterator[Statement]:
    """For one of a shortcut's steps. The variable of the last one holds the shortcut's result, or None."""
    shortcut = node.meta["shortcut"]
    result, pattern = shortcut.last.name, shortcut.pattern
    if "tries_shortcut" in node.meta:
        operands = [_variable(each) if isinstance(each, Node) else each for each in shortcut.operands]
        conditions = [*(Source(f"({guard})") for guard in shortcut.guards), Call(pattern.accepts, operands)]
        attempt = IfElse(conditions, Call(shortcut.function, operands), None)
        yield result, IfElse([Call(pattern.is_idle)], None, attempt) if pattern.is_idle else attempt
    otherwise = Source(result) if node is shortcut.last else None
    yield node.name, IfElse([Source(f"{result} is None")], expression, otherwise)


def _variable(node: Node) -> Source:
    """A layer's parameter has no statement of its own."""
    return Source(str(node.target) if node.op == "get_attr" else node.name)
