"""Connects an op's `backward` callback to PyTorch's autograd.

This file decides what the forward pass keeps. Both passes are the text `_AUTOGRAD` in codegen.py.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ..core import torch_private
from ..core.errors import ArgumentError, DefinitionError, UnsupportedError, suggest
from ..definition.calling import call_by_name, parameters_of
from ..definition.op import Op
from . import codegen, variants

Results = tuple[torch.Tensor | None, ...]


class Passes(NamedTuple):
    kept: codegen.Kept
    forward: Callable[..., Any]
    backward: Callable[..., Any]


@cache
def differentiable(op: Op, with_hidden: bool, nowait: bool = False) -> Callable[..., Results]:
    """A function of `(launch, *arguments)` that returns the op's outputs with a gradient attached."""
    _, forward, backward = passes(op, with_hidden, nowait)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    # Function.apply is a Python wrapper for functorch, which costs microseconds and whose tensors have no address.
    return super(torch.autograd.Function, type(op.name, (torch.autograd.Function,), methods)).apply  # type: ignore[misc]


def passes(op: Op, with_hidden: bool, nowait: bool) -> Passes:
    kept = _what_to_keep(op, op.output_names if with_hidden else op.public_names, is_operator=with_hidden)
    namespace = {
        # A miss of a backward op looks for it in the frames that have led to the call.
        variants.NOWAIT: variants.OPERATOR if with_hidden else nowait,
        "_callback": partial(_call_slowly, op) if kept.passed is None else op.backward,
        "_refuse_mutation": partial(_refuse_mutation, op),
        "_missing": partial(_missing, op),
        "_grad_enabled": torch.is_grad_enabled,
        "_version": torch_private.version_of,
        "_refuse_derivative": partial(_Hidden.apply, op.name),
    }
    forward, backward = codegen.autograd_passes(op, kept, namespace)
    return Passes(kept, forward, torch_private.never_compiled(backward))


def _what_to_keep(op: Op, returned: Sequence[str], is_operator: bool) -> codegen.Kept:
    """What the callback names is what is kept. Those in its `may_change` are not checked for updates in place."""
    parameters = parameters_of(op.backward) if op.backward else ()
    asked = [parameter.name for parameter in parameters]
    only_for: Mapping[str, Sequence[str]] = getattr(op.backward, "only_for", {})
    may_change: Sequence[str] = getattr(op.backward, "may_change", ())
    for name in (*only_for, *itertools.chain(*only_for.values()), *may_change):
        if name not in op.tensor_names:
            raise DefinitionError(f"the backward of {op.name} lists {name!r}; {suggest(name, op.tensor_names)}")
    saved = [name for name in (*op.tensor_names, *op.output_names) if name in asked and name not in may_change]
    held = [name for name in op.names if name in asked and name not in saved]
    versioned = [name for name in held if name in may_change and "changed" in asked]
    layouts = [name for name in codegen.LAYOUTS if name in asked and name not in op.names]
    known = {*saved, *held, *layouts, *(f"grad_{name}" for name in returned), "needs", *["changed"] * bool(versioned)}
    constants = {"in_graph": is_operator} if "in_graph" in set(asked) - {*op.names, *op.output_names} else {}
    known |= constants.keys()
    # One that has **keywords, asks for what does not exist, or is absent, is offered everything.
    is_direct = op.backward and all(each.name in known or each.default is not each.empty for each in parameters)
    passed = [name for name in asked if name in known] if is_direct else None
    return codegen.Kept(returned, saved, held, only_for, versioned, layouts, passed, constants)


class _Hidden(torch.autograd.Function):
    """A hidden output has no gradient, so a second derivative that took it for a constant would be wrong."""

    @staticmethod
    def forward(ctx: Any, op: str, output: torch.Tensor, *depends_on: Any) -> torch.Tensor:
        ctx.op = op
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedError(f"the backward of {ctx.op} uses a hidden output, so it has no second derivative")


def _refuse_mutation(op: Op, name: str) -> None:
    raise ArgumentError(f"{op.name} updates {name} in place, so it cannot require a gradient")


def _missing(op: Op, error: KeyError) -> DefinitionError:
    return DefinitionError(f"the backward of {op.name} gives no gradient for {error.args[0]}")


def _call_slowly(op: Op, /, **offered: Any) -> Any:
    if op.backward is None:
        raise UnsupportedError(f"{op.name} declares no backward, so it cannot be differentiated")
    return call_by_name(op.backward, offered)
