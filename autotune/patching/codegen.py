"""Writes a trace as a Python function: its guards, then its calls, with each match as one call."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.fx import Node

from ..core.errors import UnsupportedError
from .matching import Match
from .trace import Trace, rechecked

GUARD_FAILED = object()
Variant = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


def generate(trace: Trace, matches: list[Match], original: type[torch.nn.Module]) -> Variant:
    """A function of `(self, args, kwargs)`. It gives `GUARD_FAILED`, having done nothing, unless the trace holds."""
    lines = [f"if not ({guard}): return {trace.name_of(GUARD_FAILED)}" for guard in trace.guards]
    if matches:
        lines += _Writer(trace).body(matches)
    else:
        lines.append(f"return {trace.name_of(original)}.forward(self, *args, **kwargs)")
    source = "\n    ".join(["def fused_forward(self, args, kwargs):", *lines]) + "\n"
    filename = f"<{original.__name__} fused by autotune {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # for tracebacks
    namespace = dict(trace.constants)
    exec(compile(source, filename, "exec"), namespace)
    return namespace["fused_forward"]


def _changed(module: torch.nn.Module) -> NoReturn:
    raise UnsupportedError(
        f"a submodule or a hook replaced a class or a function that {type(module).__name__} uses, in the middle of "
        "its fused forward; patch this model with fuse=False"
    )


def _rechecks_around(match: Match) -> list[Any]:
    """Those of its first call, and all up to its last."""
    node, found = match.nodes[0], []
    while node.prev.target is rechecked:
        node = node.prev
    while node is not match.nodes[-1]:
        found += [node.args] * (node.target is rechecked)
        node = node.next
    return found


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def body(self, matches: list[Match]) -> Iterator[str]:
        sites = {match.site: match for match in matches}
        moved = {node for match in matches for node in match.nodes}
        groups = [
            (sites[node].nodes if node in sites else [node], sites.get(node))
            for node in self.trace.graph.nodes
            if node in sites or node not in moved
        ]
        last_use = {}
        for index, (nodes, _) in enumerate(groups):
            inputs = [each for node in nodes for each in node.all_input_nodes if each not in nodes]
            last_use.update(dict.fromkeys([*inputs, nodes[-1]], index))
        # An activation is freed after its last use, or inference would hold all of them at once.
        dead: dict[int, list[str]] = {}
        for node, index in last_use.items():
            if node.op != "output" and node.target is not rechecked:
                dead.setdefault(index, []).append(node.name)
        for index, (nodes, match) in enumerate(groups):
            yield from self.fused(match) if match else self.statement(nodes[0])
            if index in dead and nodes[0].op != "output":
                yield f"del {', '.join(dead[index])}"

    def fused(self, match: Match) -> Iterator[str]:
        name_of, result = self.trace.name_of, match.nodes[-1].name
        arguments = ", ".join([str(match.nodes[0].target), *(node.name for node in (match.input, *match.operands))])
        call = f"{name_of(match.fusion.run)}({arguments})"
        rechecks = _rechecks_around(match)
        yield from (source for source, kind in rechecks if kind == "binding")  # later steps have moved up to here
        conditions = [source for source, kind in rechecks if kind == "fusion"]
        conditions += [f"{name_of(match.fusion.accepts)}({arguments})"] if match.fusion.accepts else []
        conditions += [f"{operand.name}.stride() == {match.input.name}.stride()" for operand in match.leading]
        if not conditions:
            yield f"{result} = {call}"
            return
        unfused: dict[Node, str] = {}
        for node in match.nodes:
            unfused[node] = self.expression(node, unfused)
        yield f"{result} = {call} if {' and '.join(conditions)} else {unfused[match.nodes[-1]]}"

    def statement(self, node: Node) -> Iterator[str]:
        if node.op == "output":
            yield f"return {self.value(node.args[0], {})}"
        elif node.target is not rechecked:
            yield f"{node.name} = {self.expression(node, {})}"
        elif node.args[1] == "binding":
            yield str(node.args[0])
        elif node.args[1] == "needed":
            yield f"if not ({node.args[0]}): {self.trace.name_of(_changed)}(self)"

    def expression(self, node: Node, inlined: dict[Node, str]) -> str:
        if node.op == "get_attr":
            return str(node.target)
        arguments = [self.value(argument, inlined) for argument in node.args]
        arguments += [f"{name}={self.value(argument, inlined)}" for name, argument in node.kwargs.items()]
        if node.op == "call_method":
            return f"{arguments[0]}.{node.target}({', '.join(arguments[1:])})"
        callee = node.target if node.op == "call_module" else self.trace.name_of(node.target)
        return f"{callee}({', '.join(arguments)})"

    def value(self, value: Any, inlined: dict[Node, str]) -> str:
        if isinstance(value, Node):
            return inlined.get(value, value.name)
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step), inlined)}"
        if isinstance(value, dict):
            pairs = (f"{self.value(key, inlined)}: {self.value(item, inlined)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, tuple | list):
            items = "".join(f"{self.value(item, inlined)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        return repr(value) if type(value) in (type(None), bool, int, str) else self.trace.name_of(value)
