"""Connects an op's `backward` callback to PyTorch's autograd. Both directions are generated, to save host time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from ..core import torch_private
from ..core.errors import ArgumentError, DefinitionError, UnsupportedError, suggest
from ..definition.calling import call_by_name, parameters_of
from ..definition.op import Op
from .launch import define

_FACTS = {"shapes": "shape", "strides": "stride()"}  # what a callback may know of a tensor without saving it


@cache
def differentiable(op: Op, with_hidden: bool) -> Callable[..., tuple[torch.Tensor | None, ...]]:
    """A function of `(launch, *arguments)` that returns the op's outputs with a gradient attached.

    What the callback names is what is saved. An argument that the call mutated is passed to it as None, and so is
    one that its `only_for` lists for gradients that are not needed. Those in its `may_change` are not checked for
    updates in place; `changed` names the ones that had any.
    """
    returned = op.output_names if with_hidden else op.public_names
    asked = [parameter.name for parameter in parameters_of(op.backward)] if op.backward else []
    only_for: Mapping[str, Sequence[str]] = getattr(op.backward, "only_for", {})
    unchecked: Sequence[str] = getattr(op.backward, "may_change", ())
    for name in (*only_for, *itertools.chain(*only_for.values()), *unchecked):
        if name not in op.tensor_names:
            raise DefinitionError(f"the backward of {op.name} lists {name!r}; {suggest(name, op.tensor_names)}")
    saved = [name for name in (*op.tensor_names, *op.output_names) if name in asked and name not in unchecked]
    plain = [name for name in op.names if name in asked and name not in saved]
    stamped = [name for name in plain if name in unchecked and "changed" in asked]
    stamps = [f"_{name}_version" for name in stamped]
    facts = {fact: read for fact, read in _FACTS.items() if fact in asked and fact not in op.names}
    noted = [(name, fact) for fact in facts for name in op.tensor_names]
    namespace: dict[str, Any] = {
        "_refuse_mutation": partial(_refuse_mutation, op),
        "_missing": partial(_missing, op),
        "_grad_enabled": torch.is_grad_enabled,
        "_version": torch_private.version_of,
        "_constant": partial(_Hidden.apply, op.name),
    }

    def listed(names: Any) -> str:
        return "".join(f"{name}, " for name in names)

    def kept(name: str) -> str:
        unused = [f"_{name}_changes"] if name in op.mutates else []
        if name in only_for:
            wanted = (f"{user} is not None and {user}.requires_grad" for user in only_for[name])
            unused.append(f"not ({' or '.join(wanted) or False})")
        return f"None if {' or '.join(unused)} else {name}" if unused else name

    forward = []
    for name, condition in op.mutates.items():
        forward += [
            f"_{name}_changes = {condition or True} and {name} is not None",
            f"if _{name}_changes and {name}.requires_grad: _refuse_mutation({name!r})",
        ]
    versions = (f"None if ({kept(name)}) is None else _version({name})" for name in stamped)
    notes = (f"None if {name} is None else {name}.{facts[fact]}" for name, fact in noted)
    forward += [
        f"[{listed(op.output_names)}] = _launch({listed(op.names)})",
        f"_ctx.save_for_backward({listed(map(kept, saved))})",
        f"_ctx.plain = ({listed([*map(kept, plain), *versions, *notes])})",
        *([f"_ctx.mark_non_differentiable({listed(op.hidden)})"] if with_hidden else []),
        f"return ({listed(returned)})",
    ]

    offered = {name: name for name in (*saved, *plain)}
    offered |= {f"grad_{name}": f"_gradients[{index}]" for index, name in enumerate(returned)}
    offered |= {fact: f"{{{listed(f'{name!r}: _{name}_{fact}' for name in op.tensor_names)}}}" for fact in facts}
    offered["needs"] = f"{{_name for _name, _wanted in zip({op.names}, _needed[1:]) if _wanted}}"
    if stamped:
        tests = (
            f"({name!r},) if {name} is not None and _version({name}) != _{name}_version else ()" for name in stamped
        )
        offered["changed"] = " + ".join(f"({test})" for test in tests)
    parameters = parameters_of(op.backward) if op.backward else ()
    if op.backward and all(each.name in offered or each.default is not each.empty for each in parameters):
        namespace["_callback"], call = (
            op.backward,
            listed(f"{name}={offered[name]}" for name in asked if name in offered),
        )
    else:  # it has **keywords, asks for what does not exist, or is absent
        namespace["_callback"], call = partial(_call_slowly, op), listed(f"{k}={v}" for k, v in offered.items())
    gradients = (
        f"_result[{name!r}] if _needed[{index}] else None" if name in op.tensor_names else "None"
        for index, name in enumerate(op.names, 1)
    )
    backward = [
        f"[{listed(saved)}] = _ctx.saved_tensors",
        f"[{listed([*plain, *stamps, *(f'_{name}_{fact}' for name, fact in noted)])}] = _ctx.plain",
        *(
            f"if _grad_enabled() and {name} is not None: {name} = _constant({name}, {listed(saved)} *_gradients)"
            for name in saved
            if name in op.hidden
        ),
        "_needed = _ctx.needs_input_grad",
        f"_result = _callback({call})",
        "try:",
        f"    return (None, {listed(gradients)})",
        "except KeyError as _error:",
        "    raise _missing(_error) from None",
    ]
    methods = {
        "forward": staticmethod(define("_forward", f"_ctx, _launch, {listed(op.names)}", forward, namespace)),
        "backward": staticmethod(define("_backward", "_ctx, *_gradients", backward, namespace)),
    }
    # Function.apply is a Python wrapper for functorch, which costs microseconds and whose tensors have no address.
    return super(torch.autograd.Function, type(op.name, (torch.autograd.Function,), methods)).apply  # type: ignore[misc]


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
