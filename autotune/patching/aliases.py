"""Which values of a trace may be overwritten after a pattern has read them. Its op may have saved them for backward."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.fx import Node

from .matching import changes_an_operand, is_new_tensor
from .terms import is_arithmetic
from .trace import Trace

SMALL_LAYERS = (nn.SiLU, nn.GELU, nn.Sigmoid, nn.Tanh, nn.LayerNorm, nn.RMSNorm, nn.Linear)
_VIEWS = ("contiguous", "flatten", "permute", "reshape", "transpose", "view")


def is_private(trace: Trace, value: Any) -> bool:
    """Whether the forward makes this tensor, and nothing can overwrite it."""
    while isinstance(value, Node) and value.target in _VIEWS:
        value = value.args[0]
    return isinstance(value, Node) and _is_new(trace, value) and not is_exposed(trace, value)


def is_exposed(trace: Trace, value: Node) -> bool:
    """Whether it, or what may be a view of it, is overwritten, returned, or passed to code that was not traced."""
    waiting, seen = [value], set()
    while waiting:
        node = waiting.pop()
        for user in node.users:
            if user.meta.get("opaque"):
                if node not in user.meta.get("only_reads", ()):
                    return True
                continue
            is_first, writes = user.args[:1] == (node,), changes_an_operand(trace, user)
            if user.op == "output" or (writes and (is_first or user.kwargs)):
                return True
            only_reads = writes or reads_layout(user) or (user.op == "call_method" and not is_first)
            if not (only_reads or user in seen or _is_new(trace, user)):
                seen.add(user)
                waiting.append(user)
    return False


def reads_layout(node: Node, attributes: tuple[str, ...] = ("shape", "ndim", "dtype", "device")) -> bool:
    return node.target in ("size", "dim") or (node.target is getattr and node.args[1] in attributes)


def _is_new(trace: Trace, node: Node) -> bool:
    is_layer = isinstance(node.meta.get("module"), SMALL_LAYERS) and not changes_an_operand(trace, node)
    return is_layer or "pattern" in node.meta or is_arithmetic(node) or is_new_tensor(node)
