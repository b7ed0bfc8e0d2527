"""Finds the layers that a fusion takes in from before its own, as a batch norm's takes in the convolution."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from . import declarations
from .matching import Match, begins, changes_an_operand, is_new_tensor, match_of_layer, op_of
from .report import Declined
from .trace import Trace


class Join(NamedTuple):
    earlier: Node
    match: Match  # of a fusion that has `after`


def find(trace: Trace, matches: list[Match]) -> dict[Node, Join]:
    """By site. Each has the steps of the match that begins at its layer, which serves the calls that it declines."""
    by_layer, joins = {match.nodes[0]: match for match in matches}, {}
    for node in trace.graph.nodes:
        if node.meta.get("opaque"):  # it may change what the guards have tested
            break
        if node.meta.get("may_join") and (node.op == "call_module" or op_of(node)):
            with suppress(Declined):
                if join := _join(trace, node, by_layer.get(node)):
                    joins[join.match.site] = join
    return joins


def _join(trace: Trace, layer: Node, shorter: Match | None) -> Join | None:
    for fusion in declarations.joining_fusions():
        if begins(layer, fusion) and fusion.steps == (shorter.fusion.steps if shorter else ()):
            match = replace(shorter, fusion=fusion) if shorter else match_of_layer(layer, fusion)
            if match and _is_own(match) and _can_move(trace, match):
                for reader in _rank_readers(match):
                    reader.replace_input_with(match.input, match.input.all_input_nodes[0])
                return Join(match.input, match)
    return None


def _is_own(match: Match) -> bool:
    """Whether its input comes from one of the fusion's layers, called on one tensor, and nothing else needs that."""
    earlier, layer = match.input, match.nodes[0]
    # By identity, since a layer's class equals the one that it replaces.
    if earlier.op != "call_module" or all(type(earlier.meta["module"]) is not each for each in match.fusion.after):
        return False
    takes_one = not earlier.kwargs and [*map(type, earlier.args)] == [Node]
    is_used_once = [*layer.args, *layer.kwargs.values()].count(earlier) == 1
    return takes_one and is_used_once and earlier.users.keys() == {layer, *_rank_readers(match)}


def _rank_readers(match: Match) -> list[Node]:
    """As in a layer's check of its input. The earlier layer's input has the same rank."""
    before = (each for each in match.input.users if each < match.nodes[0])
    return [each for each in before if each.target == "dim" or (each.target is getattr and each.args[1] == "ndim")]


def _can_move(trace: Trace, match: Match) -> bool:
    """The earlier layer moves down to the site. Nothing on the way may change its input or its parameters."""
    node = earlier = match.input
    while (node := node.next) is not match.site:
        if node in match.nodes:
            continue
        if node.meta.get("opaque"):
            return False
        if changes_an_operand(trace, node):
            target = node.args[0] if node.args and "out" not in node.kwargs else None
            if not (isinstance(target, Node) and (_is_count(target) or (is_new_tensor(target) and target > earlier))):
                return False
    return True


def _is_count(node: Node) -> bool:
    """Such as that of a batch norm's batches."""
    value = node.meta["known"].example if node.op == "get_attr" and "known" in node.meta else None
    return isinstance(value, Tensor) and value.ndim == 0 and not value.is_floating_point()
