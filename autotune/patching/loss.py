"""Computes a language model's loss from what its logits were made of. logits.py finds the calls."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from ..core.torch_private import is_alias_of, without_autocast
from ..runtime.watching import is_checkpointed
from . import declarations
from .calls import attempt

if TYPE_CHECKING:
    from .logits import Call

Step = Callable[[Tensor], Tensor]
"""Arranges whole rows, whatever their length."""

CROSS_ENTROPY = functional.cross_entropy
_SIGNATURE = inspect.signature(CROSS_ENTROPY)


@dataclass(eq=False)
class Source:
    """Real logits; or a head's input, its weight, and any bias."""

    call: Call
    tensors: tuple[Tensor, ...]
    family: list[weakref.ref[Contents]] = field(default_factory=list)  # of the deferred tensors that come from it
    # Set by anything but the loss. The loss's gradient holds this flag alone, so as not to keep the tensors.
    used: threading.Event = field(default_factory=threading.Event)

    def use(self) -> None:
        self.used.set()
        self.call.habit.reads_logits = True

    def compute(self) -> None:
        """All at once, since a reader may change some values before it reads a copy of them."""
        self.used.set()
        for contents in (each() for each in self.family):
            if contents is not None:
                contents.get()


def logits_of(first: Tensor, *weights: Tensor) -> Tensor:
    return functional.linear(first, *weights) if weights else first


class Contents:
    """Computed once, and apart from autograd."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute: Callable[[], Tensor] | None = compute

    def get(self) -> Tensor:
        if self._compute is not None:
            with torch.inference_mode(False), torch.no_grad(), without_autocast():
                self._tensor, self._compute = self._compute(), None
        return self._tensor


def options_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]] | None:
    """The input, the target and the other arguments of `F.cross_entropy`. None if it has deprecated ones."""
    options = _SIGNATURE.bind(*args, **kwargs).arguments
    if [options.pop(name, None) for name in ("size_average", "reduce")] != [None, None]:
        return None
    return options.pop("input"), options.pop("target"), options


def loss_from(source: Source, steps: Sequence[Step], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """`F.cross_entropy`, from what its input was made of. None for a form that is left to PyTorch."""
    if is_checkpointed():  # its second pass may come after the model's call, and must save the same tensors
        return None
    if (found := options_of(args, kwargs)) is None:
        return None
    (logits, target, options), weight = found, found[2].get("weight")
    if (
        type(target) is not Tensor
        or target.dtype != torch.int64
        or logits.ndim != 2
        or target.shape != logits.shape[:1]
    ):
        return None
    is_cast = torch.is_autocast_enabled(logits.device.type)
    if weight is not None and (type(weight) is not Tensor or weight.requires_grad or weight.dtype != logits.dtype):
        return None
    (rows, *weights), ops = source.tensors, declarations.loss()
    for step in steps:
        rows = step(rows)
    given = {**options, "out_dtype": torch.float32 if is_cast else logits.dtype}
    if weights:
        loss = attempt(ops.of_product, rows, weights[0], target, linear_bias=(*weights, None)[1], **given)
    else:
        if torch.is_grad_enabled() and rows.requires_grad and is_alias_of(rows, source.tensors[0]):
            rows = rows.clone()  # the op saves them and PyTorch's loss does not, so the caller may overwrite them
        loss = attempt(ops.of_logits, rows, target, **given)
    if loss is None or not loss.requires_grad:
        return loss
    loss.register_hook(source.call.habit.note_gradient)
    if not source.family:  # nothing is deferred
        return loss
    return _EitherWay.apply(loss, logits, source.used, options, target, rows, *weights)


class _EitherWay(torch.autograd.Function):
    """The gradient goes around the logits, unless by then someone has used them, and so may want to see it."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: Tensor, used: threading.Event, options: Any, *tensors: Tensor
    ) -> Tensor:
        ctx.used, ctx.options = used, options
        ctx.save_for_backward(*tensors)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rest = [None] * (len(ctx.needs_input_grad) - 2)
        if not ctx.used.is_set():
            return gradient, None, *rest
        target, *tensors = ctx.saved_tensors
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast():
            logits = logits_of(*tensors).to(gradient.dtype, copy=True)
            loss = CROSS_ENTROPY(logits, target, **ctx.options)
        return None, *torch.autograd.grad(loss, logits, gradient, create_graph=is_recorded), *rest
