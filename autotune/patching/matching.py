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
from .metadata import Known
from .report import Declined
from .trace import Trace, writes_in_place

_RETURN_NEW_TENSORS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_MULTIPLY = Step("product", (operator.mul, operator.imul, torch.mul, "mul", "mul_"), binary=True)


@dataclass
class Match:
    fusion: Fusion
    nodes: list[Node]  # the layer or the function, then each step
    input: Node
    site: Node  # where the fused call goes: the first point at which all its operands exist
    call: inspect.BoundArguments | None = None  # a function's, with the defaults of its op
    operands: list[Node] = field(default_factory=list)
    leading: list[Node] = field(default_factory=list)  # operands written first, whose layout the result would take
    conditions: list[str] = field(default_factory=list)  # that the steps' layers still have their options
    gates: dict[Node, Node] = field(default_factory=dict)  # by the product that each is a factor of

    @property
    def layer(self) -> nn.Module:
        return layer_of(self.nodes[0])

    @property
    def lies_within_one_child(self) -> bool:
        calls = {node.meta["inlined_call"] for node in self.nodes}
        return len(calls) == 1 and None not in calls


def layer_of(node: Node) -> nn.Module:
    """The module that it calls, or else the one whose forward it is in."""
    return node.meta.get("module", node.meta["owner"])


def op_of(node: Node) -> Any:
    """The op that takes the place of its function, if any."""
    return node.meta.get("swaps") and declarations.stand_in(node.target)


def begins(node: Node, fusion: Fusion) -> bool:
    if node.op == "call_module":
        return isinstance(fusion.layers[0], type) and isinstance(node.meta["module"], fusion.layers)
    return node.target in fusion.layers and bool(op_of(node))


def find(trace: Trace) -> tuple[list[Match], dict[nn.Module, str]]:
    """The matches, and the reason for each layer that begins a pattern but cannot be fused."""
    matches: list[Match] = []
    reasons: dict[nn.Module, str] = {}
    taken: set[Node] = set()
    longest_first = sorted(declarations.fusions(), key=lambda fusion: -len(fusion.steps))
    for node in trace.graph.nodes:
        node.meta["may_join"] = True  # joining.py sees the traces that are not to be fused too
        for fusion in longest_first if node.op == "call_module" or op_of(node) else ():
            if not begins(node, fusion):
                continue
            try:
                match = _match(trace, node, fusion, taken)
            except Declined as reason:
                reasons[layer_of(node)] = str(reason)
                continue
            if match:
                matches.append(match)
                taken.update(match.nodes)
                break
    return matches, reasons


def _match(trace: Trace, layer: Node, fusion: Fusion, taken: set[Node]) -> Match | None:
    if layer.meta.get("opaque"):
        raise Declined(layer.meta["opaque"])
    if (match := match_of_layer(layer, fusion)) is None:
        return None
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
    node = layer
    while node is not match.nodes[-1]:
        node = node.next
        if node not in match.nodes:
            _check_crossing(trace, match, node)
    return match


def match_of_layer(layer: Node, fusion: Fusion) -> Match | None:
    """With none of the steps yet."""
    call = None if layer.op == "call_module" else _bound(layer)
    inputs = call.args[:1] if call else [*layer.args, *layer.kwargs.values()]
    if len(inputs) != 1 or not isinstance(inputs[0], Node):
        return None
    return Match(fusion, [layer], inputs[0], site=layer, call=call)


def _bound(node: Node) -> inspect.BoundArguments:
    try:
        call = inspect.signature(op_of(node)).bind(*node.args, **node.kwargs)
    except TypeError:
        raise Declined("its op does not take the arguments that it is given") from None
    call.apply_defaults()
    return call


def _operands(node: Node) -> list[Any]:
    return [*node.args, *(node.kwargs[name] for name in ("input", "other") if name in node.kwargs)]


def _spells(node: Node, step: Step) -> bool:
    return (type(node.meta["module"]) if node.op == "call_module" else node.target) in step.spellings


def _extend(trace: Trace, match: Match, user: Node, step: Step) -> None:
    value, operands = match.nodes[-1], _operands(user)
    _check_options(trace, match, user, step)
    in_place = changes_an_operand(trace, user)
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
            if in_place and not (is_new_tensor(other) and len(other.users) == 1):
                raise Declined(f"the {step.name} after it overwrites a tensor that may be used elsewhere")
            match.leading.append(other)
        # The fused call may save it for the backward pass, which the step did not.
        later = (each for each in other.users if each > user and each.args[:1] == (other,))
        if any(changes_an_operand(trace, each) for each in later):
            raise Declined(f"the other operand of the {step.name} after it is overwritten later")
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
    if changes_an_operand(trace, product) and _operands(product)[0] is value:
        value.replace_all_uses_with(product, delete_user_cb=lambda reader: reader > product)
    if len(value.users) > 2 or changes_an_operand(trace, gate):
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


def is_new_tensor(node: Any) -> bool:
    if not isinstance(node, Node) or node.meta.get("opaque"):
        return False
    is_fusable = any(begins(node, fusion) for fusion in declarations.fusions())
    return is_fusable or isinstance(node.meta.get("module"), _RETURN_NEW_TENSORS) or bool(op_of(node))


def changes_an_operand(trace: Trace, node: Node) -> bool:
    if node.op != "call_module":
        return writes_in_place(node)
    in_place = bool(getattr(node.meta["module"], "inplace", False))
    if hasattr(node.meta["module"], "inplace"):
        trace.guard(f"{'' if in_place else 'not '}{node.target}.inplace", recheck=False)
    return in_place


def _check_crossing(trace: Trace, match: Match, node: Node) -> None:
    """The layer moves down to the site and later steps move up to it, across `node`."""
    if node.meta.get("opaque"):
        raise Declined("a module that has hooks or cannot be traced runs in the middle of the pattern")
    if node > match.site or node.op == "get_attr" or not node.all_input_nodes:
        return
    start = match.nodes[0]
    if changes_an_operand(trace, node):
        target = node.args[0] if node.args and "out" not in node.kwargs else None
        is_later = isinstance(target, Node) and is_new_tensor(target) and target > start
        is_state = getattr(target, "op", "") == "get_attr" and is_new_tensor(match.input)  # such as a count of batches
        if not (is_later or is_state):
            raise Declined("an in-place operation in the middle of the pattern might change its input")
    if any(each.op != "get_attr" for each in start.all_input_nodes if each is not match.input):
        raise Declined("its parameters are computed, and other calls come in the middle of the pattern")
    ours, theirs = _state(start, match.input), _state(node)
    # A view of its state may have been taken at any earlier point.
    read = (each for each in trace.graph.find_nodes(op="get_attr") if each.users.keys() - {start})
    if share([each.meta["known"].example for each in read if "known" in each.meta], ours.example):
        raise Declined("the forward also uses its parameters or buffers")
    if theirs.example:
        shared = share(ours.example, theirs.example)
        trace.guard(f"{'' if shared else 'not '}{trace.name_of(share)}({ours.source}, {theirs.source})", recheck=False)
        if shared:
            raise Declined("its buffers are updated again in the middle of the pattern")


def _state(node: Node, input: Node | None = None) -> Known:
    """The tensors that it uses and that outlive the forward. Only a layer's buffers can change in its own call."""
    if node.op == "call_module":
        stores = ("_buffers", "_parameters") if input else ("_buffers",)
        tensors = [each for store in stores for each in getattr(node.meta["module"], store).values()]
        return Known("[" + ", ".join(f"*{node.target}.{store}.values()" for store in stores) + "]", tensors)
    held = [
        each.meta["known"]
        for each in node.all_input_nodes
        if each.op == "get_attr" and each is not input and "known" in each.meta
    ]
    return Known("[" + ", ".join(each.source for each in held) + "]", [each.example for each in held])


def share(first: list[Any], second: list[Any]) -> bool:
    for tensor in first:
        for other in second:
            if tensor is other and tensor is not None:
                return True
    return False
