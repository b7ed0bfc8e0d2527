"""A trace of one forward: a torch.fx graph of its calls, and the conditions under which the graph is that forward."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import fx

from ..runtime.codegen import Call, Namespace, Source
from . import bytecode, metadata
from .report import Declined

CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
IN_PLACE_OPERATORS = tuple(
    getattr(operator, f"i{name}")
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
)
# None of these is ever None, which a proxy could not stand for.
_TENSOR_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "data", "T", "mT")
AFTER_OPAQUE = "after calling a module that has hooks or cannot be traced"
_MARK = "\0"


class Trace(fx.proxy.GraphAppendingTracer):
    """Unlike `torch.fx.Tracer`, this patches nothing global, so it may run while other threads use their modules.

    Guards, and the targets of `get_attr` and `call_module` nodes, are Python expressions over `self`, `args`, `kwargs`
    and the names in `namespace`. A call is *opaque* if it runs code that the trace has not seen.
    """

    def __init__(
        self,
        wrap_object: Callable[[Trace, Any, str], Any],
        root: Any,
        swaps: bool,
        assume_training: bool | None = None,
        assume_no_hooks: bool = False,
        namespace: Namespace | None = None,
    ) -> None:
        super().__init__(fx.Graph())
        self.wrap_object = wrap_object  # gives the proxy for a module or a config that an expression finds at run time
        self.owner, self.swaps = root, swaps  # whose forward is running, and whether ops stand in for its functions
        self.assume_training, self.assume_no_hooks = assume_training, assume_no_hooks
        self.guards: dict[str, None] = {}
        self.namespace = namespace or Namespace()
        self.name_of = self.namespace.name_of
        self.opaque_calls = 0
        self.has_unknown_inputs = False  # which may hold None where it sees a proxy, as an opaque call's result may
        self.may_be_cut = False  # so a child with an opaque call inside is opaque as a whole
        self.saved_calls = 0  # of `Module.__call__`, which the graph does without
        self.inlined_call: object = None  # identifies the call of a direct child that is being traced through
        self.declined: str | None = None
        self.sizes_hold = True  # no call so far can have reshaped an argument
        self.read_sizes = False  # of an argument, so that a call with others may take another path
        self.formatted: list[TensorProxy] = []  # put into text, which no assertion has taken as its message yet
        self.copied: str | None = None  # a list or a nonlocal that the forward has a copy of, which may grow stale
        self._known: list[fx.Node] = []
        self._variables: dict[tuple[str, int], str] = {}

    def guard(self, condition: str, recheck: bool = True) -> None:
        """Guards are tested on entry. An opaque call could break one later, so those after it are tested again."""
        self.guards[condition] = None
        if recheck and self.opaque_calls:
            self.graph.create_node("call_function", rechecked, (condition, "needed"))

    def guard_fusion(self, condition: str) -> None:
        """A guard that only the patterns need: if an opaque call breaks it, they run unfused."""
        self.guards[condition] = None
        if self.opaque_calls:
            self.graph.create_node("call_function", rechecked, (condition, "fusion"))

    def compiling(self) -> str:
        """A variable for `torch.compiler.is_compiling()`, which takes two of Python's frames each time."""
        self.guards[f"(compiling := {self.name_of(torch.compiler.is_compiling)}()) or True"] = None
        return "compiling"

    def bind(self, source: str, kind: type) -> str:
        """A variable for an object, which is looked up again after an opaque call."""
        variable = self._variables.setdefault((source, self.opaque_calls), f"held_{len(self._variables)}")
        self.guards[f"isinstance({variable} := {source}, {self.name_of(kind)})"] = None
        if self.opaque_calls:
            self.graph.create_node("call_function", rechecked, (f"{variable} = {source}", "binding"))
        return variable

    def record(self, kind: str, target: Any, /, *args: Any, **kwargs: Any) -> TensorProxy:
        node = self.graph.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs), name="value")
        node.meta.update(inlined_call=self.inlined_call, owner=self.owner, swaps=self.swaps)
        if self.sizes_hold and not self.opaque_calls and (found := metadata.infer(node, self.namespace)):
            node.meta["known"], self.read_sizes = found, True
        elif writes_in_place(node) and target not in IN_PLACE_OPERATORS:
            self.sizes_hold = False  # as after `x.unsqueeze_(0)`
        return TensorProxy(node, self)

    def record_tensor(self, tensor: torch.Tensor, source: str) -> TensorProxy:
        """An argument, a parameter or any other tensor that exists before the call."""
        variable = self.bind(source, torch.Tensor)
        proxy = self.record("get_attr", variable)
        proxy.node.meta["known"] = metadata.Known(variable, tensor)
        self._known.append(proxy.node)
        return proxy

    def release_tensors(self) -> None:
        """A graph is full of cycles, and would keep a call's activations until Python next collects those."""
        while self._known:
            del self._known.pop().meta["known"]

    def record_assertion(self, condition: Any, message: str) -> None:
        """`torch._assert`. Its message may hold proxies, since nothing depends on it until the assertion fails."""
        parts: list[Any] = message.split(_MARK)
        places = [int(place) for place in parts[1::2]]
        parts[1::2] = [self.formatted[place] for place in places]
        del self.formatted[len(self.formatted) - len(set(places)) :]
        self.record("call_function", check, condition, *parts)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> TensorProxy:
        return self.record(kind, target, *args, **kwargs)

    def create_arg(self, a: Any) -> Any:
        if type(a) is TensorProxy:
            return a.node
        if type(a) in CONSTANT_TYPES or a is Ellipsis:
            return a
        if type(a) in (tuple, list, fx.immutable_collections.immutable_list):
            return (tuple if type(a) is tuple else list)(map(self.create_arg, a))
        if type(a) is dict and all(type(key) in CONSTANT_TYPES for key in a):
            return {key: self.create_arg(value) for key, value in a.items()}
        if type(a) is slice:
            return slice(*self.create_arg((a.start, a.stop, a.step)))
        raise Declined("it passes on or returns an object that is neither a tensor nor a plain value")

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        nodes, guards, opaque_calls = len(self.graph.nodes), len(self.guards), self.opaque_calls
        formatted, copied = len(self.formatted), self.copied
        try:
            yield
        except Exception:
            while len(self.graph.nodes) > nodes:
                self.graph.erase_node(next(iter(reversed(self.graph.nodes))))
            while len(self.guards) > guards:
                self.guards.popitem()
            self.opaque_calls, self.copied = opaque_calls, copied
            del self.formatted[formatted:]
            raise


def rechecked(source: str, kind: str) -> None:
    """The target of a node that tests a guard again, or binds a variable again."""


def writes_in_place(node: fx.Node) -> bool:
    """For a call of a function or a method."""
    if node.op not in ("call_function", "call_method") or node.target is rechecked or metadata.known(node):
        return False
    if node.target in (*IN_PLACE_OPERATORS, operator.setitem) or "out" in node.kwargs:
        return True
    if inspect.isfunction(node.target):
        positional = dict(zip(node.target.__code__.co_varnames, node.args, strict=False))
        if {**positional, **node.kwargs}.get("inplace"):
            return True
    return str(getattr(node.target, "__name__", node.target)).endswith("_")


def check(condition: Any, *message: Any) -> None:
    if type(condition) is not bool or not condition:
        torch._assert(condition, "".join([f"{part}" for part in message]))


def unpack(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


class TensorProxy(fx.Proxy):
    """A proxy that keeps what `fx.Proxy` loses: in-place operators, and the moment at which an attribute is read."""

    tracer: Trace

    def __getattr__(self, name: str) -> Any:
        if name in _TENSOR_ATTRIBUTES:
            return self.tracer.record("call_function", getattr, self, name)
        if not name.startswith("__") and callable(getattr(torch.Tensor, name, None)):
            return partial(self.tracer.record, "call_method", name, self)
        raise Declined(f"it reads .{name} of a computed value")

    def __iter__(self) -> Iterator[TensorProxy]:
        count = bytecode.unpacked_count(sys._getframe(1))
        if count is None or metadata.known(self.node):
            count, items = self.decide(len), self
        else:
            items = self.tracer.record("call_function", unpack, self, count)
        return iter([self.tracer.record("call_function", operator.getitem, items, index) for index in range(count)])

    def decide(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's real result for this value, under a guard."""
        trace = self.tracer
        found = self.node.meta["known"] if function is isinstance else metadata.known(self.node) or self._refuse()
        result = function(found.example, *arguments)
        test = trace.namespace.write(Call(function, [Source(found.source), *arguments]))
        trace.guard(test if result is True else f"not {test}" if result is False else f"{test} == {result}", False)
        return result

    def __bool__(self) -> bool:
        return self.decide(bool)

    def __len__(self) -> int:
        return self.decide(len)

    def __index__(self) -> int:
        return self.decide(operator.index)

    def __format__(self, style: str) -> str:
        if style:
            self._refuse()
        self.tracer.formatted.append(self)
        return f"{_MARK}{len(self.tracer.formatted) - 1}{_MARK}"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Declined(f"its control flow depends on {self.node.meta.get('label', 'a tensor')}")

    __int__ = __float__ = __hash__ = __contains__ = __call__ = __repr__ = _refuse


def _recording(function: Callable[..., Any]) -> Callable[..., TensorProxy]:
    return lambda self, *operands: self.tracer.record("call_function", function, self, *operands)


for _function in (*IN_PLACE_OPERATORS, operator.setitem):
    setattr(TensorProxy, f"__{_function.__name__}__", _recording(_function))
