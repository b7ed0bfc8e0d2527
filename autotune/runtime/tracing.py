"""Calls of an op that a tracer, a mode or a transform has to see, and that so bypass its plans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ..core import torch_private
from ..core.errors import UnsupportedError
from ..definition.families import BUILT_IN
from ..definition.op import Op, as_results
from . import compiling, dispatch, guards, library, settings, variants, watching
from .autocast import call_with_casts
from .autograd import Results, differentiable


def call_traced(
    op: Op, call_operator: Callable[..., Results], find_plan: Callable[..., dispatch.Plan], *arguments: Any
) -> Results | None:
    """The public outputs, or None if the call turns out to be an ordinary one. Dynamo must be able to read it."""
    shown = _what_to_show([value for name, value in zip(op.names, arguments, strict=True) if name in op.tensor_names])
    if shown == "operator" and _is_for_compiler():
        return _call_compiled(op, call_operator, *arguments)
    if shown == "operator":
        return call_operator(*arguments)
    if shown == "torch to a tracer":
        return _through_torch(op, *arguments)
    if shown == "torch to a mode":
        return _call_watched(op, find_plan, *arguments)
    return None


def _what_to_show(tensors: list[Any]) -> Literal["operator", "torch to a tracer", "torch to a mode"] | None:
    """Our `torch.library` operator, or the calls of PyTorch that the op stands for."""
    if is_dynamo_compiling():
        transformed = torch_private.is_func_transforming() or torch_private.dual._current_level >= 0
        needs_torch = transformed or watching.has_function_watcher()
        for tensor in tensors:
            needs_torch = needs_torch or (tensor is not None and type(tensor) not in (Tensor, torch.nn.Parameter))
    elif watching.is_traced():
        wrappers = (hasattr(tensor, "__tensor_flatten__") for tensor in tensors)  # DTensor and its like
        needs_torch = any(wrappers) or torch_private.is_func_transforming() or _is_for_onnx()
    elif watching.has_watcher() and settings.current().allow_torch:
        return "torch to a mode"
    elif torch_private.dispatch_mode_count():
        needs_torch = False
    else:
        return None
    return "torch to a tracer" if needs_torch or torch_private.below_autograd is None else "operator"


def is_left_to_us(tensors: list[Any]) -> bool:
    """Whether torch.compile is tracing, and its graph may hold our operator for a call on these tensors."""
    return _is_for_compiler() and (not tensors or _what_to_show(tensors) == "operator")


def _is_for_compiler() -> bool:
    """Whether torch.compile is tracing. An exported program is run elsewhere, with other winners."""
    if is_dynamo_compiling():
        return torch_private.can_ask_dynamo and not torch_private.is_exporting()
    if torch_private.compile_context() is None or torch_private.is_exporting():
        return False
    return not any(getattr(mode, "wants_operators", False) for mode in torch_private.dispatch_modes())


def _call_compiled(op: Op, call_operator: Callable[..., Results], *arguments: Any) -> Results:
    if not is_dynamo_compiling():  # a backward pass, which AOTAutograd traces
        is_torch = compiling.reason_for_torch(op, arguments) is not None
        return _through_torch(op, *arguments) if is_torch else call_operator(*arguments)
    name = torch_private.ask_while_tracing(_decide, op.function, arguments)
    # Dynamo guards on what it reads, so other settings or another answer get another graph.
    name = settings.state.active.label + name  # type: ignore[union-attr]
    answer = getattr(compiling.answers, name)
    if answer == compiling.TORCH:
        if op.origin == BUILT_IN:
            return op.run_torch(dict(zip(op.names, arguments, strict=True)))
        return _call_unread(name, *arguments)
    if answer != compiling.OPERATOR:
        compiling.note(next(each for each in arguments if isinstance(each, Tensor)), answer)
    return call_operator(*arguments)


def _decide(function: Callable[..., Any], arguments: Sequence[Any]) -> str:
    torch.compiler.allow_in_graph(_call_unread)  # not sooner, since this imports Dynamo
    torch_private.drop_guards(guards.needless)
    return compiling.decide(function, arguments)


def _call_unread(name: str, *arguments: Any) -> Results:
    """AOTAutograd traces this by running it. Dynamo would break the graph at Python that a reference is free to use."""
    return _through_torch(compiling.op_of(name), *arguments)


def _is_for_onnx() -> bool:
    return (is_compiling() or torch_private.is_jit_tracing()) and torch.onnx.is_in_onnx_export()


def _through_torch(op: Op, *arguments: Any) -> Results:
    """The public outputs, with PyTorch's own gradient."""
    if op.autocast in ("lower", "float32") and torch_private.is_any_autocast_enabled():
        return call_with_casts(op, partial(_through_torch, op), *arguments)
    return op.run_torch(dict(zip(op.names, arguments, strict=True)))


def _call_watched(op: Op, find_plan: Callable[..., dispatch.Plan], *arguments: Any) -> Results:
    """A checkpoint's two passes must save the same tensors, and a mode may well be there for only one of them."""
    if op.autocast != "keep" and torch_private.is_any_autocast_enabled():
        return call_with_casts(op, partial(_call_watched, op, find_plan), *arguments)
    dispatch.counts["torch"] += 1
    with watching.unwatched():
        is_saved = watching.is_checkpointed() and any(getattr(each, "requires_grad", False) for each in arguments)
        plan = find_plan(*arguments) if is_saved else None
        is_empty = op.zeros_if_empty and any(isinstance(each, Tensor) and not each.numel() for each in arguments)
    if plan is None or plan.through_torch is not None:
        return _through_torch(op, *arguments)
    with_gradient = differentiable(op, False, variants.is_nowait())
    return with_gradient(plan.launch if is_empty else partial(_all_outputs, op), *arguments)


def _all_outputs(op: Op, *arguments: Any) -> Results:
    """As a kernel gives them: in the declared dtypes, and none a view."""
    values = dict(zip(op.names, arguments, strict=True))
    results = as_results(op.reference(**values)) if op.hidden else op.run_torch(values)
    with watching.unwatched():
        pairs = zip(results, library.output_specs(op, arguments), strict=True)
        return tuple(None if each is None or spec is None else each.to(spec.torch_dtype).data for each, spec in pairs)


def call_transformed(op: Op, source: str, *arguments: Any) -> Results:
    """Inside `torch.func`, PyTorch refuses our kind of autograd function even for tensors that are not transformed."""
    if not settings.current().allow_torch:
        raise UnsupportedError(f"no template of {op.name} covers the transforms of torch.func")
    dispatch.counts[source] -= 1
    dispatch.counts["torch"] += 1
    return _through_torch(op, *arguments)
