"""Gives a module a forward that runs the first of its traces whose guards hold, and traces again when none does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import CellType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import Module, Sequential
from torch.nn.utils import parametrize

from ..core import torch_private
from ..core.errors import warn_once
from ..runtime.codegen import GUARD_FAILED
from ..runtime.watching import is_watched
from . import continuation, declarations, functions, heads, matching
from .classes import check_changeable, derive, layer_mixins, unpatched
from .decorators import innermost, redecorated
from .lowering import MAX_VARIANTS, Variant, lower, saves_calls, serves_functions
from .matching import Match
from .metaclass import disguised
from .module_tracer import has_global_hooks, is_generated, is_plain, likely_arguments, swaps_functions, trace_forward
from .patterns import replace_patterns
from .report import Declined
from .trace import Trace

_LARGEST_BLOCK = 40  # modules. Above them little is left to save, and any change would cost a long trace
_LIKELY_RANKS = (4, 3, 2, 5)


class Reach(NamedTuple):
    """What a generated forward does that the module's own does not."""

    fuses: bool
    swaps: bool  # ops take the place of the registered functions that it calls, and of the patterns that it computes
    watches_logits: bool = False  # a language model's head is inside it
    defers_logits: bool = False
    unwraps: bool = False  # it traces the function under the forward's decorators


@dataclass
class Findings:
    """What a module's forward does in its usual calls."""

    swaps: bool = False
    matches: list[Match] = field(default_factory=list)
    reasons: dict[Module, str] = field(default_factory=dict)  # for layers that it calls and does not fuse
    patterns: list[str] = field(default_factory=list)  # the names of those in its own code
    is_fusable: bool = False  # it calls a function with which a fusion begins
    declined: str | None = None  # why it cannot be traced


def replace_forward(module: Module, reach: Reach, classes: dict[Hashable, type[Module]]) -> Findings:
    """Only if that gains anything. Modules that trace alike share one of `classes`, and so what torch.compile makes."""
    check_changeable(module, torch_private.knows_module_calls)
    if isinstance(module, torch.jit.ScriptModule) or parametrize.is_parametrized(module):
        raise Declined("it is scripted or parametrized")
    original: Any = type(module)
    if was_replaced := is_generated(original.forward):
        reach = Reach(*map(max, reach, original.forward.reach))
        original = original.forward.original
    # Hooks come and go, so they decide what runs now, but not whether the module gets a forward.
    traces = _usual_traces(module, reach, assume_no_hooks=True)
    if not reach.unwraps and _gains_by_unwrapping(module, reach, traces):
        reach = reach._replace(unwraps=True)
        traces = _usual_traces(module, reach, assume_no_hooks=True)
    found = _findings(module, traces, reach)
    if reach.swaps and not any(map(serves_functions, traces)) and not _can_redirect(original):
        reach, found.swaps = reach._replace(swaps=False), False
    is_quicker = reach.fuses and is_block(module) and any(map(saves_calls, traces))
    is_joined = _fuses_itself(found.matches) or (reach.fuses and found.patterns)
    if not (was_replaced or reach.swaps or reach.watches_logits or is_quicker or is_joined):
        found.matches.clear()
        return found
    key = (id(original), reach, *traces[0].guards)
    is_new = key not in classes
    if is_new:
        classes[key] = _generated_class(original, reach)
    module.__class__ = classes[key]
    if is_new:
        _trace_ahead(module)
    return found if all(map(is_plain, module.modules())) else _findings(module, _usual_traces(module, reach), reach)


def is_block(module: Module) -> bool:
    return 1 < sum(1 for _ in module.modules()) <= _LARGEST_BLOCK


def joins_children(module: Module) -> bool:
    """Whether it is a stack of blocks in which a pattern spans two, as from one's last add to the next one's norm."""
    pair = [*islice(module.children(), 2)]
    if type(module) is not Sequential or not all(is_block(each) and swaps_functions(type(each)) for each in pair):
        return False
    reach, stack = Reach(fuses=True, swaps=False), Sequential(*pair)
    return _joins(stack, _rewrite(_usual_traces(stack, reach, assume_no_hooks=True)[0], reach)[2])


def _fuses_itself(matches: list[Match]) -> bool:
    return any(not match.lies_within_one_child for match in matches)


def _can_redirect(kind: type[Module]) -> bool:
    is_redirected = functions.redirected(kind.forward) is not kind.forward
    return is_redirected or bool(layer_mixins(kind) or functions.redirected_methods(kind))


def _findings(module: Module, traces: list[Trace], reach: Reach) -> Findings:
    found = Findings(reach.swaps, declined=traces[0].declined if all(trace.declined for trace in traces) else None)
    for trace in traces:
        own = [
            node for node in trace.graph.nodes if reach.fuses and matching.op_of(node) and node.meta["owner"] is module
        ]
        found.is_fusable |= any(matching.begins(node, fusion) for node in own for fusion in declarations.fusions())
        matches, reasons, calls = _rewrite(trace, reach)
        found.matches += matches
        found.reasons |= reasons
        found.patterns = found.patterns or [call.meta["pattern"] for call in calls if call.meta["owner"] is module]
    if reach.swaps and not any(map(serves_functions, traces)):
        found.patterns = functions.patterns_in_helpers(unpatched(type(module)))
    return found


def _rewrite(trace: Trace, reach: Reach) -> tuple[list[Match], dict[Module, str], list[Node]]:
    """Fusions have the first choice. Patterns are then replaced in the graph."""
    matches, reasons = matching.find(trace) if reach.fuses and not trace.declined else ([], {})
    if reach.fuses and reach.swaps and trace.opaque_calls and not (matches or trace.declined):
        return matches, reasons, _rewrite_in_parts(trace, reach)
    places = {node: node.meta.get("inlined_call") for node in trace.graph.nodes}
    calls = replace_patterns(trace, reach.fuses, [node for match in matches for node in match.nodes])
    for call in calls:
        if len({places.get(result) for result in call.users}) > 1:  # it spans children, so none of them has it
            call.meta["owner"] = trace.owner
    return matches, reasons, calls


def _rewrite_in_parts(trace: Trace, reach: Reach) -> list[Node]:
    """Before and after an opaque call. Unless that joins what its children could not, the forward runs as written."""
    if (parts := continuation.cut(trace)) is None:
        return []
    (rest, call), module, trace.opaque_calls = parts, trace.owner, 0
    assumptions = {"assume_training": trace.assume_training, "assume_no_hooks": trace.assume_no_hooks}
    likely = rest.trace(module, [torch.empty((2, 2, 2), device="cpu")] * len(rest.inputs), **assumptions)
    calls = [*replace_patterns(trace, fuses=True), *_rewrite(likely, reach)[2]]
    if not _joins(module, calls):
        trace.opaque_calls = 1
        return []
    owner = type(module).__name__
    call.target, call.meta["pattern"] = rest.function(owner, partial(_lowered, reach, owner)), "continuation"
    return calls


def _joins(module: Module, calls: list[Node]) -> bool:
    """Whether its own code has a part in a pattern that only `fuse` looks for."""
    usual = {pattern.name for pattern in declarations.patterns() if not pattern.fuses}
    return any(call.meta["owner"] is module and call.meta["pattern"] not in usual for call in calls)


def _gains_by_unwrapping(module: Module, reach: Reach, traces: list[Trace]) -> bool:
    forward: Any = type(module).forward
    inner, outer = innermost(forward), forward.__wrapped__ if is_generated(forward) else forward
    is_decorated = inner is not outer and inner.__code__.co_varnames[:1] == ("self",)
    if not (
        reach.fuses and reach.swaps and is_decorated and is_block(module) and all(each.declined for each in traces)
    ):
        return False
    traces = _usual_traces(module, reach._replace(unwraps=True), assume_no_hooks=True)
    return any(_joins(module, _rewrite(trace, reach)[2]) for trace in traces)


def has_patterns(module: Module, fuses: bool) -> bool:
    """Whether its own code computes any."""
    reach = Reach(fuses, swaps=True)
    traces = _usual_traces(module, reach, assume_no_hooks=True)
    calls = (call for trace in traces for call in _rewrite(trace, reach)[2])
    return any(call.meta["owner"] is module for call in calls) or _gains_by_unwrapping(module, reach, traces)


def _usual_traces(module: Module, reach: Reach, **options: Any) -> list[Trace]:
    """With a tensor for each required argument: as the module is now, and in both modes if they matter."""
    options |= {"swaps": reach.swaps, "undecorated": reach.unwraps and innermost(type(module).forward)}
    for rank in _LIKELY_RANKS:
        args, kwargs = likely_arguments(inspect.signature(module.forward), rank)
        traces = [trace_forward(module, args, kwargs, **options)]
        if not (traces[0].declined and traces[0].read_sizes):
            break
    if any(".training is " in guard for guard in traces[0].guards):
        for mode in (True, False):
            if any(each.training is not mode for each in module.modules()):
                traces.append(trace_forward(module, args, kwargs, assume_training=mode, **options))
    return list({tuple(trace.guards): trace for trace in traces}.values())


def _trace_ahead(module: Module) -> None:
    """torch.compile cannot make a trace, so the likely ones are made before it needs them."""
    forward: Any = type(module).forward
    traces = [] if forward.reach.unwraps else _usual_traces(module, forward.reach)  # it compiles those as written
    forward.variants.extend(_variant(trace, forward) for trace in traces if not trace.declined)


def _variant(trace: Trace, forward: Any) -> Variant:
    written = f"{trace.name_of(forward.written)}.forward"
    written = f"{trace.name_of(functions.on_ops)}({written})" if forward.reach.swaps else written
    return _lowered(forward.reach, forward.original.__name__, trace, f"{written}(self, *args, **kwargs)")


def _lowered(reach: Reach, owner: str, trace: Trace, as_written: str) -> Variant:
    matches, _, calls = _rewrite(trace, reach)
    variant = lower(trace, matches, owner, as_written)
    fuses = _fuses_itself(matches) or _joins(trace.owner, calls)
    vars(variant).update(fuses=fuses, is_untraceable=trace.declined and not trace.opaque_calls)
    return variant


def _generated_class(original: type[Module], reach: Reach) -> type[Module]:
    """The forward is the class's and not the instance's, so that a copy or a replica runs on its own `self`."""
    variants: list[Variant] = []

    def restore(self: Module, state: Any) -> None:
        original.__setstate__(self, state)
        if not variants and is_generated(type(self).forward):
            with suppress(AttributeError):  # a part that refers back to it is still being restored
                _trace_ahead(self)

    written = SimpleNamespace(forward=innermost(original.forward)) if reach.unwraps else original
    dispatcher = _dispatcher(written, reach, variants, outermost := CellType())
    dispatcher = redecorated(original, dispatcher, outermost) if reach.unwraps else dispatcher
    forward = disguised(
        heads.watching(dispatcher, reach.defers_logits) if reach.watches_logits else dispatcher, original.forward
    )
    forward.handles_logits, forward.is_redecorated = reach.watches_logits, reach.unwraps
    forward.written, outermost.cell_contents = written, forward
    forward.generated, forward.original, forward.reach, forward.variants = forward, original, reach, variants
    mixins, methods = (layer_mixins(original), functions.redirected_methods(original)) if reach.swaps else ((), {})
    return derive(original, (_new_fused, (original, *reach)), mixins, **methods, forward=forward, __setstate__=restore)


def _new_fused(original: type[Module], fuses: bool = True, swaps: bool = False, *rest: bool) -> Module:
    """Pickles name this function."""
    declarations.layers()  # in a new process, the families have yet to register anything
    return object.__new__(_generated_class(original, Reach(fuses, swaps, *rest)))


def _dispatcher(written: Any, reach: Reach, variants: list[Variant], outermost: CellType) -> Callable[..., Any]:
    """`written.forward` is the code that it stands for. `outermost` will hold the forward of the class."""
    # It gets other globals, and so reads these from its closure.
    hooked, watched, failed = has_global_hooks, is_watched, GUARD_FAILED
    on_ops, trace_again, compiling = functions.on_ops, _trace_again, torch.compiler.is_compiling
    is_traced = reach.fuses or reach.swaps

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced and not (hooked() or watched(False)):
            for variant in variants:
                result = variant(self, args, kwargs)
                if result is not failed:
                    return result
            if not compiling() and trace_again(self, args, kwargs, outermost.cell_contents):
                result = variants[-1](self, args, kwargs)
                if result is not failed:
                    return result
        return (on_ops(written.forward) if reach.swaps else written.forward)(self, *args, **kwargs)

    return forward


def _stop_tracing(forward: Any) -> None:
    """From now on it runs as written, and no guards are tried."""
    written, swaps = forward.written, forward.reach.swaps

    def as_written(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (functions.on_ops(written.forward) if swaps else written.forward)(module, *args, **kwargs)

    forward.variants[:] = [as_written]


def _trace_again(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Any) -> bool:
    variants, undecorated = forward.variants, forward.reach.unwraps and forward.written.forward
    # A trace starts at the class's forward, which is no longer this one if the class was wrapped or subclassed.
    if not (isinstance(module, forward.original) if undecorated else type(module).forward is forward):
        return False
    if len(variants) >= MAX_VARIANTS:
        if not any(vars(variant)["fuses"] for variant in variants):  # nothing is lost
            _stop_tracing(forward)
        else:
            warn_once(
                f"the forward of {forward.original.__name__} has run with {MAX_VARIANTS} different settings of its "
                "attributes and arguments; with any further one, it runs unfused"
            )
        return False
    trace = trace_forward(module, args, kwargs, undecorated, swaps=forward.reach.swaps)
    variants.append(_variant(trace, forward))
    trace.release_tensors()
    # As attention, which reads its layer's index before it is declined, and so would get guards for each layer.
    if len(variants) > 1 and all(vars(variant).get("is_untraceable") for variant in variants):
        _stop_tracing(forward)
    return True
