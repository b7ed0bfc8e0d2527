"""Generates the function that users call. It has the reference's signature, and its warm path is one dict lookup."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..core import torch_private
from ..core.device import KINDS
from ..core.errors import ArgumentError
from ..core.workload import FULL_ALIGNMENT
from ..definition.calling import call_by_name, parameters_of
from ..definition.modes import MODES
from ..definition.op import Op
from ..definition.registry import definition_of
from ..definition.signature import REQUIRED, Argument
from . import detours, dispatch, library, settings, watching
from .autocast import call_with_casts
from .autograd import differentiable
from .dispatch import Dispatcher
from .launch import define
from .selection import Choice

_TENSOR_FACTS = (
    "({0}.__class__, {0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.is_neg(), "
    f"(_address := {{0}}.data_ptr()) % {FULL_ALIGNMENT}, "
    # Whether its storage has no memory. Real addresses are mostly too high to be an offset, which saves two calls.
    f"_address < {1 << 44} and _address == {{0}}.storage_offset() * {{0}}.itemsize)"
)
_COUNT = "_counts[_plan.source] += 1"


def make_entry(op: Op, on_miss: str | None = None) -> Callable[..., Any]:
    """The function's `.tuning` is the same op, but tunes on a miss whatever `on_miss` says."""
    dispatcher = Dispatcher(op, on_miss)
    namespace: dict[str, Any] = {
        "_plans": dispatcher.plans,
        "_resolve": dispatcher.plan,
        "_resolve_under_autocast": dispatcher.plan_under_autocast,
        "_counts": dispatch.counts,
        "_state": settings.state,
        "_is_compiling": torch.compiler.is_dynamo_compiling,
        "_dispatch_modes": torch_private.dispatch_mode_count,
        "_function_modes": torch_private.has_function_mode,
        "_is_jit_tracing": torch_private.is_jit_tracing,
        "_func_transforms": torch_private.is_func_transforming,
        "_forward_ad": torch_private.dual,
        "_choose_detour": detours.choose,
        "_through_torch": functools.partial(detours.through_torch, op),
        "_transformed": functools.partial(detours.transformed, op),
        "_autocast_enabled": torch_private.is_any_autocast_enabled,
        "_autocasts": torch.is_autocast_enabled,
        "_autocast_dtype": torch.get_autocast_dtype,
        "_with_casts": functools.partial(call_with_casts, op),
        "_grad_enabled": torch.is_grad_enabled,
        "_threads": torch.get_num_threads,
        "_differentiable": differentiable(op, False),
        **{f"_mode_{name}": MODES[name].read for name in op.modes},
        "_route": op.route,
        **{f"_default_{name}": parameter.default for name, parameter in op.signature.parameters.items()},
    }
    names = ", ".join(op.names)
    find_plan = _lookup(op, _key_source(op), "_resolve")
    if on_miss is None:
        library.register(op, define("_run", names, [*find_plan, _COUNT, f"return _plan.launch({names})"], namespace))
    plan_of = define("_plan_of", names, [*find_plan, "return _plan"], namespace)
    namespace["_watched"] = functools.partial(detours.watched, op, plan_of)
    traced = library.traced_call(op, namespace)
    tracked = " or ".join(
        _if_present(each, f"{each.name}.requires_grad") for each in op.arguments if each.kind == "tensor"
    )
    public = range(len(op.public_names))
    among_all = [op.output_names.index(name) for name in op.public_names]
    body = [
        *_routing(op, on_miss),
        "if _is_compiling() or _dispatch_modes() or _function_modes() or _is_jit_tracing():",
        f"    _detour = _choose_detour({', '.join(op.tensor_names)})",
        "    if _detour == 'operator':",
        f"        _results = {traced}",
        f"        return {_pick(among_all)}",
        "    if _detour:",
        f"        _results = _watched({names}) if _detour == 'watched torch' else _through_torch({names})",
        f"        return {_pick(public)}",
        *_minding_autocast(op, find_plan),
        _COUNT,
        "if _plan.through_torch is not None:",
        f"    _results = _plan.through_torch({names})",
        f"    return {_pick(public)}",
        f"if _grad_enabled() and ({tracked}):",
        f"    if _func_transforms(): _results = _transformed(_plan.source, {names})",
        f"    else: _results = _differentiable(_plan.launch, {names})",
        f"    return {_pick(public)}",
        f"_results = _plan.launch({names})",
        f"return {_pick(among_all)}",
    ]
    define("_again", names, [f"return _entry({', '.join(f'{name}={name}' for name in op.names)})"], namespace)
    entry: Any = functools.update_wrapper(define(op.name, _parameter_source(op), body, namespace), op.reference)
    namespace["_entry"] = entry
    entry.definition, entry.dispatcher, entry.__signature__ = op, dispatcher, op.signature
    entry.__name__ = op.name
    if on_miss is None:
        entry.tuning = make_entry(op, "tune")
    return entry


def _lookup(op: Op, key: str, resolve: str) -> list[str]:
    return [
        "try:",
        f"    _key = ({key})",
        "    _plan = _plans.get(_key)",
        "except (AttributeError, TypeError, RuntimeError):  # bad arguments: the slow path names the cause",
        "    _key = _plan = None",
        "if _plan is None:",
        f"    _plan = {resolve}(_key, ({', '.join(op.names)},))",
    ]


def _minding_autocast(op: Op, find_plan: list[str]) -> list[str]:
    """Lines that return the result, or leave `_plan` and the arguments that it takes."""
    if op.autocast == "keep":
        return find_plan
    names = ", ".join(op.names)
    call_again = f"return _with_casts(_again, {names})"
    lines = [call_again]
    if op.autocast == "lower":
        state = ", ".join(f"_autocasts({kind!r}) and _autocast_dtype({kind!r})" for kind in KINDS)
        lines = [
            *_lookup(op, f"{_key_source(op)}, {state}", "_resolve_under_autocast"),
            "if _plan.through_torch is None:",  # else PyTorch's own casts are quicker
            f"    _cast = _plan.casts and _plan.casts({names})",
            f"    if _cast is None: {call_again}",
            f"    [{names}] = _cast",
        ]
    return ["if _autocast_enabled():", *_indented(lines), "else:", *_indented(find_plan)]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _routing(op: Op, on_miss: str | None) -> list[str]:
    if op.route is None:
        return []
    arguments = ", ".join(f"{each.name}={each.name}" for each in parameters_of(op.route))
    function = "getattr(_routed[0], 'tuning', _routed[0])" if on_miss else "_routed[0]"
    return [f"_routed = _route({arguments})", "if _routed is not None:", f"    return {function}(**_routed[1])"]


def _if_present(argument: Argument, expression: str) -> str:
    return f"({argument.name} is not None and {expression})" if argument.optional else expression


def _key_source(op: Op) -> str:
    """Finer than the workload, and much cheaper. The thread count is part of a CPU's identity."""
    parts = ["_state.active", "_threads()", "_forward_ad._current_level", *(f"_mode_{name}()" for name in op.modes)]
    validated = [parameter.name for parameter in parameters_of(op.validate)] if op.validate else []
    for argument in op.arguments:
        name = argument.name
        if argument.kind == "tensor":
            parts.append(_if_present(argument, _TENSOR_FACTS.format(name)))
        elif argument.kind == "scalar" and name not in validated:
            parts.append(f"{name}.__class__")  # so that a value of the wrong type takes the slow path
        elif argument.type in ("bool", "str", "float"):
            parts.append(name)
        else:
            parts.append(f"(*{name},) if {name}.__class__ is [].__class__ else {name}")
    return ", ".join(parts)


def _parameter_source(op: Op) -> str:
    parts: list[str] = []
    for name, parameter in op.signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        parts.append(name + ("" if parameter.default is REQUIRED else f"=_default_{name}"))
    return ", ".join(parts)


def _pick(positions: Any) -> str:
    return ", ".join(f"_results[{position}]" for position in positions) or "None"


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choice:
    """What would serve `function(*args, **kwargs)`: its `.source`, `.config` and `.reason`. Nothing is built or run."""
    op = definition_of(function)
    try:
        bound = op.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{op.name}: {error}") from None
    bound.apply_defaults()
    if op.route is not None and (routed := call_by_name(op.route, bound.arguments)) is not None:
        if hasattr(routed[0], "definition"):
            return explain(routed[0], **routed[1])
        # Any other function wraps this op, and is given the arguments with which it will call it.
        bound.arguments.update(routed[1])
    arguments = [bound.arguments[name] for name in op.names]
    if settings.current().allow_torch and watching.has_watcher():
        return Choice("torch", None, "a function mode or a dispatch mode is active, and must see PyTorch's own ops")
    dispatcher: Dispatcher = function.dispatcher  # type: ignore[attr-defined]
    if op.autocast != "keep" and torch_private.is_any_autocast_enabled():
        return call_with_casts(op, lambda *cast: dispatcher.explain(cast), *arguments)
    return dispatcher.explain(arguments)
