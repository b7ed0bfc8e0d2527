"""Connects an op's `backward` callback to PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..definition.calling import call_by_name, parameters_of
from ..definition.op import Op
from ..errors import ArgumentError, DefinitionError, UnsupportedError


@cache
def differentiable(op: Op, with_hidden: bool) -> Callable[..., tuple[torch.Tensor | None, ...]]:
    """A function of `(launch, *arguments)` that returns the op's outputs with a gradient attached.

    What the callback names is what is saved. An argument that the call mutated is passed to it as None.
    """
    names = (*op.names, *op.output_names)
    asked = {parameter.name for parameter in parameters_of(op.backward)} if op.backward else set()
    saved = [
        index for index, name in enumerate(names) if name in asked and name in (*op.tensor_names, *op.output_names)
    ]
    plain = [index for index, name in enumerate(op.names) if name in asked and index not in saved]
    mutable = [
        (op.names.index(name), None if condition is None else op.names.index(condition))
        for name, condition in op.mutates.items()
    ]
    returned = op.output_names if with_hidden else op.public_names
    positions = [op.output_names.index(name) for name in returned]

    def forward(ctx: Any, launch: Callable[..., Any], *arguments: Any) -> tuple[torch.Tensor | None, ...]:
        values = list(arguments)
        for index, condition in mutable:
            if values[index] is not None and (condition is None or values[condition]):
                if values[index].requires_grad:
                    raise ArgumentError(
                        f"{op.name} updates {op.names[index]} in place, so it cannot require a gradient"
                    )
                values[index] = None
        outputs = launch(*arguments)
        values += outputs
        ctx.save_for_backward(*[values[index] for index in saved])
        ctx.plain = [values[index] for index in plain]
        if "shapes" in asked:
            ctx.shapes = [getattr(argument, "shape", None) for argument in arguments]
        if with_hidden:
            ctx.mark_non_differentiable(*(outputs[op.output_names.index(name)] for name in op.hidden))
        return tuple([outputs[position] for position in positions])

    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if op.backward is None:
            raise UnsupportedError(f"{op.name} declares no backward, so it cannot be differentiated")
        needs = {name for name, needed in zip(op.names, ctx.needs_input_grad[1:], strict=False) if needed}
        offered: dict[str, Any] = {f"grad_{name}": gradient for name, gradient in zip(returned, gradients, strict=True)}
        offered.update(zip([names[index] for index in (*saved, *plain)], (*ctx.saved_tensors, *ctx.plain), strict=True))
        if "shapes" in asked:
            offered["shapes"] = dict(zip(op.names, ctx.shapes, strict=True))
        result = call_by_name(op.backward, {**offered, "needs": needs})
        if missing := needs - result.keys():
            raise DefinitionError(f"the backward of {op.name} gives no gradient for {', '.join(sorted(missing))}")
        return (None, *[result[name] if name in needs else None for name in op.names])

    function = type(
        op.name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )
    # Function.apply is a Python wrapper for functorch, which costs microseconds and whose tensors have no address.
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
