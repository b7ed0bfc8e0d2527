"""`autotune.patch` and `autotune.unpatch`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from types import FunctionType, MethodType
from typing import TypeVar

from torch.jit import ScriptModule
from torch.nn import Module
from torch.nn.utils import parametrize

from ..core.errors import ArgumentError
from . import declarations, forward, functions, heads
from .classes import class_before, swap_layer, unpatched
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

    A module whose own forward calls a function that an op stands for, such as `F.linear`, counts as a layer. So
    does one that writes out what an op computes, such as an RMS norm.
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
    declarations.layers()  # the families register their functions too
    report = Report({module: name for name, module in model.named_modules()})
    selected = [each for each in report.names if isinstance(each, classes) and not isinstance(each, ScriptModule)]
    others = {module for module in selected if not _swap(module, report)}
    _replace_forwards(model, _test_for_callers(others, fuse), fuse, report)
    if fuse if verbose is None else verbose:
        print(report, file=sys.stderr)
    return model


def unpatch(model: Model) -> Model:
    """The reverse of `patch`: gives every module of `model` the class that it had before, in place."""
    announce()
    if not isinstance(model, Module):
        raise ArgumentError(f"unpatch needs a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        kind = class_before(module)
        if kind is not type(module):  # a wrapper, such as torch.compile's, may pass an assignment on
            module.__class__ = kind
    return model


def _swap(module: Module, report: Report) -> bool:
    """False unless it is a layer with the forward that it came with."""
    for theirs, ours in declarations.layers().items():
        if isinstance(module, theirs):
            if type(module).forward not in (theirs.forward, ours.forward) and not heads.is_head(module):
                report.not_swapped[module] = "its class has its own forward"
                return False
            try:
                swap_layer(module, theirs, ours)
            except Declined as reason:
                report.not_swapped[module] = str(reason)
            else:
                report.swapped.append(module)
            return True
    return False


def _test_for_callers(modules: set[Module], fuse: bool) -> Callable[[Module], bool]:
    """Whether one of these may call a registered function in its own code, or computes a pattern there.

    PyTorch's are left to its tools, which know their code.
    """
    calls_any = cache(functions.class_calls_any)
    answers: dict[Hashable, bool] = {}  # one module is traced for all that are built alike

    def has_patterns(module: Module) -> bool:
        plain = (each for each in vars(module).items() if isinstance(each[1], bool | str | FunctionType | MethodType))
        key = (*map(type, module.modules()), *((name, getattr(value, "__func__", value)) for name, value in plain))
        if key not in answers:
            answers[key] = (not module._modules or forward.is_block(module)) and forward.has_patterns(module, fuse)
        return answers[key]

    def is_caller(module: Module) -> bool:
        kind = unpatched(parametrize.type_before_parametrizations(module))
        if module not in modules or functions.is_library_code(kind.forward):
            return False
        return calls_any(kind) or any(map(declarations.stand_in, vars(module).values())) or has_patterns(module)

    return is_caller


def _replace_forwards(model: Module, is_caller: Callable[[Module], bool], fuse: bool, report: Report) -> None:
    starts = tuple(each for fusion in declarations.fusions() for each in fusion.layers if isinstance(each, type))
    layers, language_models = set(report.swapped), heads.mark_head(model)
    swapped, fusable = {*layers}, {layer for layer in layers if fuse and isinstance(layer, starts)}
    reasons: dict[Module, str] = {}
    finished: set[Module] = set()  # fused as far as can be, so that no larger module need be traced for them
    classes: dict[Hashable, type[Module]] = {}
    # Children come first, since a parent's guards name their classes.
    for module in _children_first(model, set()):
        if module in layers or isinstance(module, ScriptModule) or type(module).forward is Module.forward:
            continue
        if swaps := is_caller(module):
            swapped.add(module)
        holds_layers = fuse and forward.is_block(module) and not swapped.isdisjoint(module.modules())
        is_traced = swaps or holds_layers or not (fusable - finished).isdisjoint(module.modules())
        is_traced = is_traced or (fuse and forward.joins_children(module))
        if not (is_traced or module in language_models):
            continue
        reach = forward.Reach(fuse and is_traced, swaps, module in language_models, fuse and module in language_models)
        try:
            found = forward.replace_forward(module, reach, classes)
        except Declined as reason:
            found = forward.Findings(declined=str(reason))
        if found.swaps:
            report.swapped.append(module)
            report.not_swapped.pop(module, None)
        elif swaps:
            report.not_swapped[module] = found.declined or "it calls a module that has hooks or cannot be traced"
        report.found += found.patterns
        if found.is_fusable:
            fusable.add(module)
        if found.declined:
            report.not_traced[module] = found.declined
            for child in fusable.intersection([module, *module.children()]):
                reasons.setdefault(child, "the module that holds it was not traced")
        report.fused |= {match.layer: match.fusion.name for match in found.matches}
        finished |= {match.layer for match in found.matches if not declarations.has_longer(match.fusion)}
        reasons = found.reasons | reasons
    report.found += ["language head"] * bool(language_models)
    left = fusable.difference(report.fused)
    report.not_traced = {
        module: why for module, why in report.not_traced.items() if not left.isdisjoint(module.modules())
    }
    for layer in left:
        report.not_fused[layer] = reasons.get(layer, "nothing that can be fused follows it")


def _children_first(module: Module, seen: set[Module]) -> Iterator[Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module
