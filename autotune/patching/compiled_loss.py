"""Rewrites a language model's loss in the graph that Dynamo has made, before the compiler gets it.

A compiled backward pass takes a gradient for each result. For logits that are returned and never differentiated,
PyTorch fills one with zeros, and the graph reads it. So the logits leave the graph detached, and are joined to the
head's input outside it. With nothing to add to its gradient, the loss can then be our operator.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from ..core import torch_private
from ..runtime import compiling, library, settings
from . import declarations
from .aliases import reads_layout
from .logits import gradients_of_product
from .loss import CROSS_ENTROPY, options_of

FEWEST_LOGITS = 2**24  # with fewer, joining them would take the host longer than their zeros take the device
_KEEPING_ORDER = ("contiguous", "flatten", "float", "reshape", "to", "view")

are_differentiated = False
"""Whether returned logits have had a gradient, which takes the head's products twice. Dynamo guards on it."""


def note_head(logits: Tensor, input: Tensor, *weights: Tensor) -> None:
    """For Dynamo to read."""
    if not are_differentiated:
        torch_private.ask_while_tracing(_expect, _rewrite, (logits, input, *weights))


def _expect(rewrite: Callable[..., Any], examples: Sequence[Tensor]) -> str:
    if not any(hasattr(each, "__tensor_flatten__") for each in examples):  # DTensor and its like
        torch_private.around_backend(partial(rewrite, examples))
    return ""


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _rewrite(examples: Sequence[Tensor], backend: Callable[..., Any], module: fx.GraphModule, inputs: Any) -> Any:
    graph = module.graph
    found: list[Any] = [next((node for node in graph.nodes if _example(node) is each), None) for each in examples]
    logits, input, *weights = found
    if None in found or not _is_worth_it(*examples[:2]) or (uses := _uses(logits)) is None:
        return backend(module, inputs)
    (loss, returned), parameters = uses, graph.find_nodes(op="placeholder")
    if not all(each in parameters for each in weights):
        return backend(module, inputs)
    _use_operator(loss, logits)
    (output,) = graph.find_nodes(op="output")
    results = [*output.args[0]]
    with graph.inserting_before(output):
        detached = {node: _record(graph.call_method("detach", (node,))) for node in returned}
    output.args = ((*(detached.get(each, each) for each in results), *[input] * bool(returned)),)
    module.recompile()
    compiled = backend(module, inputs)
    places, held = [index for index, each in enumerate(results) if each in returned], [*map(parameters.index, weights)]

    def run(*arguments: Any) -> Any:
        *values, hidden = compiled(*arguments)
        for index in places:
            values[index] = _Joined.apply([values[index]], hidden, *(arguments[each] for each in held))
        return tuple(values)

    return run if returned else compiled


def _is_worth_it(logits: Tensor, input: Tensor) -> bool:
    """The head's input becomes a result, and gets the zeros in their place."""
    is_small = type(logits.numel()) is int and logits.numel() < FEWEST_LOGITS
    is_wide = logits.shape[-1] * logits.itemsize >= 4 * input.shape[-1] * input.itemsize
    return torch.is_grad_enabled() and is_wide and not is_small


def _uses(logits: Node) -> tuple[Node, list[Node]] | None:
    """The loss, and the results that are the logits or a wider copy. None if anything else becomes of them."""
    losses, returned, waiting = [], [], [logits]
    while waiting:
        node = waiting.pop()
        for user in node.users:
            is_first = user.args[:1] == (node,)
            if user.op == "output" and (node is logits or (node.target == "float" and node.args == (logits,))):
                returned.append(node)
            elif is_first and user.target is CROSS_ENTROPY:
                losses.append(user)
            elif is_first and user.target in (*_KEEPING_ORDER, operator.getitem):
                waiting.append(user)
            elif not reads_layout(user):
                return None
    return (losses[0], returned) if len(losses) == 1 and _example(losses[0]).requires_grad else None


def _use_operator(loss: Node, logits: Node) -> None:
    """Only where it reads the logits in place. The compiler fuses a slice, or the padding of an odd width."""
    function, example, node = declarations.loss().of_logits, _example(logits), loss.args[0]
    while isinstance(node, Node) and node is not logits:
        if node.target not in _KEEPING_ORDER or _example(node).dtype not in (example.dtype, torch.float32):
            return
        node = node.args[0]
    width, given = example.shape[-1], _example(loss.args[0])
    found = options_of(loss.args, loss.kwargs)
    if not (found and hasattr(function, "definition") and example.is_contiguous() and width % 8 == 0):
        return
    _, target, options = found
    if options.get("weight") is not None or any(isinstance(each, Node) for each in options.values()):
        return
    if (given.ndim, given.shape[-1], given.device, _example(target).dtype) != (2, width, example.device, torch.int64):
        return
    op: Any = function.definition
    with loss.graph.inserting_before(loss):
        rows = _record(loss.graph.call_method("view", (logits, -1, width)))
        call = inspect.signature(function).bind(rows, target, **options, out_dtype=_example(loss).dtype)
        call.apply_defaults()
        arguments = [call.arguments[name] for name in op.names]
        name = compiling.decide(function, [*map(_example, arguments)])
        answer = getattr(compiling.answers, settings.current().label + name)
        if answer == compiling.TORCH:
            loss.graph.erase_node(rows)
            return
        tracer, last = fx.proxy.GraphAppendingTracer(loss.graph), loss.prev
        loss.graph.call_function(compiling.note, (rows, answer))
        proxies = [fx.Proxy(each, tracer) if isinstance(each, Node) else each for each in arguments]
        results: Any = library.caller(op)(*proxies)
    while (last := last.next) is not loss:
        _record(last)
    loss.replace_all_uses_with(results[0].node)
    loss.graph.erase_node(loss)


def _record(node: Node) -> Node:
    """Gives a new node its example, which a back end may read."""
    target: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    args: Any = fx.map_arg(node.args, _example)
    node.meta["example_value"] = target(*args)
    return node


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], input: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight)
        return values.pop().detach()  # an argument would come back as a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        global are_differentiated
        are_differentiated |= gradient is not None
        return gradients_of_product(ctx, gradient)
