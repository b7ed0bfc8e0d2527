"""Calls that no kernel sees as they are: those with a number for a tensor, `out=` or `inplace=True`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from autotune import ArgumentError

from .formula.promotion import category

Route = tuple[Callable[..., Any], dict[str, Any]] | None
"""The function that serves a call in the op's place, and its arguments; or None, if the op serves it."""


def into(out: torch.Tensor, op: Callable[..., torch.Tensor], /, **arguments: object) -> torch.Tensor:
    """Kernels write new tensors, so this costs a copy."""
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (out, *arguments.values())):
        raise ArgumentError(f"{op.__name__}: out= has no gradient, but an argument requires one")
    result = op(**arguments)
    if out.device != result.device or _category(result) > _category(out):
        raise ArgumentError(
            f"{op.__name__}: out is {out.dtype} on {out.device}, and cannot take {result.dtype} on {result.device}"
        )
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _category(tensor: torch.Tensor) -> int:
    """`torch.can_cast` compares these too, but would break a compiled graph."""
    return category(str(tensor.dtype).removeprefix("torch."))


def _in_place(op: Callable[..., torch.Tensor], keeps_input: bool, /, input: torch.Tensor) -> torch.Tensor:
    saved = keeps_input and input.requires_grad and torch.is_grad_enabled()
    return input.copy_(op(input.clone() if saved else input))


def as_tensor(number: complex, beside: Sequence[torch.Tensor]) -> torch.Tensor:
    """With no dimensions, so that it has about as little say in promotion as a number has."""
    doubles = [each for each in beside if each.dtype in (torch.float64, torch.complex128)]
    leads = doubles or (beside if all(each.ndim == 0 for each in beside) else [])
    return torch.full((), number, dtype=torch.result_type(leads[0], number) if leads else None, device=beside[0].device)


def on_device_of(beside: torch.Tensor, value: torch.Tensor | complex) -> torch.Tensor:
    """A number, or a CPU tensor of no dimensions, goes with a tensor on any device."""
    if isinstance(value, torch.Tensor):
        return value.to(beside.device) if value.ndim == 0 and value.is_cpu else value
    return as_tensor(value, [beside])


def to_out(op: Callable[..., torch.Tensor], out: torch.Tensor, **arguments: object) -> Route:
    return partial(into, out, op), arguments


def in_place(op: Callable[..., torch.Tensor], keeps_input: bool, input: torch.Tensor) -> Route:
    """`keeps_input`: the gradient reads the input, which is about to be overwritten."""
    return partial(_in_place, op, keeps_input), {"input": input}
