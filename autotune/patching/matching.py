"""Finds the declared fusions in a trace, and proves that computing each one in a single place changes nothing."""

from __future__ import annotations

import inspect
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from . import declarations
from .declarations import Fusion, Step
from .report import Declined
from .trace import IN_PLACE_OPERATORS, Trace, rechecked

_RETURN_NEW_TENSORS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_MULTIPLY = Step("product", (operator.mul, operator.imul, torch.mul, "mul", "mul_"), binary=True)


@dataclass
class Match:
    fusion: Fusion
    nodes: list[Node]  # the layer, then each step
    input: Node
    site: Node  # where the fused call goes: the first point at which all its operands exist
    operands: list[Node] = field(default_factory=list)
    leading: list[Node] = field(default_factory=list)  # operands written first, whose layout the result would take
    conditions: list[str] = field(default_factory=list)  # that the steps' layers still have their options
    gates: dict[Node, Node] = field(default_factory=dict)  # by the product that each is a factor of

    @property
    def layer(self) -> nn.Module:
        return self.nodes[0].meta["module"]

    @property
    def lies_within_one_child(self) -> bool:
        calls = {node.meta["inlined_call"] for node in self.nodes}
        return len(calls) == 1 and None not in calls


def find(trace: Trace) -> tuple[list[Match], dict[nn.Module, str]]:
    """The matches, and the reason for each layer that begins a pattern but cannot be fused."""
    matches: list[Match] = []
    reasons: dict[nn.Module, str] = {}
    taken: set[Node] = set()
    longest_first = sorted(declarations.fusions(), key=lambda fusion: -len(fusion.steps))
    for node in trace.graph.nodes:
        for fusion in longest_first:
            if not isinstance(node.meta.get("module"), fusion.layers):
                continue
            try:
                match = _match(trace, node, fusion, taken)
            except Declined as reason:
                reasons[node.meta["module"]] = str(reason)
                continue
            if match:
                matches.append(match)
                taken.update(match.nodes)
                break
    return matches, reasons


def _match(trace: Trace, layer: Node, fusion: Fusion, taken: set[Node]) -> Match | None:
    if layer.meta["opaque"]:
        raise Declined(layer.meta["opaque"])
    inputs = [*layer.args, *layer.kwargs.values()]
    if len(inputs) != 1 or not isinstance(inputs[0], Node):
        return None
    match = Match(fusion, [layer], inputs[0], site=layer)
    for index, step in enumerate(fusion.steps):
        value = match.nodes[-1]
        user = min((user for user in value.users if _spells(user, step)), default=None)
        if user is None or (step.gate and not _is_gate(user, value)):
            return None
        # An in-place step's readers may still hang on its target.
        readers = (*user.users, *value.users)
        if not all(any(_spells(reader, then) for reader in readers) for then in fusion.steps[index + 1 : index + 2]):
            return None
        if user in taken:
            raise Declined(f"the {step.name} after it is fused into another layer")
        (_extend_by_gate if step.gate else _extend)(trace, match, user, step)
    if match.layer in trace.modules_read:
        raise Declined("the forward also uses its parameters or buffers")
    node = layer
    while node is not match.nodes[-1]:
        node = node.next
        if node not in match.nodes:
            _check_crossing(trace, match, node)
    return match


def _operands(node: Node) -> list[Any]:
    return [*node.args, *(node.kwargs[name] for name in ("input", "other") if name in node.kwargs)]


def _spells(node: Node, step: Step) -> bool:
    return (type(node.meta["module"]) if node.op == "call_module" else node.target) in step.spellings


def _extend(trace: Trace, match: Match, user: Node, step: Step) -> None:
    value, operands = match.nodes[-1], _operands(user)
    _check_options(trace, match, user, step)
    in_place = _writes_in_place(trace, user)
    if in_place and operands[0] is value:
        # Later readers see what the step wrote, as in `out.relu_(); return out`.
        value.replace_all_uses_with(user, delete_user_cb=lambda reader: reader > user)
    if len(value.users) > 1 or sum(operand is value for operand in operands) != 1:
        raise Declined(f"the value before the {step.name} is also used elsewhere")
    if step.binary:
        other = operands[operands[0] is value]
        if not isinstance(other, Node):
            raise Declined(f"the {step.name} after it takes a constant")
        if other is operands[0]:
            if in_place and not (_is_new_tensor(other) and len(other.users) == 1):
                raise Declined(f"the {step.name} after it overwrites a tensor that may be used elsewhere")
            match.leading.append(other)
        match.operands.append(other)
        match.site = user
    match.nodes.append(user)


def _is_gate(gate: Node, value: Node) -> bool:
    product, *others = [*gate.users] or [gate]
    return not others and _spells(product, _MULTIPLY) and _operands(product) in ([value, gate], [gate, value])


def _extend_by_gate(trace: Trace, match: Match, gate: Node, step: Step) -> None:
    value, (product,) = match.nodes[-1], gate.users
    _check_options(trace, match, gate, step)
    _check_options(trace, match, product, _MULTIPLY)
    if _writes_in_place(trace, product) and _operands(product)[0] is value:
        value.replace_all_uses_with(product, delete_user_cb=lambda reader: reader > product)
    if len(value.users) > 2 or _writes_in_place(trace, gate):
        raise Declined(f"the value before the {step.name} is also used elsewhere")
    match.gates[product] = gate
    match.nodes += [gate, product]


def _check_options(trace: Trace, match: Match, user: Node, step: Step) -> None:
    if user.meta.get("opaque"):
        raise Declined(f"the {step.name} after it has hooks, or a forward of its own")
    count, is_layer = 1 + step.binary, user.op == "call_module"
    names = _parameter_names(user.target)[count:] or [*step.options]
    given = dict(zip(names, user.args[count:], strict=False))
    given |= {name: option for name, option in user.kwargs.items() if name not in ("input", "other")}
    options = {name: option for name, option in given.items() if name != "inplace" and (name, option) != ("alpha", 1)}
    if (
        options != ({} if is_layer else step.options)
        or len(user.args[count:]) > len(names)
        or isinstance(given.get("inplace"), Node)
        or (step.binary and len(_operands(user)) != 2)
    ):
        raise Declined(f"the {step.name} after it has options")
    if is_layer:
        for name, wanted in {**_default_options(type(user.meta["module"])), **step.options}.items():
            if getattr(user.meta["module"], name, NotImplemented) != wanted:
                raise Declined(f"the {step.name} after it has options")
            match.conditions.append(f"{user.target}.{name} == {trace.name_of(wanted)}")


def _parameter_names(target: Any) -> list[str]:
    return [*inspect.signature(target).parameters] if inspect.isfunction(target) else []


def _default_options(layer: type[nn.Module]) -> dict[str, Any]:
    """PyTorch's layers keep each argument of their constructor as an attribute of that name, but for old names."""
    parameters = inspect.signature(layer).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: each.default for each in named if each.name not in ("inplace", "min_value", "max_value")}


def _is_new_tensor(node: Any) -> bool:
    fusable = tuple(layer for fusion in declarations.fusions() for layer in fusion.layers)
    known = isinstance(node, Node) and isinstance(node.meta.get("module"), (*_RETURN_NEW_TENSORS, *fusable))
    return known and not node.meta["opaque"]


def _writes_in_place(trace: Trace, node: Node) -> bool:
    if node.op == "call_module":
        in_place = bool(getattr(node.meta["module"], "inplace", False))
        if hasattr(node.meta["module"], "inplace"):
            trace.guard(f"{'' if in_place else 'not '}{node.target}.inplace", recheck=False)
        return in_place
    if node.op == "get_attr" or node.target is rechecked:
        return False
    if node.target in (*IN_PLACE_OPERATORS, operator.setitem) or "out" in node.kwargs:
        return True
    positional = dict(zip(_parameter_names(node.target), node.args, strict=False))
    if inspect.isfunction(node.target) and {**positional, **node.kwargs}.get("inplace"):
        return True
    return str(getattr(node.target, "__name__", node.target)).endswith("_")


def _check_crossing(trace: Trace, match: Match, node: Node) -> None:
    """The layer moves down to the site and later steps move up to it, across `node`."""
    if node.meta.get("opaque"):
        raise Declined("a module that has hooks or cannot be traced runs in the middle of the pattern")
    if node > match.site:
        return
    if _writes_in_place(trace, node):
        target = node.args[0] if node.args and "out" not in node.kwargs else None
        if not (isinstance(target, Node) and _is_new_tensor(target) and target > match.nodes[0]):
            raise Declined("an in-place operation in the middle of the pattern might change its input")
    if node.op == "call_module" and node.meta["module"]._buffers:
        shared = share_buffers(match.layer, node.meta["module"])
        condition = f"{trace.name_of(share_buffers)}({match.nodes[0].target}, {node.target})"
        trace.guard(condition if shared else f"not {condition}", recheck=False)
        if shared:
            raise Declined("its buffers are updated again in the middle of the pattern")


def share_buffers(first: nn.Module, second: nn.Module) -> bool:
    for buffer in first._buffers.values():
        for other in second._buffers.values():
            if buffer is not None and buffer is other:
                return True
    return False
