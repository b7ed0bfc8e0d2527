"""Traces a module's forward, and what that does with modules: read their attributes, iterate over them, call them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx.immutable_collections import immutable_list
from torch.nn import functional
from torch.nn.modules import module as hooks

from . import bytecode, declarations
from .declarations import is_pytorchs
from .function_tracer import inline, wrap
from .object_tracer import TracedObject, has_own_method
from .proxies import ObjectProxy, variable_of
from .report import Declined
from .trace import AFTER_OPAQUE, TensorProxy, Trace

_SEQUENCES = (nn.Sequential.__getitem__, nn.ModuleList.__getitem__)
_CALLING = ("__call__", "_call_impl")
# `is_plain`, written out: a block asks it of each of its modules at each call.
_IS_PLAIN = (
    "({is_plain}({module}) if {compiling} else not ((own := {module}.__dict__)['_forward_hooks']"
    " or own['_forward_pre_hooks'] or own['_backward_hooks'] or own['_backward_pre_hooks'] or 'forward' in own"
    " or own.get('_compiled_call_impl') is not None))"
)


def trace_forward(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], undecorated: Any = None, **options: Any
) -> Trace:
    """If the result is `declined`, its guards say for which calls that holds."""
    trace = Trace(_wrap_object, module, **options)
    root = TracedModule(trace, module, "self")
    forward = partial(inline, trace, undecorated, ObjectProxy(root)) if undecorated else root.forward
    return _run(trace, lambda: forward, args, kwargs)


def trace_helper(helper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    """The same for a function that a forward calls, which takes the place of `self`."""
    trace = Trace(_wrap_object, helper, swaps=True)
    return _run(trace, lambda: wrap(trace, helper, "self"), args, kwargs)


def likely_arguments(signature: inspect.Signature, rank: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tensor for each required one."""
    required = [
        each
        for each in signature.parameters.values()
        if each.default is each.empty and each.kind is not each.VAR_KEYWORD
    ]
    tensor = torch.empty((2,) * rank, device="cpu")
    args = tuple(tensor for each in required if each.kind is not each.KEYWORD_ONLY)
    return args, {each.name: tensor for each in required if each.kind is each.KEYWORD_ONLY}


def _run(trace: Trace, find: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    trace.guard(f"len(args) == {len(args)} and " + (f"tuple(kwargs) == {tuple(kwargs)!r}" if kwargs else "not kwargs"))

    def call() -> Any:
        positional = [wrap(trace, value, f"args[{index}]") for index, value in enumerate(args)]
        named = {name: wrap(trace, value, f"kwargs[{name!r}]") for name, value in kwargs.items()}
        return find()(*positional, **named)

    return record_outcome(trace, call)


def record_outcome(trace: Trace, call: Callable[[], Any]) -> Trace:
    """Ends the trace with what the call returns, or with the reason why it cannot be traced."""
    try:
        result = call()
        if _holds(result, immutable_list):  # the graph would return a copy
            raise Declined("it returns a list that it did not make")
        trace.record("output", "output", result)
    except Declined as reason:
        trace.declined = str(reason)
    except Exception as error:  # if this is the model's own mistake, its real forward will raise it
        trace.declined = f"tracing raised {type(error).__name__}: {error}"
    return trace


def _wrap_object(trace: Trace, value: Any, source: str) -> ObjectProxy:
    traced, kind = (TracedModule, nn.Module) if isinstance(value, nn.Module) else (TracedObject, type(value))
    return ObjectProxy(traced(trace, value, trace.bind(source, kind), may_be_another=trace.opaque_calls > 0))


def is_plain(module: nn.Module) -> bool:
    """Whether calling it is just its class's forward."""
    if is_dynamo_compiling():  # which would inline a compiled call too
        has_forward_hooks = module._forward_hooks or module._forward_pre_hooks
        return not (
            has_forward_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or has_own_method(module, "forward")
        )
    own = module.__dict__  # a class with `__getattr__` has slow attributes
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return False
    return "forward" not in own and own.get("_compiled_call_impl") is None


def has_global_hooks() -> bool:
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def is_generated(method: Any) -> bool:
    """Whether `patch` made it. A mere flag would be copied onto a decorator's wrapper by `functools.wraps`."""
    return getattr(method, "generated", None) is method


def swaps_functions(kind: type[nn.Module]) -> bool:
    """Whether `patch` has put ops in place of the functions that this class's forward calls."""
    forward: Any = kind.forward
    return is_generated(forward) and forward.reach.swaps


def _is_leaf(module: nn.Module) -> bool:
    """A layer of PyTorch's or of ours, which touches nothing but its own tensors and its input."""
    kind = type(module)
    if module._modules or isinstance(module, nn.Identity | nn.Sequential):
        return False
    if (theirs := _replaced(kind) or kind).__module__.startswith("torch.nn.modules."):
        return all(is_pytorchs(getattr(*place)) for place in _code_of(theirs))
    return theirs is not kind


def _replaced(kind: type[nn.Module]) -> type[nn.Module] | None:
    """The class that it stands for, if it has the forward of a registered layer."""
    pairs = declarations.layers().items()
    return next((theirs for theirs, ours in pairs if kind.forward is ours.forward and issubclass(kind, ours)), None)


def _code_of(theirs: type[nn.Module]) -> list[tuple[Any, str]]:
    """Where a program can replace what a layer computes: its forward, and the functions of `F` that this names."""
    named = bytecode.dotted_names(theirs.forward.__code__) if is_pytorchs(theirs.forward) else ()
    functions = sorted(name[1] for name in named if name[0] == "F" and name[1:] and hasattr(functional, name[1]))
    return [(theirs, "forward"), *((functional, name) for name in functions)]


class TracedModule(TracedObject):
    target: nn.Module

    def passes_over(self, owner: type, name: str) -> bool:
        """A generated method stands for the one that it wraps, and a layer's for PyTorch's, whose calls are swapped."""
        return is_generated(vars(owner)[name]) or (self.trace.swaps and declarations.is_part_of_layer(owner))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method("forward")(*args, **kwargs)

    def value(self, name: str) -> Any:
        trace, module, variable = self.trace, self.target, self.variable
        kind = type(module)
        if kind.__getattr__ is not nn.Module.__getattr__ or kind.__getattribute__ is not object.__getattribute__:
            raise Declined(f"{kind.__name__} has its own attribute lookup")
        if name == "_modules":
            return self.children()
        if name == "training" and trace.opaque_calls:
            flag = trace.record("get_attr", f"{variable}.training")
            flag.node.meta["label"] = f"the mode {AFTER_OPAQUE}"
            return flag
        if name == "training":
            training = module.training if trace.assume_training is None else trace.assume_training
            return wrap(trace, training, f"{variable}.training")
        if name in vars(module) or hasattr(kind, name):
            return super().value(name)
        if name in module._modules:
            return self.child(name)
        if trace.opaque_calls and module._parameters.get(name) is not None:  # a hook may have moved it
            return wrap(trace, module._parameters[name], f"getattr({variable}, {name!r}, None)")
        for store in ("_parameters", "_buffers"):  # `Module.__getattr__` takes ten times as long
            if name in getattr(module, store) and not trace.opaque_calls:
                trace.guard(f"{name!r} not in {variable}.__dict__")
                return wrap(trace, getattr(module, store)[name], f"{variable}.{store}.get({name!r}, 0)")
        return super().value(name)

    def child(self, name: str) -> Any:
        if self.target._modules[name] is None:
            self.trace.guard(f"{name!r} in {self.variable}._modules")
        return wrap(self.trace, self.target._modules[name], f"{self.variable}._modules.get({name!r})")

    def children(self) -> Mapping[str, Any]:
        if self.trace.opaque_calls:
            raise Declined(f"it lists submodules {AFTER_OPAQUE}")
        self.trace.guard(f"tuple({self.variable}._modules) == {tuple(self.target._modules)!r}")
        return _Children(self)

    def item(self, key: Any) -> Any:
        if getattr(type(self.target), "__getitem__", None) not in _SEQUENCES:
            return self.method("__getitem__")(key)
        self.guard_class()
        return tuple(self.children().values())[key]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A leaf is one node. Anything else is traced through if it can be, and is otherwise an opaque call."""
        trace, kind = self.trace, type(self.target)
        plain = _IS_PLAIN.format(module=self.variable, is_plain=trace.name_of(is_plain), compiling=trace.compiling())
        if not (is_plain(self.target) or trace.assume_no_hooks):
            trace.guard(f"not {plain}", recheck=False)  # so that the module is traced again when its hooks are gone
            return self._record(args, kwargs, opaque="it has hooks, or a forward of its own")
        if trace.opaque_calls:
            return self._call_late(args, kwargs, plain)
        outer = trace.inlined_call, trace.owner, trace.swaps
        try:
            with trace.undone_on_error():
                if has_own_call(kind):
                    raise Declined("its class has its own __call__")
                if is_generated(kind.forward) and kind.forward.handles_logits:  # type: ignore[attr-defined]
                    raise Declined("it makes or watches logits")
                self.guard_class()
                trace.guard(plain)
                self._guard_call()
                trace.saved_calls += 1
                if _is_leaf(self.target):
                    self._guard_leaf()
                    if [*map(type, args)] == [TensorProxy] and not kwargs and self._drops_nothing():
                        return args[0]  # as PyTorch does, but only after several µs
                    value = self._record(args, kwargs)
                    value.node.meta["forward"] = kind.forward  # all that `Module.__call__` would do
                    return value
                trace.inlined_call = trace.inlined_call or object()
                trace.owner, trace.swaps = self.target, swaps_functions(kind)
                result = self.forward(*args, **kwargs)
                if trace.may_be_cut and trace.opaque_calls:
                    raise Declined("it calls a module that has hooks or cannot be traced")
                return result
        except Exception:
            trace.inlined_call, trace.owner, trace.swaps = outer
            self.guard_class(recheck=False)
            return self._record(args, kwargs, opaque="it runs code that cannot be traced")
        finally:
            trace.inlined_call, trace.owner, trace.swaps = outer

    def _call_late(self, args: tuple[Any, ...], kwargs: dict[str, Any], plain: str) -> Any:
        """An opaque call may have replaced this module or given it a hook, so it is called and not traced through."""
        trace, kind = self.trace, type(self.target)
        if not _is_leaf(self.target) or has_own_call(kind):
            self.guard_class(recheck=False)
            return self._record(args, kwargs, opaque=f"it runs {AFTER_OPAQUE}")
        trace.guard_fusion(f"type({self.variable}) is {trace.name_of(kind)}")
        trace.guard_fusion(plain)
        self._guard_call()
        self._guard_leaf()
        return self._record(args, kwargs)

    def _drops_nothing(self) -> bool:
        """Whether it is a dropout that returns its input. A schedule may change the rate, so no guard fixes that."""
        rate: Any = vars(self.target).get("p")
        if type(self.target) is not nn.Dropout or type(rate) not in (int, float) or not 0 <= rate <= 1:
            return False
        source = f"{self.variable}.p"
        if rate == 0:
            self.trace.guard(f"{source} == 0")
        elif self.value("training"):
            return False
        else:
            self.trace.guard(f"0 <= {source} <= 1")  # PyTorch refuses any other, in either mode
        return True

    def _guard_call(self) -> None:
        """The graph may do without `__call__`. Dynamo has its own idea of that, and cannot compare it."""
        name_of, kind = self.trace.name_of, type(self.target)
        tests = (f"{name_of(kind)}.{name} is {name_of(getattr(kind, name))}" for name in _CALLING)
        self.trace.guard(f"{self.trace.compiling()} or ({' and '.join(tests)})", recheck=False)

    def _guard_leaf(self) -> None:
        name_of, kind = self.trace.name_of, type(self.target)
        for owner, name in [(kind, "forward"), *_code_of(_replaced(kind) or kind)]:
            self.trace.guard(f"{name_of(owner)}.{name} is {name_of(getattr(owner, name))}", recheck=False)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], opaque: str | None = None) -> Any:
        if opaque and _holds((*args, *kwargs.values()), list | dict):
            raise Declined("it passes a list or a dict to a module that might change it")
        if opaque and self.trace.copied:
            raise Declined(f"it may read {self.trace.copied} {AFTER_OPAQUE}")
        if opaque:
            args, kwargs = tuple(map(self._passed, args)), {name: self._passed(each) for name, each in kwargs.items()}
        value = self.trace.record("call_module", self.variable, *args, **kwargs)
        value.node.meta.update(module=self.target, opaque=opaque)
        self.trace.opaque_calls += opaque is not None
        return value

    def _passed(self, value: Any) -> Any:
        """An object, such as a cache, goes to an opaque call as it is."""
        return self.trace.record("get_attr", variable_of(value)) if type(value) is ObjectProxy else value


class _Children(Mapping[str, Any]):
    """Each is looked up when a loop comes to it, since an earlier one's hook may replace it."""

    def __init__(self, parent: TracedModule) -> None:
        self.__parent = parent

    def __getitem__(self, name: str) -> Any:
        return self.__parent.child(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.__parent.target._modules)

    def __len__(self) -> int:
        return len(self.__parent.target._modules)


def has_own_call(kind: type[nn.Module]) -> bool:
    methods = ((getattr(kind, name), getattr(nn.Module, name)) for name in _CALLING)
    return not all(own is usual and is_pytorchs(own) for own, usual in methods)


def _holds(value: Any, kind: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()
    return isinstance(value, kind) or any(_holds(each, kind) for each in items)
