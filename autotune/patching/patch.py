"""`autotune.patch`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch.nn import Module

from ..core.errors import ArgumentError
from . import declarations, forward
from .classes import swap_layer
from .listeners import announce
from .report import Declined, Report

Model = TypeVar("Model", bound=Module)


def patch(
    model: Model,
    *,
    fuse: bool = False,
    only: type[Module] | Sequence[type[Module]] = Module,
    verbose: bool | None = None,
) -> Model:
    """Swaps every supported layer of `model` for its `autotune.nn` version, in place, and returns `model`.

    With `fuse`, a layer and the operations after it become one kernel, wherever that provably changes nothing.
    `only` is a class of layer, or several; layers of other classes are left as they are.
    `verbose`, which defaults to `fuse`, prints to stderr what was done and what was left.
    """
    announce()
    if not isinstance(model, Module):
        raise ArgumentError(f"patch needs a torch.nn.Module, not {type(model).__name__}")
    classes = tuple(only) if isinstance(only, list | tuple) else (only,)
    if not all(isinstance(each, type) and issubclass(each, Module) for each in classes):
        raise ArgumentError(f"only must be a class of layer, such as torch.nn.BatchNorm2d, or several; not {only!r}")
    report = Report({module: name for name, module in model.named_modules()})
    for module in report.names:
        if isinstance(module, classes):
            _swap(module, report)
    if fuse:
        _fuse(model, report)
    if fuse if verbose is None else verbose:
        print(report, file=sys.stderr)
    return model


def _swap(module: Module, report: Report) -> None:
    for theirs, ours in declarations.layers().items():
        if isinstance(module, theirs):
            try:
                swap_layer(module, theirs, ours)
            except Declined as reason:
                report.not_swapped[module] = str(reason)
            else:
                report.swapped.append(module)
            return


def _fuse(model: Module, report: Report) -> None:
    starts = tuple(layer for fusion in declarations.fusions() for layer in fusion.layers)
    fusable = {layer for layer in report.swapped if isinstance(layer, starts)}
    reasons: dict[Module, str] = {}
    # Children come first, since a parent's guards name their classes.
    for module in _children_first(model, set()):
        if module in fusable or type(module).forward is Module.forward or fusable.isdisjoint(module.modules()):
            continue
        try:
            matches, declined = forward.fuse(module)
        except Declined as reason:
            report.not_traced[module] = str(reason)
            for child in fusable.intersection(module.children()):
                reasons.setdefault(child, "the module that holds it was not traced")
        else:
            report.fused |= {match.layer: match.fusion.name for match in matches}
            reasons = declined | reasons
    for layer in fusable.difference(report.fused):
        report.not_fused[layer] = reasons.get(layer, "nothing that can be fused follows it")


def _children_first(module: Module, seen: set[Module]) -> Iterator[Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module
