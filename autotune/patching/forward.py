"""Gives a module a forward that runs the first of its traces whose guards hold, and traces again when none does."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrize

from ..core import torch_private
from ..core.errors import warn_once
from ..runtime.codegen import GUARD_FAILED
from ..runtime.watching import is_watched
from . import matching
from .classes import derive
from .lowering import Variant, lower
from .matching import Match
from .metaclass import disguised
from .module_tracer import is_fused, trace_forward
from .report import Declined
from .trace import Trace

MAX_VARIANTS = 16


def fuse(module: Module) -> tuple[list[Match], dict[Module, str]]:
    """Gives what its forward now fuses, and the reasons for layers that it calls and does not."""
    if not torch_private.knows_module_calls:
        raise Declined("this version of PyTorch calls its modules in another way")
    if "forward" in vars(module):
        raise Declined("its forward was replaced on the instance")
    if isinstance(module, torch.jit.ScriptModule) or parametrize.is_parametrized(module):
        raise Declined("it is scripted or parametrized")
    # Hooks come and go, so they decide what runs now, but not whether the module gets a fused forward.
    unhooked = (trace for trace in _usual_traces(module, assume_no_hooks=True) if not trace.declined)
    worthwhile = any(not match.lies_within_one_child for trace in unhooked for match in matching.find(trace)[0])
    if worthwhile and not is_fused(type(module).forward):
        module.__class__ = _fused_class(type(module))
    traces = _usual_traces(module)
    found = {trace: matching.find(trace) for trace in traces if not trace.declined}
    if not found:
        raise Declined(traces[0].declined)
    reasons = {layer: reason for _, reasons in found.values() for layer, reason in reasons.items()}
    forward: Any = type(module).forward
    if not is_fused(forward):
        return [], reasons
    # torch.compile cannot make a trace, so the likely ones are made ahead.
    forward.variants[:] = [lower(trace, matches, forward.original) for trace, (matches, _) in found.items()]
    return [match for matches, _ in found.values() for match in matches], reasons


def _usual_traces(module: Module, **assumptions: Any) -> list[Trace]:
    """With a tensor for each required argument: as the module is now, and in both modes if they matter."""
    required = [
        parameter
        for parameter in inspect.signature(module.forward).parameters.values()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    ]
    tensor = torch.empty(0)
    args = tuple(tensor for parameter in required if parameter.kind is not parameter.KEYWORD_ONLY)
    kwargs = {parameter.name: tensor for parameter in required if parameter.kind is parameter.KEYWORD_ONLY}
    traces = [trace_forward(module, args, kwargs, **assumptions)]
    if any(".training is " in guard for guard in traces[0].guards):
        traces += [trace_forward(module, args, kwargs, assume_training=mode, **assumptions) for mode in (True, False)]
    return list({tuple(trace.guards): trace for trace in traces}.values())


def _variant(trace: Trace, original: type[Module]) -> Variant:
    return lower(trace, [] if trace.declined else matching.find(trace)[0], original)


def _fused_class(original: type[Module]) -> type[Module]:
    """The forward is the class's and not the instance's, so that a copy or a replica runs on its own `self`."""
    variants: list[Variant] = []
    run = _run  # the forward gets other globals

    def template(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, args, kwargs, original, variants)

    def restore(self: Module, state: Any) -> None:
        original.__setstate__(self, state)
        variants.extend(_variant(trace, original) for trace in _usual_traces(self) if not trace.declined)

    forward = disguised(template, original.forward)
    forward.fused, forward.original, forward.variants = forward, original, variants
    return derive(original, _new_fused, forward=forward, __setstate__=restore)


def _new_fused(original: type[Module]) -> Module:
    """Pickles name this function."""
    return object.__new__(_fused_class(original))


def _run(
    module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], original: type[Module], variants: list[Variant]
) -> Any:
    if (
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or is_watched(False)
    ):
        return original.forward(module, *args, **kwargs)
    for variant in variants:
        result = variant(module, args, kwargs)
        if result is not GUARD_FAILED:
            return result
    # A trace starts at the class's forward, which is no longer this one if the class was wrapped or subclassed.
    forward: Any = type(module).forward
    if not torch.compiler.is_compiling() and is_fused(forward) and forward.variants is variants:
        if len(variants) < MAX_VARIANTS:
            variant = _variant(trace_forward(module, args, kwargs), original)
            variants.append(variant)
            if (result := variant(module, args, kwargs)) is not GUARD_FAILED:
                return result
        else:
            warn_once(
                f"the forward of {original.__name__} has run with {MAX_VARIANTS} different settings of its "
                "attributes and arguments; with any further one, it runs unfused"
            )
    return original.forward(module, *args, **kwargs)
