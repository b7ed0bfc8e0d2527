"""Cuts a trace after its first opaque call, such as that of a decoder layer's attention.

That call may change anything, so no guard on entry can vouch for what follows it. The rest of the graph therefore
becomes a forward of its own, which is traced, and whose guards are tested, once the call has returned.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Node
from torch.nn import Module

from ..runtime.codegen import GUARD_FAILED
from .aliases import is_exposed
from .function_tracer import wrap
from .lowering import MAX_VARIANTS, Variant, lower
from .module_tracer import has_global_hooks, record_outcome
from .trace import Trace, rechecked, unpack

_VARIABLE = re.compile(r"\b(?:held_\d+|args|kwargs)\b")


class Continuation:
    """The calls after the cut. Its `args` are the earlier values that they use."""

    def __init__(self, first: Trace, nodes: Sequence[Node]) -> None:
        self.inputs = [*dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in nodes)]
        self._calls = calls = Trace(first.wrap_object, None, first.swaps, namespace=first.namespace)
        copies = {node: calls.record("get_attr", f"args[{index}]").node for index, node in enumerate(self.inputs)}
        for node in nodes:
            copies[node] = calls.graph.node_copy(node, copies.__getitem__)
            is_module = node.op == "call_module"  # any module may be in its place by then
            copies[node].meta = {"opaque": is_module, "swaps": node.meta.get("swaps")}
        self.only_reads = [node for node in self.inputs if not is_exposed(calls, copies[node])]

    def trace(self, module: Module, values: Sequence[Any], **assumptions: Any) -> Trace:
        calls = self._calls
        trace = Trace(calls.wrap_object, module, calls.swaps, namespace=calls.namespace, **assumptions)
        trace.may_be_cut = True
        return record_outcome(trace, lambda: self._replay(trace, module, values))

    def _replay(self, trace: Trace, module: Module, values: Sequence[Any]) -> Any:
        *nodes, output = self._calls.graph.nodes
        found: dict[Any, Any] = {
            node: _wrap_input(trace, value, node.target) for node, value in zip(nodes, values, strict=False)
        }

        def look_up(source: str) -> Any:
            if source.endswith(".training"):
                return trace.wrap_object(trace, module, "self").training
            return wrap(trace, eval(source, {"self": module}), source)

        for node in nodes[len(values) :]:
            args, kwargs = _resolved(node.args, found), _resolved(node.kwargs, found)
            if node.target is rechecked and args[1] == "binding":
                variable, _, source = args[0].partition(" = ")
                found[variable] = look_up(source)
            elif node.target is rechecked:
                trace.guard(args[0])
            elif node.op == "get_attr":
                found[node] = found[node.target] if node.target in found else look_up(node.target)
            elif node.op == "call_module":
                found[node] = found[node.target](*args, **kwargs)
            else:
                found[node] = trace.record(node.op, node.target, *args, **kwargs)
        return _resolved(output.args[0], found)

    def function(self, owner: str, make_variant: Callable[[Trace, str], Variant]) -> Callable[..., Any]:
        """Of the module and the values. `make_variant` takes a trace, and an expression for the calls as written."""
        variants: list[Variant] = []
        as_written, none = lower(self._calls, [], owner, None), dict[str, Any]()
        self.inputs = self.only_reads = []  # they would keep the first module alive

        def continuation(module: Module, *values: Any) -> Any:
            if not has_global_hooks():
                for variant in variants:
                    if (result := variant(module, values, none)) is not GUARD_FAILED:
                        return result
                if len(variants) < MAX_VARIANTS and not is_compiling():
                    trace = self.trace(module, values)
                    variants.append(variant := make_variant(trace, f"{trace.name_of(as_written)}(self, args, kwargs)"))
                    trace.release_tensors()
                    if (result := variant(module, values, none)) is not GUARD_FAILED:
                        return result
            return as_written(module, values, none)

        return continuation


def cut(trace: Trace) -> tuple[Continuation, Node] | None:
    """Leaves in the trace a call for the continuation, whose target is yet to be set. None if it cannot be cut."""
    nodes = [*trace.graph.nodes]
    start = end = next(index for index, node in enumerate(nodes) if node.meta.get("opaque"))
    while nodes[end + 1].target in (unpack, operator.getitem):  # as in `out, weights = attention(x)`
        end += 1
    later = nodes[end + 1 :]
    if nodes[start].meta["inlined_call"] or not _starts_at_self(later):
        return None
    for node in [node for node in later if node.target is rechecked and node.args[1] == "fusion"]:
        trace.guards.pop(str(node.args[0]), None)
        later.remove(node)
        trace.graph.erase_node(node)
    rest = Continuation(trace, later)
    for node in reversed(later):
        trace.graph.erase_node(node)
    call = trace.graph.create_node(
        "call_function", cut, (trace.record("get_attr", "self").node, *rest.inputs), name="value"
    )
    call.meta.update(opaque="it is traced apart", only_reads=rest.only_reads)
    trace.graph.output(call)
    guards, trace.guards = trace.guards, dict.fromkeys([*trace.guards][:1])
    trace.guard(f"not {trace.compiling()}", recheck=False)  # early, so that Dynamo reads no further
    trace.guards |= guards
    return rest, call


def _starts_at_self(nodes: Sequence[Node]) -> bool:
    """Whether all the modules and tensors that they use are looked up among them, and as members of `self`."""
    bound = set[str]()
    for node in nodes:
        if node.target is rechecked and node.args[1] != "fusion":
            source = str(node.args[0])
            if node.args[1] == "binding":
                variable, _, source = source.partition(" = ")
                bound.add(variable)
            if _VARIABLE.search(source) or (node.args[1] == "binding" and "self" not in source):
                return False
        elif node.op in ("get_attr", "call_module") and node.target not in (*bound, "self.training"):
            return False
    return True


def _wrap_input(trace: Trace, value: Any, source: str) -> Any:
    """A size or a tuple is not looked into, so that one trace serves them all."""
    if value is None or isinstance(value, Tensor):
        return wrap(trace, value, source)
    trace.guard(f"{source} is not None")
    trace.has_unknown_inputs = True
    return trace.record("get_attr", source)


def _resolved(value: Any, found: dict[Any, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _resolved(each, found) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(_resolved(each, found) for each in value)
    if isinstance(value, slice):
        return slice(*_resolved((value.start, value.stop, value.step), found))
    return found[value] if isinstance(value, Node) else value
