"""Logits that see what a model does with them, so that `F.cross_entropy` can get at what they were made from.

`Watched` logits are real, and become plain tensors again when the model's call ends. `Deferred` ones have no memory
until something other than the loss reads them. They stand for a float32 copy of watched logits, or for the head's
product itself. Either has its place in autograd's graph, so any other use gives what it would have given.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.torch_private import without_function_modes
from ..runtime.watching import is_checkpointed
from .loss import CROSS_ENTROPY, Contents, Source, Step, logits_of, loss_from

_aten = torch.ops.aten
# These may leave the values unread.
_ARRANGING = (
    "__get__", "__getitem__", "__len__", "contiguous", "dim", "flatten", "float", "is_contiguous", "is_floating_point",
    "numel", "reshape", "size", "stride", "to", "view",
)  # fmt: skip
# These read a tensor's memory without an operator.
_READING = (
    "__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__", "data_ptr", "numpy",
    "share_memory_", "storage", "tolist", "untyped_storage",
)  # fmt: skip
_ASKING_FOR_GRADIENT = ("backward", "grad", "register_hook", "retain_grad")


@dataclass
class Habit:
    """What a model has done with its logits, in calls with the same kinds of arguments."""

    trains_on_loss: bool = False  # if not, gradients that are computed with it would be wasted
    reads_logits: bool = False
    returns_copy: bool = False

    @property
    def needs_only_loss(self) -> bool:
        return self.trains_on_loss and not self.reads_logits

    def note_gradient(self, gradient: Tensor | None) -> None:
        self.trains_on_loss = True


@dataclass
class Call:
    """One call of a model."""

    habit: Habit
    may_defer: bool
    is_over: bool = False
    has_unwatched_view: bool = False  # through which the logits could change unseen
    watched: list[weakref.ref[Tensor]] = field(default_factory=list)
    copied: list[weakref.ref[Source]] = field(default_factory=list)  # the watched that have deferred copies

    def watch(self, tensor: Any) -> Tensor:
        tensor.__class__, tensor._autotune_call = Watched, self
        self.watched.append(weakref.ref(tensor))
        return tensor

    def make_copies(self) -> bool:
        """Before their originals can change. Whether there were any."""
        alive = [source for each in self.copied if (source := each()) is not None]
        for source in alive:
            source.compute()
        return bool(alive)

    def note_unwatched_view(self) -> None:
        self.has_unwatched_view = self.habit.reads_logits = True
        self.make_copies()

    def end(self) -> None:
        self.is_over = True
        for tensor in (each() for each in self.watched):
            if type(tensor) is Watched:
                del tensor._autotune_call
                tensor.__class__ = Tensor  # type: ignore[assignment]


class Watched(Tensor):
    _autotune_call: Call

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each not in (Tensor, torch.nn.Parameter, cls) for each in types):
            return _call_on_plain(func, args, kwargs)
        with without_function_modes():
            own = None if torch.compiler.is_compiling() else next(_instances(Watched, (args, kwargs)), None)
            if own is None:
                return func(*args, **kwargs)
            call = own._autotune_call
            if func is CROSS_ENTROPY and args[0] is own:
                source = Source(call, (own.as_subclass(Tensor),))
                if (loss := loss_from(source, (), args, kwargs)) is not None:
                    return loss
            if _is_widening(func, args, kwargs) and not (call.habit.returns_copy or call.has_unwatched_view):
                return _Copy.apply(own, Source(call, (own.as_subclass(Tensor),)))
            if (name := getattr(func, "__name__", "")) not in _ARRANGING:
                call.habit.reads_logits = True
                call.make_copies()
            result = func(*args, **kwargs)
            is_like = type(result) is Tensor and result.dtype == own.dtype and result.shape[-1:] == own.shape[-1:]
            if is_like and name != "__get__":  # a view; or the logits scaled or capped, as some models have them
                return call.watch(result)
            plain = (each for each in _instances(Tensor, result) if type(each) is not Watched)
            if any(torch_private.is_alias_of(each, own) for each in plain):
                call.note_unwatched_view()
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)


def _call_on_plain(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Beside another subclass, which knows nothing of ours."""
    return func(*_mapped(_plain, args), **_mapped(_plain, kwargs))


def _plain(value: Any) -> Any:
    if type(value) is Watched:
        value._autotune_call.note_unwatched_view()
    elif type(value) is Deferred:
        value.source.use()
    else:
        return value
    with without_function_modes():
        return value.view(value.shape)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {name: _mapped(function, each) for name, each in value.items()}
    return type(value)(_mapped(function, each) for each in value) if type(value) in (tuple, list) else function(value)


def _instances(kind: type, value: Any) -> Any:
    if isinstance(value, kind):
        yield value
    elif type(value) in (tuple, list, dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _instances(kind, each)


def _is_widening(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    rest = [*args[1:], *kwargs.values()]
    is_cast = (func is Tensor.float and not rest) or (func is Tensor.to and len(rest) == 1 and rest[0] is torch.float32)
    is_narrow = is_cast and type(args[0]) is Watched and args[0].dtype != torch.float32
    return is_narrow and args[0].is_contiguous() and not is_checkpointed()


class Deferred(Tensor):
    like: Tensor  # on the meta device
    source: Source
    steps: tuple[Step, ...]  # from the rows of the source to these
    contents: Contents

    @staticmethod
    def make(like: Tensor, source: Source, steps: tuple[Step, ...], compute: Callable[[], Tensor]) -> Deferred:
        made = torch_private.make_wrapper(
            Deferred,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=source.tensors[0].device,
        )
        torch_private.refuse_data_pointer(made)
        made.like, made.source, made.steps, made.contents = like, source, steps, Contents(compute)
        source.family.append(weakref.ref(made.contents))
        return made

    def read(self) -> Tensor:
        self.source.use()
        self.source.compute()
        return self.contents.get()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if any(each not in (Tensor, torch.nn.Parameter, cls) for each in types):
            return _call_on_plain(func, args, kwargs)
        with without_function_modes():
            own = args[0] if args and type(args[0]) is Deferred else None
            if own is not None and func is CROSS_ENTROPY and _is_as_made(own):
                if (loss := loss_from(own.source, own.steps, args, kwargs)) is not None:
                    return loss
            elif own is not None and name in _READING:
                return func(own.read().detach().requires_grad_(own.requires_grad), *args[1:], **kwargs)
            elif name in _ASKING_FOR_GRADIENT:
                for each in _instances(Deferred, (args, kwargs)):
                    each.source.use()
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__torch_function__(Tensor.__reduce_ex__, (), (self, protocol))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, own = kwargs or {}, args[0] if args else None
        if type(own) is Deferred and (derived := _derived(func, own, args[1:], kwargs)) is not None:
            return derived
        result = func(*_mapped(_read, args), **_mapped(_read, kwargs))
        if torch.Tag.inplace_view in func.tags and type(own) is Deferred:  # as `unsqueeze_`, which changes the sizes
            with torch_private.without_dispatch():
                func(*args, **kwargs)
        return result


def _read(value: Any) -> Any:
    return value.read() if type(value) is Deferred else value


def _is_as_made(logits: Deferred) -> bool:
    """Whether the source still gives their values, and their gradient."""
    source = logits.source
    is_recorded = any(each.requires_grad for each in source.tensors)
    return not (source.used.is_set() or source.call.is_over) and logits.requires_grad == is_recorded


def _derived(func: Any, logits: Deferred, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred | None:
    """If the operator only arranges whole rows, or widens them."""
    step: Step
    if logits.source.used.is_set() or torch.is_inference_mode_enabled():
        return None
    if func is _aten.view.default or func is _aten._unsafe_view.default:
        step = lambda rows: rows.reshape(*like.shape[:-1], rows.shape[-1])  # noqa: E731
    elif func is _aten.slice.Tensor or func is _aten.select.int:
        is_last = args and args[0] in (-1, logits.ndim - 1)
        if not args or (is_last and (func is _aten.select.int or tuple(args[3:]) not in ((), (1,)))):
            return None
        step = (lambda rows: rows) if is_last else (lambda rows: func(rows, *args))
    elif func in (_aten.clone.default, _aten.alias.default) or (
        func is _aten._to_copy.default and kwargs == {"dtype": torch.float32}
    ):
        step = lambda rows: rows  # noqa: E731
    else:
        return None
    like = func(logits.like, *args, **kwargs)
    if like.shape[-1:] != logits.shape[-1:]:
        return None
    contents = logits.contents
    return Deferred.make(like, logits.source, (*logits.steps, step), lambda: func(contents.get(), *args, **kwargs))


class _Copy(torch.autograd.Function):
    """`logits.float()`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, source: Source) -> Tensor:
        ctx.set_materialize_grads(False)
        like = torch.empty(logits.shape, dtype=torch.float32, device="meta")
        source.call.copied.append(weakref.ref(source))
        return Deferred.make(like, source, (), source.tensors[0].float)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None  # autograd casts it


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Source, input: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight)
        like = torch.empty((*input.shape[:-1], len(weight)), dtype=input.dtype, device="meta")
        return Deferred.make(like, source, (), partial(logits_of, input, weight, *bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients_of_product(ctx, gradient)


def gradients_of_product(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    """For a function of one other value, and then the head's input, its weight and any bias. It has saved two."""
    found: list[Tensor | None] = [None] * len(needs := ctx.needs_input_grad)
    if gradient is not None:
        input, weight = (each.to(gradient.dtype) for each in ctx.saved_tensors)
        rows = gradient.reshape(-1, gradient.shape[-1])
        found[1] = gradient @ weight if needs[1] else None
        found[2] = rows.t() @ input.reshape(len(rows), -1) if needs[2] else None
        found[3:] = [rows.sum(0) for _ in needs[3:]]
    return tuple(found)


def deferred_product(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Of copies, since the logits may be read after the optimizer's step."""
    tensors = tuple(each.to(dtype, copy=True) for each in (input, weight, bias) if each is not None)
    return _Product.apply(Source(call, tensors), *tensors)
