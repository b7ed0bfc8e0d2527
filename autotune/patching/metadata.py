"""Values that follow from the sizes, dtypes and devices of a forward's arguments, and so can be guarded on entry."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from ..runtime.codegen import Call, Namespace, Source

_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "is_cuda")
_METHODS = ("size", "dim", "ndimension", "numel", "is_floating_point")
_IMMUTABLE = (bool, int, float, tuple, torch.Size, torch.dtype, torch.device)
ARITHMETIC = (abs, float, int, len, max, min, round)


class Known(NamedTuple):
    source: str  # an expression that a guard can evaluate
    example: Any  # what it gives for the call that is being traced


def known(node: Node) -> Known | None:
    """None for a tensor, since its values cannot be guarded."""
    found = node.meta.get("known")
    return None if found is None or isinstance(found.example, torch.Tensor) else found


def infer(node: Node, namespace: Namespace) -> Known | None:
    inputs = node.all_input_nodes
    if not inputs or not all("known" in each.meta for each in inputs) or not _reads_no_values(node):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["known"].example)
    try:
        example = (
            getattr(type(args[0]), node.target)(*args, **kwargs) if isinstance(node.target, str) else node.target(*args)
        )
    except Exception:  # the real call will raise it
        return None
    if type(example) not in _IMMUTABLE:
        return None
    sources: Any = {each: Source(each.meta["known"].source) for each in inputs}
    args, kwargs = map_arg((node.args, node.kwargs), sources.get)
    return Known(namespace.write(Call(node.target, args, kwargs)), example)


def _reads_no_values(node: Node) -> bool:
    first, *rest = node.all_input_nodes
    if not all(map(known, rest)):
        return False
    if node.op == "call_method":
        return node.target in _METHODS
    if node.target is getattr:
        return node.args[1] in _ATTRIBUTES
    is_arithmetic = node.target in ARITHMETIC or getattr(node.target, "__self__", None) in (math, operator.add.__self__)  # type: ignore[attr-defined]
    return node.target is len or (is_arithmetic and not node.kwargs and known(first) is not None)
