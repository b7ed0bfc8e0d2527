"""Traces a module's forward, and what that does with modules: read their attributes, iterate over them, call them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from . import declarations
from .function_tracer import inline, wrap
from .proxies import FunctionProxy, ModuleProxy
from .report import Declined
from .trace import AFTER_OPAQUE, Trace

_MISSING = object()
_SEQUENCES = (nn.Sequential.__getitem__, nn.ModuleList.__getitem__)


def trace_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], **assumptions: Any) -> Trace:
    """If the result is `declined`, its guards say for which calls that holds."""
    trace = Trace(_wrap_module, **assumptions)
    trace.guard(f"len(args) == {len(args)} and tuple(kwargs) == {tuple(kwargs)!r}")
    try:
        positional = [wrap(trace, value, f"args[{index}]") for index, value in enumerate(args)]
        named = {name: wrap(trace, value, f"kwargs[{name!r}]") for name, value in kwargs.items()}
        trace.record("output", "output", TracedModule(trace, module, "self").forward(*positional, **named))
    except Declined as reason:
        trace.declined = str(reason)
    except Exception as error:  # if this is the model's own mistake, its real forward will raise it
        trace.declined = f"tracing raised {type(error).__name__}: {error}"
    return trace


def _wrap_module(trace: Trace, module: nn.Module, source: str) -> ModuleProxy:
    return ModuleProxy(TracedModule(trace, module, trace.bind(source), may_be_another=trace.opaque_calls > 0))


def is_plain(module: nn.Module) -> bool:
    """Whether calling it is just its class's forward."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
    )


def is_fused(forward: Any) -> bool:
    """A mere flag would be copied onto a decorator's wrapper by `functools.wraps`."""
    return getattr(forward, "fused", None) is forward


def _is_leaf(module: nn.Module) -> bool:
    """A layer of PyTorch's or of ours, which touches nothing but its own tensors and its input."""
    kind = type(module)
    if module._modules or isinstance(module, nn.Identity | nn.Sequential):
        return False
    built_in = all(each.__module__.startswith("torch.nn.modules.") for each in (kind, kind.forward))
    return built_in or any(kind.forward is ours.forward for ours in declarations.layers().values())


@dataclass
class TracedModule:
    """A real module, and the variable that holds it at run time."""

    trace: Trace
    module: nn.Module
    variable: str
    may_be_another: bool = False  # an opaque call came before it was looked up

    def guard_class(self, recheck: bool = True) -> None:
        if recheck and self.may_be_another:
            raise Declined(f"it looks into a submodule {AFTER_OPAQUE}")
        self.trace.guard(f"type({self.variable}) is {self.trace.name_of(type(self.module))}", recheck)

    def method(self, name: str, after: type | None = None) -> Callable[..., Any]:
        """`after` is the first argument of `super`. A fused forward is passed over for the one that it wraps."""
        self.guard_class()
        classes = type(self.module).__mro__
        if after:  # by identity: a fused class equals its base
            classes = classes[[each is after for each in classes].index(True) + 1 :]
        for owner in classes:
            if name in vars(owner) and not is_fused(vars(owner)[name]):
                for each in (classes[0], owner):
                    if hasattr(each, name):
                        found = self.trace.name_of(getattr(each, name))
                        self.trace.guard(f"{self.trace.name_of(each)}.{name} is {found}", recheck=False)
                bound = () if isinstance(vars(owner)[name], staticmethod) else (ModuleProxy(self),)
                return FunctionProxy(inline, self.trace, getattr(owner, name), *bound)
        raise TypeError(f"{type(self.module).__name__} has no {name}")

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method("forward")(*args, **kwargs)

    def attribute(self, name: str) -> Any:
        trace, module, variable = self.trace, self.module, self.variable
        kind = type(module)
        self.guard_class()
        if kind.__getattr__ is not nn.Module.__getattr__ or kind.__getattribute__ is not object.__getattribute__:
            raise Declined(f"{kind.__name__} has its own attribute lookup")
        declared = inspect.getattr_static(kind, name, None)
        if isinstance(declared, property) and isinstance(declared.fget, FunctionType):
            return inline(trace, declared.fget, ModuleProxy(self))
        if isinstance(declared, FunctionType | staticmethod) and name not in vars(module):
            trace.guard(f"{name!r} not in {variable}.__dict__")
            return self.method(name)
        if hasattr(declared, "__get__") and name not in vars(module):
            raise Declined(f"it uses the descriptor {name}")
        if name == "_modules":
            return self.children()
        if name == "training" and trace.opaque_calls:
            flag = trace.record("get_attr", f"{variable}.training")
            flag.node.meta["label"] = f"the mode {AFTER_OPAQUE}"
            return flag
        if name == "training":
            training = module.training if trace.assume_training is None else trace.assume_training
            return wrap(trace, training, f"{variable}.training")
        if name in module._modules and name not in vars(module) and not hasattr(kind, name):
            return self.child(name)
        value = getattr(module, name, _MISSING)
        source = f"getattr({variable}, {name!r}, {trace.name_of(_MISSING)})"
        if value is _MISSING and not trace.opaque_calls:
            trace.guard(f"not hasattr({variable}, {name!r})")
            raise AttributeError(f"{kind.__name__} has no attribute {name!r}")
        if isinstance(value, Tensor):
            trace.modules_read.add(module)
        if trace.opaque_calls and module._parameters.get(name) is None:
            raise Declined(f"it reads the attribute {name} {AFTER_OPAQUE}")
        return wrap(trace, value, source, f"the attribute {name}")

    def child(self, name: str) -> Any:
        if self.module._modules[name] is None:
            self.trace.guard(f"{name!r} in {self.variable}._modules")
        return wrap(self.trace, self.module._modules[name], f"{self.variable}._modules.get({name!r})")

    def children(self) -> Mapping[str, Any]:
        if self.trace.opaque_calls:
            raise Declined(f"it lists submodules {AFTER_OPAQUE}")
        self.trace.guard(f"tuple({self.variable}._modules) == {tuple(self.module._modules)!r}")
        return _Children(self)

    def item(self, key: Any) -> Any:
        if getattr(type(self.module), "__getitem__", None) not in _SEQUENCES:
            return self.method("__getitem__")(key)
        self.guard_class()
        return tuple(self.children().values())[key]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A leaf is one node. Anything else is traced through if it can be, and is otherwise an opaque call."""
        trace, kind = self.trace, type(self.module)
        plain = f"{trace.name_of(is_plain)}({self.variable})"
        if not (is_plain(self.module) or trace.assume_no_hooks):
            trace.guard(f"not {plain}", recheck=False)  # so that the module is traced again when its hooks are gone
            return self._record(args, kwargs, opaque="it has hooks, or a forward of its own")
        if trace.opaque_calls:
            return self._call_late(args, kwargs, plain)
        outer = trace.inlined_call
        try:
            with trace.undone_on_error():
                if _has_own_call(kind):
                    raise Declined("its class has its own __call__")
                self.guard_class()
                trace.guard(plain)
                if _is_leaf(self.module):
                    trace.guard(f"{trace.name_of(kind)}.forward is {trace.name_of(kind.forward)}", recheck=False)
                    return self._record(args, kwargs)
                trace.inlined_call = outer or object()
                return self.forward(*args, **kwargs)
        except Exception:
            trace.inlined_call = outer
            self.guard_class(recheck=False)
            return self._record(args, kwargs, opaque="it runs code that cannot be traced")
        finally:
            trace.inlined_call = outer

    def _call_late(self, args: tuple[Any, ...], kwargs: dict[str, Any], plain: str) -> Any:
        """An opaque call may have replaced this module or given it a hook, so it is called and not traced through."""
        trace, kind = self.trace, type(self.module)
        if not _is_leaf(self.module) or _has_own_call(kind):
            self.guard_class(recheck=False)
            return self._record(args, kwargs, opaque=f"it runs {AFTER_OPAQUE}")
        trace.guard_fusion(f"type({self.variable}) is {trace.name_of(kind)}")
        trace.guard_fusion(plain)
        trace.guard(f"{trace.name_of(kind)}.forward is {trace.name_of(kind.forward)}", recheck=False)
        return self._record(args, kwargs)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], opaque: str | None = None) -> Any:
        if opaque and _holds_mutable((args, tuple(kwargs.values()))):
            raise Declined("it passes a list or a dict to a module that might change it")
        value = self.trace.record("call_module", self.variable, *args, **kwargs)
        value.node.meta.update(module=self.module, opaque=opaque)
        self.trace.opaque_calls += opaque is not None
        return value


class _Children(Mapping[str, Any]):
    """Each is looked up when a loop comes to it, since an earlier one's hook may replace it."""

    def __init__(self, parent: TracedModule) -> None:
        self.__parent = parent

    def __getitem__(self, name: str) -> Any:
        return self.__parent.child(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.__parent.module._modules)

    def __len__(self) -> int:
        return len(self.__parent.module._modules)


def _has_own_call(kind: type[nn.Module]) -> bool:
    return kind.__call__ is not nn.Module._wrapped_call_impl or kind._call_impl is not nn.Module._call_impl


def _holds_mutable(value: Any) -> bool:
    return isinstance(value, list | dict) or (type(value) is tuple and any(map(_holds_mutable, value)))
