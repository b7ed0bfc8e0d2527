"""Finds the declared patterns in a trace, and puts one call in the place of each."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from . import declarations
from .aliases import SMALL_LAYERS, is_exposed, is_private, reads_layout
from .declarations import Pattern
from .matching import changes_an_operand, op_of
from .module_tracer import TracedModule
from .replacement import Steps, replacement
from .shortcuts import Shortcut, mark
from .terms import Bindings, Matcher, computes, is_same
from .trace import TensorProxy, Trace

_OPENED = (*SMALL_LAYERS, nn.ReLU)
_PRODUCTS = (nn.functional.linear, torch.addmm, torch.mm)


@dataclass(frozen=True)
class _Spelling:
    pattern: Pattern
    parameters: dict[Node, type]  # `Tensor`, `float`, or `object` for any value
    results: tuple[Node, ...]  # the last value that it computes, and then earlier ones that a forward may use too


@cache
def _spellings(pattern: Pattern) -> list[_Spelling]:
    found = []
    for function in pattern.spellings:
        trace, signature = Trace(lambda *_: None, nn.Module(), swaps=False), inspect.signature(function, eval_str=True)
        proxies = [trace.record("get_attr", name) for name in signature.parameters]
        kinds = (
            each.annotation if each.annotation in (Tensor, float) else object for each in signature.parameters.values()
        )
        results = trace.create_arg(function(*proxies))
        parameters = dict(zip((each.node for each in proxies), kinds, strict=True))
        found.append(_Spelling(pattern, parameters, results if isinstance(results, tuple) else (results,)))
    return found


def replace_patterns(trace: Trace, fuses: bool, taken: Collection[Node] = ()) -> list[Node]:
    """Gives the new calls. Each has the name of its pattern in `meta`. No node that is `taken` becomes part of one.

    A pattern that has `accepts` replaces nothing, and is only marked: see shortcuts.py.
    """
    if trace.declined or trace.opaque_calls:
        return []
    patterns = [pattern for pattern in declarations.patterns() if fuses or not pattern.fuses]
    spellings = [each for pattern in patterns if not pattern.accepts for each in _spellings(pattern)]
    shortcuts = _find_shortcuts(trace, [pattern for pattern in patterns if pattern.accepts], taken)
    search, calls = _Search(trace, set(taken)), []
    # From the end, so that a pattern is found before any smaller one within it.
    for node in [node for node in reversed(trace.graph.nodes) if node.meta.get("swaps")]:
        if node not in search.taken and (call := next(search.replacements(node, spellings), None)):
            calls.append(call)
    search.close_layers()
    mark(shortcuts, trace, calls)
    return calls


def _find_shortcuts(trace: Trace, patterns: list[Pattern], taken: Collection[Node]) -> list[Shortcut]:
    """The graph stays as it is. They may overlap, and the last in it come first."""
    spellings = [each for pattern in patterns for each in _spellings(pattern)]
    search = _Search(trace, set(taken))
    nodes = [node for node in reversed(trace.graph.nodes) if spellings and node not in taken]
    found = [each for node in nodes for each in search.shortcuts(node, spellings)]
    search.close_layers()
    return found


class _Search:
    def __init__(self, trace: Trace, taken: set[Node]) -> None:
        self.trace, self.taken, self.matcher = trace, taken, Matcher(self._open)
        self.results: dict[Node, Node] = {}  # by the call of a layer, the same value as its own code computes it
        self.guards: dict[Node, dict[str, None]] = {}  # that this code needs
        self.own = set(trace.graph.nodes)

    def _open(self, call: Node) -> Node | None:
        """Traces a small layer's own code, beside its call."""
        trace, module = self.trace, call.meta["module"]
        is_swapped = all(
            isinstance(module, ours) for theirs, ours in declarations.layers().items() if isinstance(module, theirs)
        )
        if not (isinstance(module, _OPENED) and is_swapped and call.args and call.args == (*call.all_input_nodes,)):
            return None
        outer, trace.guards, trace.swaps = (trace.guards, trace.swaps), {}, True
        try:
            with trace.graph.inserting_before(call):
                inputs = (TensorProxy(each, trace) for each in call.all_input_nodes)
                self.results[call] = TracedModule(trace, module, str(call.target)).forward(*inputs).node
        except Exception:  # it stays a call
            return None
        finally:
            self.guards[call], (trace.guards, trace.swaps) = trace.guards, outer
        return self.results[call]

    def close_layers(self) -> None:
        for node in reversed(self.trace.graph.nodes):
            if node not in self.own and not node.users:
                self.trace.graph.erase_node(node)

    def replacements(self, last: Node, spellings: list[_Spelling]) -> Iterator[Node]:
        for spelling in spellings:
            for bound in self.matcher.matches(spelling.results[0], last, {}):
                if steps := self._steps(last, spelling, bound):
                    function = replacement(spelling.pattern, [*spelling.parameters.values()], steps)
                    yield self._put_call(function, steps, spelling.pattern.name)

    def shortcuts(self, last: Node, spellings: list[_Spelling]) -> Iterator[Shortcut]:
        for spelling in spellings:
            for bound in self.matcher.matches(spelling.results[0], last, {}):
                steps = self._steps(last, spelling, bound)
                # A function keeps PyTorch's kernel in a forward that `patch` was not to change.
                if steps and all(op_of(node) for node in steps.nodes if declarations.stand_in(node.target)):
                    function = replacement(spelling.pattern, [*spelling.parameters.values()], steps)
                    guards = [guard for node in steps.nodes for guard in self.guards.get(node, ())]
                    yield Shortcut(spelling.pattern, function, steps.operands, {*steps.nodes}, last, guards)

    def _steps(self, last: Node, spelling: _Spelling, bound: Bindings) -> Steps | None:
        operands = [bound[self.matcher.term(each)] for each in spelling.parameters]
        others = [bound.get(self.matcher.term(each)) for each in spelling.results[1:]]
        if not all(map(_fits, operands, spelling.parameters.values())):
            return None
        inner = self._between(last, operands)
        if inner is None or not all(each in inner for each in others):
            return None
        results: list[Any] = [last, *others]
        # One call is a pattern only if it takes in autocast's cast.
        is_lowered, pattern = self._feeds_one_product(last), spelling.pattern
        if sum(map(computes, inner)) + (is_lowered and pattern.fuses) < 2 or not self._can_merge(inner, results):
            return None
        saved = (pattern.saves is None or each.target in pattern.saves for each in spelling.parameters)
        at_risk = [index for index, each in enumerate(saved) if each and not is_private(self.trace, operands[index])]
        return Steps(operands, inner, results, self.results, at_risk, is_lowered)

    def _feeds_one_product(self, node: Node) -> bool:
        """Whether a matrix product alone reads its values. Under autocast, that rounds them to 16 bits."""
        readers = [each for each in node.users if each in self.own and not reads_layout(each, ("shape", "ndim"))]
        if len(readers) != 1:
            return False
        if (reader := readers[0]).op == "call_module":
            return isinstance(reader.meta["module"], nn.Linear)
        is_view = reader.target in ("view", "reshape", "flatten") and not any(
            isinstance(each, torch.dtype) or getattr(each, "target", None) is getattr for each in reader.args[1:]
        )
        return self._feeds_one_product(reader) if is_view else reader.target in _PRODUCTS

    def _between(self, last: Node, operands: list[Any]) -> list[Node] | None:
        """The nodes that lead from the operands to `last`, in order. None if it depends on anything else."""
        found, waiting = set(), [last]
        while waiting:
            node = waiting.pop()
            if node not in found and not any(is_same(node, each) for each in operands):
                if node in self.taken or not (
                    node.all_input_nodes and (node.op != "call_module" or node in self.results)
                ):
                    return None
                found.add(node)
                waiting += [self.results[node]] if node in self.results else node.all_input_nodes
        return sorted(found)

    def _can_merge(self, inner: list[Node], results: list[Any]) -> bool:
        last, *others = results
        # A cast to the dtype of some other value would have brought that value's nodes along.
        matched = self._matched(last)
        if not all(each in matched for each in inner if computes(each)):
            return False
        shared = {node for node in inner if node not in results and any(_is_live(each, inner) for each in node.users)}
        for node in reversed(inner):
            if node in shared:
                if computes(node) or node in self.results or any(each in others for each in node.all_input_nodes):
                    return False
                shared.update(node.all_input_nodes)
        if any(user < last for each in others for user in each.users if _is_live(user, inner)):
            return False
        # The op may save such a value. And a caller who asked for its gradient would lack the pattern's part.
        if any(is_exposed(self.trace, each) for each in others):
            return False
        node = inner[0]
        while (node := node.next) is not last:
            if changes_an_operand(self.trace, node):
                return False
        return True

    def _matched(self, last: Node) -> set[Node]:
        """The nodes whose values it is computed from, and not just whose dtypes."""
        found, waiting = set(), [last]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                is_cast = node.target in ("to", "type", "type_as")
                waiting += (
                    [self.results[node]] if node in self.results else node.all_input_nodes[: 1 if is_cast else None]
                )
        return found

    def _put_call(self, function: Any, steps: Steps, name: str) -> Node:
        """Its results keep their nodes, which a fusion may refer to."""
        operands, inner, results, *_ = steps
        graph, last = self.trace.graph, results[0]
        with graph.inserting_before(last):
            call = graph.create_node("call_function", function, tuple(operands), name="value")
        outermost = next((node for node in inner if node.meta["inlined_call"] is None and node in self.own), last)
        call.meta.update(pattern=name, owner=outermost.meta["owner"], inlined_call=outermost.meta["inlined_call"])
        self.own.add(call)
        for node in inner:
            self.trace.guards.update(self.guards.get(node, {}))
        for index, node in enumerate(results):
            node.op, node.target, node.args, node.kwargs = "call_function", operator.getitem, (call, index), {}
            node.meta = {key: call.meta[key] for key in ("owner", "inlined_call")}
            call.append(node)
        for node in reversed(inner):
            if node not in results and not any(_is_live(each, ()) for each in node.users):
                self._erase(node)
        self.taken.update(results)
        return call

    def _erase(self, node: Node) -> None:
        for user in [*node.users]:
            self._erase(user)
        self.taken.add(node)
        self.trace.graph.erase_node(node)


def _fits(operand: Any, kind: type) -> bool:
    if isinstance(operand, Node):
        return True
    nested: list[Node] = []
    map_arg(operand, lambda node: nested.append(node))
    return not nested and (kind is object or (kind is float and type(operand) in (int, float)))


def _is_live(user: Node, inner: Collection[Node]) -> bool:
    """Whether it lies outside the pattern, and does more than to lead to a guard."""
    return user not in inner and ("known" not in user.meta or any(_is_live(each, inner) for each in user.users))
