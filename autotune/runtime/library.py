"""Registers an op with torch.library, for torch.compile and other tracers. Eager calls bypass this: it costs 10 µs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core import torch_private
from ..core.errors import UnsupportedError
from ..core.workload import TensorSpec
from ..definition.op import Op
from ..definition.signature import Argument
from .autocast import call_with_casts
from .autograd import differentiable
from .launch import Launch

_library = torch.library.Library("autotune", "FRAGMENT")
_operators: dict[tuple[Op, tuple[bool, ...]], Any] = {}
_taken: set[str] = set()


def _conditions(op: Op) -> list[str]:
    return sorted(set(filter(None, op.mutates.values())))


def register(op: Op, run: Launch) -> None:
    """A schema says what is mutated, so there is an operator for each setting of the flags that decide it."""
    if any(argument.type is None for argument in op.arguments):
        return
    conditions = _conditions(op)
    for flags in itertools.product((False, True), repeat=len(conditions)):
        active = {None, *itertools.compress(conditions, flags)}
        name = "_".join([op.name, *(_schema_name(each, op.names.index(each)) for each in conditions if each in active)])
        # Compiled graphs may still use the operator of an earlier definition, so a redefined op gets a new name.
        name = next(free for suffix in itertools.count() if (free := f"{name}{suffix or ''}") not in _taken)
        _taken.add(name)
        _library.define(name + _schema(op, {tensor for tensor, flag in op.mutates.items() if flag in active}))
        operator = _operators[op, flags] = getattr(torch.ops.autotune, name).default
        _library.impl(name, partial(_real, op, run), "CompositeExplicitAutograd")
        _library.impl(name, partial(_with_gradient, op, operator), "Autograd")
        if op.autocast != "keep":
            for key in ("AutocastCUDA", "AutocastCPU"):
                _library.impl(name, partial(call_with_casts, op, operator), key)
        torch.library.register_fake(operator, partial(_fake, op), lib=_library)


def op_behind(operator: Any) -> Op | None:
    """None for an operator that is not ours."""
    return next((op for (op, _), ours in _operators.items() if ours is operator), None)


def traced_call(op: Op, namespace: dict[str, Any]) -> str:
    """An expression that gives all outputs through the operator. Dynamo must be able to read it."""
    conditions = _conditions(op)
    if (op, (False,) * len(conditions)) not in _operators:
        namespace["_refuse"] = partial(_refuse, op)
        return "_refuse()"

    def choose(flags: tuple[bool, ...]) -> str:
        if len(flags) < len(conditions):
            return f"({choose((*flags, True))} if {conditions[len(flags)]} else {choose((*flags, False))})"
        variable = "_operator" + "".join(str(int(flag)) for flag in flags)
        namespace[variable] = _operators[op, flags]
        return variable

    def passed(argument: Argument) -> str:
        """A schema has no `int | list[int]`, so such an op must take a list of one for a lone number."""
        name, is_either = argument.name, argument.type == "int[]" and not argument.needs_list
        return f"[{name}] if isinstance({name}, int) else {name}" if is_either else name

    call = f"{choose(())}({', '.join(map(passed, op.arguments))})"
    return f"({call},)" if len(op.output_names) == 1 else call


def _refuse(op: Op) -> None:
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


def _as_returned(outputs: Any, like: torch.Tensor) -> Any:
    """A schema has a fixed number of tensors, so an absent output is an empty one."""
    tensors = tuple(like.new_empty(0) if output is None else output for output in outputs)
    return tensors[0] if len(tensors) == 1 else tensors or None


def output_specs(op: Op, arguments: tuple[Any, ...]) -> list[TensorSpec | None]:
    values = {
        name: TensorSpec.of(value) if isinstance(value, torch.Tensor) else value
        for name, value in zip(op.names, arguments, strict=True)
    }
    return list(op.output_specs(op.workload(values)).values())


def _real(op: Op, run: Launch, *arguments: Any) -> Any:
    return _as_returned(run(*arguments), _first_tensor(arguments))


def _fake(op: Op, *arguments: Any) -> Any:
    like = _first_tensor(arguments)
    return _as_returned([spec and spec.empty(like.device) for spec in output_specs(op, arguments)], like)


def _with_gradient(op: Op, operator: Callable[..., Any], *arguments: Any) -> Any:
    def launch(*values: Any) -> tuple[torch.Tensor, ...]:
        with torch_private.below_autograd():
            returned = operator(*values)
        return (returned,) if isinstance(returned, torch.Tensor) else tuple(returned or ())

    tracked = torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in arguments)
    outputs = differentiable(op, True)(launch, *arguments) if tracked else launch(*arguments)
    return _as_returned(outputs, _first_tensor(arguments))
