"""Finds a language model's head, and lets its loss be computed without a float32 copy of the logits, or without them.

Between the head and the loss lies code that cannot be traced. So for the length of the model's call, the head's result
is one of the tensors of logits.py, which see what is done with them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..core import torch_private
from ..definition.modes import MODES
from ..runtime.watching import is_checkpointed, is_watched
from . import compiled_loss, declarations, logits
from .classes import derive
from .functions import is_library_code
from .metaclass import disguised
from .module_tracer import is_generated, is_plain

FEWEST_WORDS = 4096
FEWEST_LOGITS = 2**22  # with fewer, watching them would take the host longer than their copy takes the device
FEWEST_DEFERRED_ROWS = 4096  # with fewer, a chunk and its gradient save too little to pay for the copies

_call: ContextVar[_ModelCall | None] = ContextVar("call", default=None)
_habits: WeakKeyDictionary[nn.Module, dict[Hashable, logits.Habit]] = WeakKeyDictionary()


def mark_head(model: nn.Module) -> list[nn.Module]:
    """A head is the last swapped `Linear` that scores each row of the largest `Embedding`.

    Gives the modules that have both and a forward of their own, which is where the loss is looked for.
    """
    names = {module: name for name, module in model.named_modules()}
    table = max((each for each in names if isinstance(each, nn.Embedding)), key=_words, default=None)
    if table is None or _words(table) < FEWEST_WORDS or not torch_private.can_defer:
        return []
    ours: Any = declarations.layers()[nn.Linear]
    head = next(
        (each for each in reversed(names) if isinstance(each, ours) and each.out_features == _words(table)), None
    )
    if head is None or not (type(head) is ours or is_head(head)):
        return []
    holders = [each for each in names if not is_library_code(type(each).forward) and {head, table} <= {*each.modules()}]
    if holders:
        head.__class__ = _head_class(ours, id(ours))
    return holders


def _words(table: Any) -> int:
    return table.num_embeddings


def is_head(module: nn.Module) -> bool:
    return (
        is_generated(type(module).forward)
        and isinstance(module, nn.Linear)
        and not hasattr(type(module).forward, "reach")
    )


@cache
def _head_class(layer: Any, identity: int) -> type[nn.Module]:
    """All replacements of `Linear` are equal, so the cache needs its `identity`."""
    compiling, score, score_in_graph = is_compiling, _score, _score_in_graph  # the forward gets other globals

    def template(self: nn.Module, input: Tensor) -> Tensor:
        return (score_in_graph if compiling() else score)(self, layer, input)

    forward = disguised(template, layer.forward)
    forward.generated, forward.handles_logits = forward, True
    return derive(layer, (_new_head, (layer,)), forward=forward)


def _new_head(layer: Any) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_head_class(layer, id(layer)))


def watching(dispatcher: Callable[..., Any], may_defer: bool) -> Callable[..., Any]:
    """The forward of the module that holds a head."""
    compiling, run = is_compiling, _run_watched  # it gets other globals

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return dispatcher(self, *args, **kwargs) if compiling() else run(dispatcher, may_defer, self, args, kwargs)

    return forward


@dataclass(slots=True)
class _ModelCall:
    """Its logits are watched only once they turn out to be large, which spares each step of decoding."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    may_defer: bool
    watched: logits.Call | None = None

    def watch(self) -> logits.Call:
        if self.watched is None:
            given = (name for name, value in (*enumerate(self.args), *self.kwargs.items()) if value is not None)
            habit = _habits.setdefault(self.model, {}).setdefault((torch.is_grad_enabled(), *given), logits.Habit())
            self.watched = logits.Call(habit, self.may_defer)
        return self.watched


def _run_watched(
    forward: Callable[..., Any], may_defer: bool, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if _call.get() or torch_private.dynamo_callback() or is_watched(False):
        return forward(model, *args, **kwargs)
    token = _call.set(call := _ModelCall(model, args, kwargs, may_defer))
    try:
        result = forward(model, *args, **kwargs)
        if call.watched:
            call.watched.habit.returns_copy |= call.watched.make_copies()
        return result
    finally:
        _call.reset(token)
        if call.watched:
            call.watched.end()


def _score(head: Any, layer: type[nn.Module], input: Tensor) -> Tensor:
    outer = _call.get()
    is_large = outer and type(input) is Tensor and input.numel() * head.out_features >= FEWEST_LOGITS * head.in_features
    if not (outer and is_large and _is_ordinary(input)) or is_checkpointed():
        return layer.forward(head, input)
    call = outer.watch()
    if call.may_defer and call.habit.needs_only_loss and (dtype := _deferred_dtype(head, input)):
        return logits.deferred_product(call, input, head.weight, head.bias, dtype)
    result = layer.forward(head, input)
    return call.watch(result) if _is_ordinary(result) else result


def _score_in_graph(head: Any, layer: Any, input: Tensor) -> Tensor:
    result = layer.forward(head, input)
    if is_dynamo_compiling() and torch_private.can_ask_dynamo and result.requires_grad and not is_watched(False):
        is_own = "weight" in head._parameters and "bias" in head._parameters  # reading them computes nothing
        if is_own and not (layer.is_monkeypatched() or torch_private.is_func_transforming()):
            compiled_loss.note_head(result, input, head.weight, *(() if head.bias is None else (head.bias,)))
    return result


def _is_ordinary(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and (value.is_cuda or value.is_cpu)
        and value.layout == torch.strided
        and not (value.is_nested or is_watched(False) or torch_private.dynamo_callback())
        and not (torch_private.is_func_transforming() or torch_private.dual._current_level >= 0)
    )


def _deferred_dtype(head: Any, input: Tensor) -> torch.dtype | None:
    """That of the logits, if they are to be left uncomputed."""
    tensors, kind = [each for each in (input, head.weight, head.bias) if each is not None], input.device.type
    is_cast = torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if is_cast else input.dtype
    is_worth_it = (
        input.numel() >= max(FEWEST_DEFERRED_ROWS, 2 * head.in_features) * head.in_features  # the weight is copied
        and torch.is_grad_enabled()
        and any(each.requires_grad for each in tensors)
        and dtype != torch.float16  # its gradients need the loss's scale, and so the product a second time
    )
    is_plain_product = (
        all(_is_ordinary(each) and each.device == input.device and (is_cast or each.dtype == dtype) for each in tensors)
        and input.shape[-1] == head.in_features
        and is_plain(head)
        and not head.is_monkeypatched()
    )
    # These need each call to go as the last one did, or to leave the same memory filled.
    must_repeat = (
        MODES["deterministic"].read()
        or torch_private.saved_tensor_hooks(False)
        or (input.is_cuda and torch.cuda.is_current_stream_capturing())
    )
    return dtype if is_worth_it and is_plain_product and not must_repeat else None
