"""A formula run by PyTorch, a step at a time."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .steps import Formula, number
from .values import COMPARISONS


def _like(value: torch.Tensor | float, model: torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(model.dtype, copy=value is model)
    return torch.full_like(model, value)


# Python's operators also take a number first.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "pow", *COMPARISONS)},
    "div": operator.truediv,
    "quotient": operator.truediv,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "hardswish": torch.nn.functional.hardswish,
    "like": _like,
}


def interpreter(formula: Formula) -> Callable[[Mapping[str, Any]], dict[str, torch.Tensor]]:
    """A function from arguments to outputs, both by name."""
    steps: list[tuple[str, Any]] = [(op, number(rest[0]) if op == "constant" else rest) for op, *rest in formula.steps]
    first, results = formula.tensors[0], formula.results

    def run(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        values: list[Any] = []
        for op, rest in steps:
            if op == "constant":
                values.append(rest)
            elif op == "tensor":
                values.append(arguments[rest[0]])
            elif op == "scalar":
                values.append(arguments[first].new_full((), arguments[rest[0]], dtype=getattr(torch, rest[1])))
            else:
                values.append((_FUNCTIONS.get(op) or getattr(torch, op))(*[values[each] for each in rest]))
        return {name: values[step] for name, step in results}

    return run
