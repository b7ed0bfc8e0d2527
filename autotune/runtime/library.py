"""Registers an op with torch.library, for torch.compile and other tracers. Eager calls bypass this: it costs 10 µs."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..core import torch_private
from ..core.errors import UnsupportedError
from ..core.workload import TensorSpec
from ..definition.op import Op, as_results
from . import settings, variants
from .autocast import call_with_casts
from .autograd import Results, differentiable
from .launch import Launch

globals()[variants.NOWAIT] = variants.OPERATOR

_library = torch.library.Library("autotune", "FRAGMENT")
_operators: dict[Op, dict[tuple[str, ...], Any]] = {}  # for each op, by the flags that are set
_taken: set[str] = set()

listening = threading.RLock()
"""Held around an `OperatorMode`. Modes that overlap on two threads leave a global set that turns torch.compile off."""


class OperatorMode(TorchDispatchMode):
    """Sees our ops as their operators. Any other mode is given PyTorch's ops."""

    wants_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing Dynamo to say so takes over a second


def _flags(op: Op) -> list[str]:
    return sorted(set(filter(None, op.mutates.values())))


def register(op: Op, run: Launch) -> None:
    """A schema says what is mutated, so there is an operator for each setting of the flags that decide it.

    `run` is given the operator's name before the op's arguments.
    """
    if any(argument.type is None for argument in op.arguments):
        return
    flags = _flags(op)
    operators = _operators[op] = {}
    for setting in itertools.product((False, True), repeat=len(flags)):
        active = tuple(itertools.compress(flags, setting))
        name = "_".join([op.name, *(_schema_name(flag, op.names.index(flag)) for flag in active)])
        # Compiled graphs may still use the operator of an earlier definition, so a redefined op gets a new name.
        name = next(free for suffix in itertools.count() if (free := f"{name}{suffix or ''}") not in _taken)
        _taken.add(name)
        mutated = {tensor for tensor, flag in op.mutates.items() if flag is None or flag in active}
        _library.define(name + _schema(op, mutated))
        operator = operators[active] = getattr(torch.ops.autotune, name).default
        _library.impl(name, partial(_real, partial(run, name)), "CompositeExplicitAutograd")
        _library.impl(name, partial(_with_gradient, op, operator), "Autograd")
        if op.autocast != "keep":
            for key in ("AutocastCUDA", "AutocastCPU"):
                _library.impl(name, partial(call_with_casts, op, operator), key)
        torch.library.register_fake(operator, partial(_fake, op), lib=_library)


def op_behind(operator: Any) -> Op | None:
    """None for an operator that is not ours."""
    return next((op for op, ours in _operators.items() if any(each is operator for each in ours.values())), None)


def caller(op: Op) -> Callable[..., Results]:
    """A function of the op's arguments that gives its public outputs through the operator. Dynamo must read it."""
    if op not in _operators:
        return partial(_refuse, op)
    operators, flags = _operators[op], tuple((flag, op.names.index(flag)) for flag in _flags(op))
    # A schema has no `int | list[int]`, so such an argument is passed a list of one for a lone number.
    lists = tuple(index for index, each in enumerate(op.arguments) if each.type == "int[]" and not each.needs_list)
    public, is_single = tuple(map(op.output_names.index, op.public_names)), len(op.output_names) == 1

    def call(*arguments: Any) -> Results:
        values = list(arguments)
        for index in lists:
            if isinstance(values[index], int):
                values[index] = [values[index]]
        returned = operators[tuple([flag for flag, index in flags if arguments[index]])](*values)
        return tuple([returned if is_single else returned[index] for index in public])

    return call


def _refuse(op: Op, *arguments: Any) -> Results:
    names = ", ".join(argument.name for argument in op.arguments if argument.type is None)
    raise UnsupportedError(f"to trace {op.name}, annotate {names} as int, float, bool, str, dtype or a list of these")


def _schema_name(name: str, index: int) -> str:
    """A schema is ASCII. Operators are called by position, and no argument of an op starts with an underscore."""
    return name if name.isascii() else f"_{index}"


def _schema(op: Op, mutated: set[str]) -> str:
    parameters = [
        f"{argument.type}{f'(a{index}!)' if argument.name in mutated else ''}{'?' * argument.optional} "
        + _schema_name(argument.name, index)
        for index, argument in enumerate(op.arguments)
    ]
    returns = ", ".join(["Tensor"] * len(op.output_names))
    return f"({', '.join(parameters)}) -> {returns if len(op.output_names) == 1 else f'({returns})'}"


def _first_tensor(arguments: tuple[Any, ...]) -> torch.Tensor:
    return next(argument for argument in arguments if isinstance(argument, torch.Tensor))


def as_returned(outputs: Any, arguments: tuple[Any, ...]) -> Any:
    """A schema has a fixed number of tensors, so an absent output is an empty one."""
    tensors = tuple(_first_tensor(arguments).new_empty(0) if output is None else output for output in outputs)
    return tensors[0] if len(tensors) == 1 else tensors or None


def output_specs(op: Op, arguments: tuple[Any, ...]) -> list[TensorSpec | None]:
    values = {
        name: TensorSpec.of(value) if isinstance(value, torch.Tensor) else value
        for name, value in zip(op.names, arguments, strict=True)
    }
    return list(op.output_specs(op.workload(values)).values())


@torch_private.never_compiled
def _real(run: Launch, *arguments: Any) -> Any:
    return as_returned(run(*arguments), arguments)


def _fake(op: Op, *arguments: Any) -> Any:
    device = _first_tensor(arguments).device
    return as_returned([spec and spec.empty(device) for spec in output_specs(op, arguments)], arguments)


@torch_private.never_compiled
def _with_gradient(op: Op, operator: Callable[..., Any], *arguments: Any) -> Any:
    if torch_private.dual._current_level >= 0 or torch_private.is_func_transforming():  # as of an exported program
        if not (op.function.dispatcher.can_stand_in and settings.current().allow_torch):  # type: ignore[attr-defined]
            raise UnsupportedError(f"no template of {op.name} covers forward-mode derivatives or torch.func")
        return as_returned(as_results(op.reference(**dict(zip(op.names, arguments, strict=True)))), arguments)

    def launch(*values: Any) -> tuple[torch.Tensor, ...]:
        with torch_private.below_autograd():
            returned = operator(*values)
        return (returned,) if isinstance(returned, torch.Tensor) else tuple(returned or ())

    tracked = torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in arguments)
    outputs = differentiable(op, True)(launch, *arguments) if tracked else launch(*arguments)
    return as_returned(outputs, arguments)
