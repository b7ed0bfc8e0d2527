"""Runs Python functions on proxies, so that they can change nothing, and read nothing without leaving a guard."""

from __future__ import annotations

import builtins
import inspect
import math
import sys
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_list

from . import bytecode, declarations, metadata
from .proxies import BUILTINS, ClassProxy, FunctionProxy, Incomparable
from .report import Declined
from .trace import AFTER_OPAQUE, CONSTANT_TYPES, TensorProxy, Trace

_NAMESPACES = (torch, torch.jit, torch.nn, torch.nn.functional, torch.fft, torch.linalg, torch.special, math)
_FACTORIES = "arange empty eye full linspace ones rand randint randn randperm tensor zeros"
_PURE_BUILTINS = "all any bool dict enumerate iter list next range reversed str sum tuple zip"


@cache
def _tensor_functions() -> set[int]:
    """PyTorch's functions that act on tensors alone, and not on modes or seeds."""
    overridable = torch.overrides.get_overridable_functions()
    functions = [function for namespace in _NAMESPACES for function in overridable.get(namespace, ())]
    functions += [getattr(torch, name) for name in _FACTORIES.split()]
    functions += [torch.relu_, torch.nn.functional.hardswish, torch.nn.functional.hardsigmoid]
    functions += [torch.nn.functional.hardtanh_, torch.nn.functional.sigmoid, torch.clamp_, torch.clip_]
    return {id(each) for each in functions if each is not torch.nn.functional.multi_head_attention_forward}


def wrap(trace: Trace, value: Any, source: str, label: str = "an argument") -> Any:
    """What the forward gets in place of `value`, which the expression `source` gives at run time."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return trace.record_tensor(value, source)
    if isinstance(value, torch.nn.Module):
        return trace.wrap_object(trace, value, source)
    if kind in CONSTANT_TYPES:
        trace.guard(_is_still(trace, source, value))
        return value
    if kind in (tuple, list):
        source = trace.bind(source, kind)
        trace.guard(f"type({source}) is {kind.__name__} and len({source}) == {len(value)}")
        items = [wrap(trace, item, f"{source}[{index}]", label) for index, item in enumerate(value)]
        if kind is tuple:
            return tuple(items)
        trace.copied = label
        return immutable_list(items)
    if kind is partial:
        source = trace.bind(source, partial)
        trace.guard(
            f"type({source}) is {trace.name_of(partial)} and tuple({source}.keywords) == {tuple(value.keywords)!r}"
        )
        function, leading = (wrap(trace, getattr(value, name), f"{source}.{name}", label) for name in ("func", "args"))
        named = {
            name: wrap(trace, each, f"{source}.keywords[{name!r}]", label) for name, each in value.keywords.items()
        }
        return FunctionProxy(partial(function, *leading, **named))
    proxy = _code_proxy(trace, value)
    if proxy is None and not callable(value) and not isinstance(value, ModuleType):
        return trace.wrap_object(trace, value, source)
    if proxy is None:
        trace.guard(f"type({source}) is {trace.name_of(kind)}")
        raise Declined(f"it uses {label}, which tracing cannot follow")
    trace.guard(f"{source} is {trace.name_of(value)}")
    if _is_inlined(value) and _holds_values(value):
        _keep_from_dynamo(trace)
    return proxy


def _is_inlined(value: Any) -> bool:
    is_own = isinstance(value, FunctionType) and not (value.__module__ or "").startswith("torch.")
    return is_own and not declarations.stand_in(value)


def _holds_values(function: FunctionType) -> bool:
    """Whether other functions may have its code, and a closure or defaults of their own."""
    is_inner = function.__code__.co_flags & inspect.CO_NESTED or function.__code__.co_name == "<lambda>"
    return bool(function.__closure__ or (is_inner and (function.__defaults__ or function.__kwdefaults__)))


def _keep_from_dynamo(trace: Trace) -> None:
    """Its guard on `is` of two functions compares only their code, so a graph would serve with the other's values."""
    trace.guard(f"not {trace.compiling()}", recheck=False)


def _code_proxy(trace: Trace, value: Any) -> Any:
    if value is torch._assert:
        return FunctionProxy(trace.record_assertion)
    if id(value) in _tensor_functions() or declarations.stand_in(value):
        return FunctionProxy(trace.record, "call_function", value)
    if any(value is namespace for namespace in _NAMESPACES):
        return _LibraryProxy(trace, value)
    if value is torch.jit.is_scripting or value is torch.jit.is_tracing:
        return FunctionProxy(lambda: False)  # a fused forward runs in neither
    if inspect.isbuiltin(value) and value.__self__ is math:
        return FunctionProxy(_calculate, trace, value)
    if _is_inlined(value):
        return FunctionProxy(inline, trace, value)
    return ClassProxy(value) if isinstance(value, type) else None


def _calculate(trace: Trace, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Python would insist on a real number from a proxy, so such a call is recorded."""
    if not kwargs and any(type(each) is TensorProxy for each in args):
        return trace.record("call_function", function, *args)
    return function(*args, **kwargs)


class _LibraryProxy(Incomparable):
    def __init__(self, trace: Trace, namespace: ModuleType) -> None:
        self.__trace, self.__namespace = trace, namespace

    def __getattr__(self, name: str) -> Any:
        trace, namespace = self.__trace, self.__namespace
        source = f"{trace.name_of(namespace)}.{name}"
        return wrap(trace, getattr(namespace, name), source, f"{namespace.__name__}.{name}")


class _Globals(dict[str, Any]):
    """Stays empty, so that every read of a global or a built-in comes to `__missing__`."""

    def __init__(self, trace: Trace, function: FunctionType) -> None:
        self.trace, self.function = trace, function

    def __missing__(self, name: str) -> Any:
        if name in self.function.__globals__:
            value = self.function.__globals__[name]
            module = sys.modules.get(self.function.__globals__.get("__name__", ""))
            if module is not None and vars(module) is self.function.__globals__:
                source = f"{self.trace.name_of(module)}.{name}"
            else:
                source = f"{self.trace.name_of(self.function.__globals__)}[{name!r}]"
            return _wrap_variable(self.trace, value, source, name)
        if name in _PURE_BUILTINS.split():
            return getattr(builtins, name)
        if (function := getattr(builtins, name, None)) in metadata.ARITHMETIC:
            call = FunctionProxy(_calculate, self.trace, function)
            return ClassProxy(function, call) if isinstance(function, type) else call
        if name in BUILTINS:
            return BUILTINS[name]
        raise Declined(f"it uses {name}, which tracing cannot follow")


def _wrap_variable(trace: Trace, value: Any, source: str, label: str) -> Any:
    """For state that a child or a hook may well change in the middle of the forward, such as a stored feature map."""
    if trace.opaque_calls and _code_proxy(trace, value) is None:
        raise Declined(f"it reads {label} {AFTER_OPAQUE}")
    return wrap(trace, value, source, label)


def inline(trace: Trace, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Traces through a call, by running a copy of the function whose globals, closure and defaults are wrapped."""
    if not isinstance(function, FunctionType):
        raise Declined(f"it calls {getattr(function, '__qualname__', 'something')}, which is not a Python function")
    code, name = function.__code__, trace.name_of(function)
    bytecode.check(code)
    if any(isinstance(cell.cell_contents, FunctionType) for cell in function.__closure__ or ()):
        _keep_from_dynamo(trace)  # a decorator's wrapper, which may be put on a method anew
    trace.guard(f"{name}.__code__ is {trace.name_of(code)}", recheck=False)  # notebooks reload code in place
    _guard_defaults(trace, function)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(cell if variable == "__class__" else _wrap_cell(trace, cell, variable) for variable, cell in cells)

    def default(value: Any) -> Any:
        return value if type(value) in CONSTANT_TYPES else wrap(trace, value, trace.name_of(value), "a default value")

    defaults = tuple(map(default, function.__defaults__ or ()))
    copy = FunctionType(code, _Globals(trace, function), None, defaults, closure)
    copy.__kwdefaults__ = {key: default(value) for key, value in (function.__kwdefaults__ or {}).items()}
    formatted, knows_arguments = len(trace.formatted), not (trace.opaque_calls or trace.has_unknown_inputs)
    result = copy(*args, **kwargs)
    if len(trace.formatted) != formatted:
        raise Declined("it makes text that depends on a tensor")
    if (trace.opaque_calls or trace.has_unknown_inputs) and bytecode.tests_for_none(code, knows_arguments):
        raise Declined("it tests for None, and calls a module that has hooks or cannot be traced")
    return result


def _guard_defaults(trace: Trace, function: FunctionType) -> None:
    name = trace.name_of(function)
    if held := function.__defaults__:  # Dynamo cannot tell whether it is the same tuple
        source, compiling = f"{name}.__defaults__", trace.compiling()
        trace.guard(f"{_is_still(trace, source, held)} if {compiling} else {source} is {trace.name_of(held)}", False)
    for key, value in (function.__kwdefaults__ or {}).items():
        trace.guard(_is_still(trace, f"({name}.__kwdefaults__ or {{}}).get({key!r}, ...)", value), recheck=False)


def _is_still(trace: Trace, source: str, value: Any) -> str:
    kind = type(value)
    if value is None or kind is bool:
        return f"{source} is {value}"
    if kind in (tuple, list):
        items = (f" and {_is_still(trace, f'{source}[{index}]', each)}" for index, each in enumerate(value))
        return f"type({source}) is {kind.__name__} and len({source}) == {len(value)}{''.join(items)}"
    if kind not in CONSTANT_TYPES:
        return f"{source} is {trace.name_of(value)}"
    is_literal = kind in (int, str) or (kind is float and math.isfinite(value))
    written = repr(value) if is_literal else trace.name_of(value)
    test = "found != found" if kind is float and math.isnan(value) else f"found == {written}"
    return f"type(found := {source}) is {trace.name_of(kind)} and {test}"


def _wrap_cell(trace: Trace, cell: CellType, label: str) -> CellType:
    """The guard reads the cell through a closure of its own, since torch.compile cannot follow `cell_contents`."""
    value = cell.cell_contents
    read = FunctionType((lambda: value).__code__, globals(), closure=(cell,))
    if _code_proxy(trace, value) is None:
        trace.copied = label
    return CellType(_wrap_variable(trace, value, f"{trace.name_of(read)}()", label))
