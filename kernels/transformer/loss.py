"""A language model's last product and its loss, a chunk of rows at a time, so that the logits never exist at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autotune import ArgumentError
from autotune.watching import is_func_wrapped, is_traced, is_watched

from ..pieces.derivatives import by_autograd
from ..pieces.sizes import ceil_div
from ..rowwise.definition import cross_entropy

CHUNK_ROWS = 1024  # with fewer, adding each chunk to the weight's gradient would show beside the product
_MOST_CHUNKS = 8  # that gradient is rounded after each


@dataclass(frozen=True)
class _Loss:
    op: Any  # `cross_entropy`, or its `nowait`
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        options = {
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
        }
        if logits.dtype == torch.float64:
            return functional.cross_entropy(logits, target, self.weight, **options)  # type: ignore[arg-type]
        return self.op(logits, target, self.weight, out_dtype=torch.float32, **options)

    def at_once(self, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
        return self(functional.linear(input, weight, bias), target)

    def divisor(self, target: Tensor) -> Tensor | None:
        if self.reduction != "mean":
            return None
        counts = target != self.ignore_index
        if self.weight is None:
            return counts.sum()
        return (self.weight[target.clamp(0, len(self.weight) - 1)] * counts).sum(dtype=torch.float64)


def _sum_over_classes(gradient: Tensor, weight: Tensor, out: Tensor) -> None:
    """For a chunk's few rows cuBLAS splits so long a sum, and adds up the parts in the result's dtype.

    In 16 bits, those without the target would be lost beside the one that has it, and all rows would err one way.
    """
    if out.is_cuda and out.itemsize == 2:
        out.copy_(torch.mm(gradient, weight, out_dtype=torch.float32))
    else:
        torch.mm(gradient, weight, out=out)


def _in_chunks(
    loss: _Loss, tensors: Sequence[Any], target: Tensor, seed: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss, and the gradients that are needed. `seed` is the loss's own, and None stands for 1."""
    input, weight, bias = (None if each is None else each.detach() for each in tensors)
    assert input is not None and weight is not None  # noqa: PT018
    rows, divisor = max(CHUNK_ROWS, ceil_div(len(input), _MOST_CHUNKS)), loss.divisor(target)
    wide = torch.promote_types(input.dtype, torch.float32)
    seed = torch.ones((), dtype=wide, device=input.device) if seed is None else seed
    if divisor is not None:
        loss, seed = replace(loss, reduction="sum"), torch.where(divisor != 0, seed / divisor, 0).to(wide)
    grad_input, grad_weight, grad_bias = input.new_empty(input.shape) if needs[0] else None, None, None
    parts = []
    for start in range(0, len(input), rows):
        chunk = slice(start, start + rows)
        logits = functional.linear(input[chunk], weight, bias).requires_grad_(any(needs))
        # With hooks of its own, this small graph is hidden from a checkpoint around the model.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            part = loss(logits, target[chunk])
        parts.append(part.detach())
        if not any(needs):
            continue
        (gradient,) = torch.autograd.grad(part, logits, seed[chunk] if seed.ndim else seed)
        del logits, part
        if grad_input is not None:
            _sum_over_classes(gradient, weight, grad_input[chunk])
        if grad_weight is not None:
            grad_weight.addmm_(gradient.t(), input[chunk])
        elif needs[1]:
            grad_weight = torch.mm(gradient.t(), input[chunk])
        if needs[2]:
            grad_bias = gradient.sum(0, dtype=wide) + (0 if grad_bias is None else grad_bias)
        del gradient
    total = torch.cat(parts) if loss.reduction == "none" else torch.stack(parts).sum()
    return total if divisor is None else (total / divisor).to(wide), [grad_input, grad_weight, grad_bias]


class _Chunked(torch.autograd.Function):
    """The gradients are computed with the loss where a number can scale them later. Else the logits are made again."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss: _Loss) -> Tensor:
        # Without the loss's scale, float16's gradients would underflow.
        ctx.loss, ctx.is_ahead = loss, loss.reduction != "none" and input.dtype != torch.float16
        ctx.set_materialize_grads(False)
        needs = [each and ctx.is_ahead for each in ctx.needs_input_grad[:3]]
        total, gradients = _in_chunks(loss, (input, weight, bias), target, None, needs)
        ctx.save_for_backward(input, weight, bias, target, *gradients)
        return total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return (None,) * 5
        input, weight, bias, target, *gradients = ctx.saved_tensors
        with torch.autocast(input.device.type, enabled=False):
            if torch.is_grad_enabled():  # a second derivative may be taken
                tensors = {"input": input, "weight": weight, "bias": bias}
                gradients = [*by_autograd(partial(ctx.loss.at_once, target=target), tensors, [grad_out]).values()]
            elif ctx.is_ahead:
                gradients = [None if each is None else each * grad_out for each in gradients]
            else:
                _, gradients = _in_chunks(ctx.loss, (input, weight, bias), target, grad_out, ctx.needs_input_grad[:3])
        return *gradients, None, None


def _served_by(op: Any) -> Any:
    def linear_cross_entropy(
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, a chunk of the logits at a time.

        `target` holds a class for each row of `input`, which may have any number of leading dimensions.
        """
        _validate(input, linear_weight, target)
        tensors, kind = [input.reshape(-1, input.shape[-1]), linear_weight, linear_bias], input.device.type
        if is_cast := torch.is_autocast_enabled(kind) and input.dtype != torch.float64:
            tensors = [None if each is None else each.to(torch.get_autocast_dtype(kind)) for each in tensors]
        loss = _Loss(op, weight, -100 if ignore_index is None else ignore_index, reduction, label_smoothing)
        given = [each for each in (*tensors, target, weight) if each is not None]
        is_whole = is_traced() or is_watched(False) or target.numel() <= CHUNK_ROWS
        with torch.autocast(kind, enabled=False):
            if is_whole or any(map(is_func_wrapped, given)) or (weight is not None and weight.requires_grad):
                total = loss.at_once(*tensors, target.flatten())  # type: ignore[arg-type,call-arg]
            elif torch.is_grad_enabled():
                total = _Chunked.apply(*tensors, target.flatten(), loss)
            else:
                total = _in_chunks(loss, tensors, target.flatten(), None, [False] * 3)[0]
        total = total.view(target.shape) if reduction == "none" else total
        return total.to(out_dtype or (torch.float32 if is_cast else input.dtype))

    linear_cross_entropy.__qualname__ = linear_cross_entropy.__name__  # where pickle looks for it
    return linear_cross_entropy


def _validate(input: Tensor, linear_weight: Tensor, target: Tensor) -> None:
    if linear_weight.ndim != 2 or input.shape[-1:] != linear_weight.shape[1:]:
        raise ArgumentError(
            f"linear_cross_entropy: linear_weight must be (classes, features) for an input of {list(input.shape)}, "
            f"not {list(linear_weight.shape)}"
        )
    if target.dtype != torch.int64 or target.shape != input.shape[:-1]:
        raise ArgumentError(
            f"linear_cross_entropy: target must hold an int64 class for each row, {list(input.shape[:-1])}, "
            f"not {target.dtype} {list(target.shape)}"
        )


linear_cross_entropy = _served_by(cross_entropy)
linear_cross_entropy.nowait = _served_by(cross_entropy.nowait)
