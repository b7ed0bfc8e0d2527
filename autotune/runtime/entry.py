"""The function that users call. It has the reference's signature, and its warm path is one dict lookup.

Its body is the text `_OP_FUNCTION` in codegen.py. This file gives that text the names that it uses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch

from ..core import torch_private
from ..core.errors import ArgumentError
from ..definition.calling import call_by_name
from ..definition.modes import MODES
from ..definition.op import Op
from ..definition.registry import definition_of
from . import calls, codegen, compiling, dispatch, library, settings, tracing, variants, watching
from .autocast import call_with_casts
from .autograd import differentiable, passes
from .dispatch import Dispatcher
from .native.calls import NativeCalls
from .pinned import PinnedDispatcher, configurer
from .selection import Choice


def make_entry(
    op: Op, variant: str = "", plain: Dispatcher | None = None, pinned: PinnedDispatcher | None = None
) -> Any:
    """With a `variant`, the function's attribute of that name. `plain` is then the function's own dispatcher.

    With `pinned`, a function that `.with_config` gives.
    """
    dispatcher = pinned or Dispatcher(op, variant, plain)
    namespace: dict[str, Any] = {
        "_route": op.route,
        "_variant_of": partial(variants.of_route, variant),
        variants.NOWAIT: variant == "nowait",
        # Tracers, modes and transforms.
        "_is_compiling": torch.compiler.is_dynamo_compiling,
        "_dispatch_modes": torch_private.dispatch_mode_count,
        "_function_modes": torch_private.has_function_mode,
        "_is_jit_tracing": torch_private.is_jit_tracing,
        "_func_transforms": torch_private.is_func_transforming,
        "_call_transformed": partial(tracing.call_transformed, op),
        # Autocast.
        "_autocast_enabled": torch_private.is_any_autocast_enabled,
        "_autocasts": torch.is_autocast_enabled,
        "_autocast_dtype": torch.get_autocast_dtype,
        "_call_with_casts": partial(call_with_casts, op),
        # The key, and the plan that it finds.
        "_state": settings.state,
        "_threads": torch.get_num_threads,
        "_forward_ad": torch_private.dual,
        **{f"_mode_{name}": MODES[name].read for name in op.modes},
        "_plans": dispatcher.plans,
        "_make_plan": dispatcher.plan,
        "_make_plan_under_autocast": dispatcher.plan_under_autocast,
        "_counts": dispatch.counts,
        "_declined": NotImplemented,
        # Autograd.
        "_grad_enabled": torch.is_grad_enabled,
        "_differentiable": differentiable(op, False, variant == "nowait"),
    }
    function, find_plan = codegen.op_function(op, bool(variant or pinned), namespace)
    own_passes = partial(passes, op, False, variant == "nowait")
    native = namespace["_native"] = NativeCalls(op, dispatcher, find_plan, own_passes)

    def run(operator: str, *arguments: Any) -> tuple[torch.Tensor | None, ...]:
        plan = find_plan(*arguments)
        dispatch.counts[plan.source] += 1
        if plan.steps is None:
            with torch_private.as_in_eager():  # a reference may take a gradient of its own
                return plan.launch(*arguments)
        results = plan.launch(*arguments)
        native.learn(operator, arguments)
        return results

    if not variant:
        library.register(op, run)
    namespace["_call_traced"] = partial(tracing.call_traced, op, library.caller(op), find_plan)
    if variant == "nowait":
        namespace["_call_traced"] = partial(variants.call_traced, namespace["_call_traced"])
    if pinned:
        namespace.update(pinned.overrides(op))
    entry: Any = update_wrapper(function, op.reference)
    entry.definition, entry.dispatcher, entry.__signature__ = op, dispatcher, op.signature
    entry.__name__, entry.native, entry.tune = op.name, native, calls.tuner(op)
    if not (variant or pinned):
        entry.with_config = configurer(op, make_entry)
        entry.tuning, entry.nowait = make_entry(op, "tuning"), make_entry(op, "nowait", dispatcher)
    return entry


def renew_entry(op: Op) -> None:
    """For an op that has turned out to have more outputs. It is done in place, since users hold the function."""
    differentiable.cache_clear()
    held: Any = op.function
    fresh = make_entry(op)
    held.__globals__.update(fresh.__globals__)
    held.__code__ = fresh.__code__
    vars(held).update(vars(fresh))


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choice:
    """What would serve `function(*args, **kwargs)`: its `.source`, `.config` and `.reason`. Nothing is built or run.

    For what a compiled graph would hold, pass `torch.compile(function)`.
    """
    return _explain(function, torch_private.is_compiled(function), args, kwargs)


def _explain(function: Callable[..., Any], is_compiled: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Choice:
    op = definition_of(function)
    dispatcher: Dispatcher = function.dispatcher  # type: ignore[attr-defined]
    try:
        bound = op.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{op.name}: {error}") from None
    bound.apply_defaults()
    if isinstance(pinned := getattr(function, "dispatcher", None), PinnedDispatcher):
        return pinned.explain_call(bound.arguments)
    if op.route is not None and (routed := call_by_name(op.route, bound.arguments)) is not None:
        if hasattr(routed[0], "definition"):
            return _explain(variants.of_route(dispatcher.variant, routed[0]), is_compiled, (), routed[1])
        # Any other function wraps this op, and is given the arguments with which it will call it.
        bound.arguments.update(routed[1])
    arguments = [bound.arguments[name] for name in op.names]
    if settings.current().allow_torch and watching.has_watcher():
        return Choice("torch", None, "a function mode or a dispatch mode is active, and must see PyTorch's own ops")
    if is_compiled and (reason := compiling.reason_for_torch(op, arguments)):
        return Choice("torch", None, f"the graph holds PyTorch's own ops: {reason}")
    if op.autocast != "keep" and torch_private.is_any_autocast_enabled():
        return call_with_casts(op, lambda *cast: dispatcher.explain_now(cast), *arguments)
    return dispatcher.explain_now(arguments)
