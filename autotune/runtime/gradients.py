"""The workloads of an op's backward pass: those that its `backward` callback calls when given meta tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..core import torch_private
from ..core.errors import ArgumentError, suggest
from ..core.workload import FULL_ALIGNMENT, TensorSpec, Workload
from ..definition.calling import call_by_name, parameters_of
from ..definition.op import Op
from . import library


def backward_workloads(
    op: Op,
    forward: Workload,
    requires_grad: Collection[str] | None,
    layouts: Mapping[str, TensorSpec] | None = None,
    in_graph: bool = False,
) -> list[tuple[Op, Workload]]:
    """In the order of the calls. An output's gradient has that output's layout, unless `layouts` gives another."""
    if op.backward is None:
        raise ArgumentError(f"{op.name} declares no backward; remove direction, or give the op `backward=`")
    needs = _needs(op, forward, requires_grad)
    outputs = op.output_specs(forward)
    specs = {**forward.tensors, **outputs, **dict.fromkeys(op.mutated(forward))}
    saved = {each.name: specs[each.name] for each in parameters_of(op.backward) if each.name in specs}
    saved |= {f"grad_{name}": (layouts or {}).get(name, outputs[name]) for name in op.public_names}
    offered = {
        "strides": {name: (spec := forward.tensors.get(name)) and spec.element_strides for name in op.names},
        "dtypes": {name: (spec := forward.tensors.get(name)) and spec.torch_dtype for name in op.names},
        "in_graph": in_graph,
        **forward.statics,
        **forward.scalars,
        **{name: spec and _stand_in(spec) for name, spec in saved.items()},
        "shapes": {name: (spec := forward.tensors.get(name)) and torch.Size(spec.shape) for name in op.names},
        "needs": needs,
    }
    try:
        with library.listening, torch.no_grad(), torch_private.without_autocast(), _Listener(forward) as listener:
            gradients = call_by_name(op.backward, offered)
    except Exception as error:  # the op's own code
        raise ArgumentError(
            f"the backward of {op.name} does not run on tensors without values ({type(error).__name__}: {error}); "
            "list the workloads of the ops that it calls, which `autotune record` can find"
        ) from None
    if requires_grad is not None and (missing := needs - gradients.keys()):
        raise ArgumentError(f"{op.name} has no gradient for {', '.join(sorted(missing))}; take it out of requires_grad")
    return list(listener.calls.values())


def graph_only_workloads(op: Op, forward: Workload, requires_grad: Collection[str] | None) -> list[tuple[Op, Workload]]:
    """Those that only a compiled graph calls. Listed too, they let one tuning serve eager and compiled code."""
    if op.backward is None or all(each.name != "in_graph" for each in parameters_of(op.backward)):
        return []
    eager = {workload.key for _, workload in backward_workloads(op, forward, requires_grad)}
    return [call for call in backward_workloads(op, forward, requires_grad, in_graph=True) if call[1].key not in eager]


def _needs(op: Op, forward: Workload, requires_grad: Collection[str] | None) -> set[str]:
    possible = {name for name, spec in forward.present.items() if spec.torch_dtype.is_floating_point}
    if requires_grad is None:
        return possible - op.mutates.keys()
    possible -= set(op.mutated(forward))
    for name in requires_grad:
        if name not in possible:
            raise ArgumentError(f"requires_grad names {name!r}, which can have no gradient; {suggest(name, possible)}")
    if not requires_grad:
        raise ArgumentError("a backward pass needs a gradient; name an input in requires_grad, or remove that key")
    return set(requires_grad)


def _stand_in(spec: TensorSpec) -> torch.Tensor:
    """A meta tensor has no address, so its offset carries the alignment."""
    if spec.align == FULL_ALIGNMENT:
        return spec.empty("meta")
    span = sum(size * stride for size, stride in zip(spec.shape, spec.element_strides, strict=True)) + FULL_ALIGNMENT
    storage = torch.empty(span, dtype=spec.torch_dtype, device="meta")
    return storage.as_strided(spec.shape, spec.element_strides, spec.align // spec.itemsize)


class _Listener(library.OperatorMode):
    """Notes the calls of our ops."""

    def __init__(self, forward: Workload) -> None:
        super().__init__()
        self.forward = forward
        self.calls: dict[str, tuple[Op, Workload]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = library.op_behind(func)
        if op is None:
            return func(*args, **(kwargs or {}))
        values = {name: _described(value) for name, value in zip(op.names, args, strict=True)}
        workload = op.workload({name: self.forward.statics.get(name, False) for name in op.modes} | values)
        self.calls.setdefault(workload.key, (op, workload))
        results = [
            spec.empty("meta") if spec else torch.empty(0, device="meta") for spec in op.output_specs(workload).values()
        ]
        return results[0] if len(results) == 1 else tuple(results) or None


def _described(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return TensorSpec.of(value, int(value.storage_offset()) * value.element_size())
