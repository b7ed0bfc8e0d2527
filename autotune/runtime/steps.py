"""Decides all that one launch must do: what to allocate, copy and pass. Python and the native path both run this."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..backends.request import Request
from ..core.device import Device
from ..core.errors import DefinitionError, MismatchError
from ..core.workload import FULL_ALIGNMENT, TensorSpec, Workload
from .kernels import Kernel

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": min,
    "Max": max,
}
_NOT_LINEAR = _OPERATORS.keys() - {"Add", "Sub", "Mul"}


class New(NamedTuple):
    name: str
    spec: TensorSpec
    slot: str | None = None  # if it is the kernel that fills it
    is_zeroed: bool = False


class Copy(NamedTuple):
    target: str
    source: str


class Number(NamedTuple):
    """The argument `name`, or else the constant `value`."""

    type: type[int] | type[float]
    name: str | None = None
    value: float = 0


class Flag(NamedTuple):
    """A word of the host's memory. If the kernel sets it, `error` is raised."""

    name: str
    error: Exception


class View(NamedTuple):
    """The tensor `name`, which is laid out as `spec`, in the shape and dtype that the kernel declares."""

    name: str
    spec: TensorSpec
    declared: TensorSpec


@dataclass
class Steps:
    """Names are those of the op's arguments, and those that `New` gives."""

    function: Callable[..., Any]
    device: Device
    mutated: tuple[str, ...]
    results: tuple[str | None, ...]
    before: list[New | Copy] = field(default_factory=list)
    passed: list[Number | Flag | View] = field(default_factory=list)
    after: list[New | Copy] = field(default_factory=list)
    packed: dict[str, TensorSpec] = field(default_factory=dict)  # the arguments that must come in another form


def steps_of(request: Request, kernel: Kernel, called: Workload | None = None) -> Steps:
    template, workload, params = request.template, request.workload, kernel.descriptor["params"]
    outputs = {name: spec for name, spec in request.outputs.items() if spec is not None}
    given = {**workload.present, **outputs}
    specs = template.laid_out(workload, given)
    own = {**called.tensors, **request.op.output_specs(called)} if called and workload.varies else {}
    for param in params:
        if "shape" in param and param["slot"] in request.sizes:
            specs[param["slot"]] = TensorSpec(request.sizes[param["slot"]], param["dtype"])
    sizes = dynamic_sizes([param for param in params if param["slot"] not in template.packs], specs)
    sizes = workload.dynamic_sizes | sizes if template.packs else sizes
    results = tuple(name if name in outputs else None for name in request.outputs)
    steps = Steps(kernel.function, request.device, tuple(request.op.mutated(workload)), results)

    for param in params:
        slot = param["slot"]
        if "shape" not in param:
            number = float if "float" in param["dtype"] else int
            size = request.sizes.get(slot)
            steps.passed.append(Number(number, slot) if size is None else Number(number, value=number(size)))
            continue
        shape = tuple(evaluate_size(size, sizes) for size in param["shape"])
        if slot in template.raises:  # a tensor would take ten times as long to make, zero and read
            if math.prod(shape) != 1:
                raise DefinitionError(f"the template {template.name} must declare {slot} with one element")
            steps.passed.append(Flag(slot, template.raises[slot]))
            continue
        if slot in template.packs:
            specs[slot] = given[slot] = steps.packed[slot] = TensorSpec(shape, param["dtype"])
        spec = specs.setdefault(slot, TensorSpec(shape, param["dtype"]))
        # Where the kernel takes another layout than the caller's, it works on a buffer, which is copied in or out.
        buffer = slot if spec == given.get(slot) else f"_{slot}_buffer"
        as_called = None if slot in template.packs else own.get(slot)
        held = _in_shape_of(as_called, given[slot], spec) if as_called else spec
        if slot not in workload.present:
            steps.before.append(New(buffer, held, slot, slot in template.zeroed))
            if slot in outputs and buffer != slot:
                steps.after += [New(slot, as_called or outputs[slot]), Copy(slot, buffer)]
        elif buffer != slot:
            steps.before += [New(buffer, held), Copy(buffer, slot)]
            if slot in steps.mutated:
                steps.after.append(Copy(slot, buffer))
        strides = tuple(evaluate_size(stride, sizes) for stride in param["strides"]) or None
        declared = TensorSpec(shape, param["dtype"], strides)
        if not can_view(spec, declared):  # CPU kernels check nothing
            raise MismatchError(
                f"the template {template.name} declares {slot} as {declared.to_json()}, not {spec.to_json()}"
            )
        steps.passed.append(View(buffer, held, declared))

    if "call" in kernel.descriptor:
        order = [item for item, _ in kernel.descriptor["call"]]
        steps.passed = [
            steps.passed[each] if isinstance(each, int) else Number(int, value=sizes[each]) for each in order
        ]
    return steps


def _in_shape_of(called: TensorSpec, viewed: TensorSpec, taken: TensorSpec) -> TensorSpec:
    """The memory that the kernel takes, in the shape of the call's tensor, of which its workload has a view."""
    if (called.shape, called.strides) == (viewed.shape, viewed.strides):
        return taken
    if taken.strides == viewed.strides and called.extent == viewed.extent:
        return replace(called, align=taken.align)
    with suppress(RuntimeError):
        if TensorSpec.of(called.empty("meta").view(viewed.shape)) == replace(viewed, align=FULL_ALIGNMENT):
            return TensorSpec.of(taken.empty("meta").view(called.shape))
    raise MismatchError(f"{called.to_json()} cannot be given to a kernel that takes {taken.to_json()}")


def dynamic_sizes(params: Sequence[Mapping[str, Any]], specs: Mapping[str, TensorSpec]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    formulas = []
    for param in params:
        if "shape" in param and (spec := specs.get(param["slot"])):
            if len(param["shape"]) == spec.ndim:
                pairs = [*zip(param["shape"], spec.shape, strict=True)]
                pairs += zip(param["strides"], spec.element_strides, strict=False)
                sizes = {name: size for name, size in pairs if isinstance(name, str)} | sizes
                formulas += [(formula, size) for formula, size in pairs if isinstance(formula, list)]
            elif len(names := [size for size in param["shape"] if not isinstance(size, int)]) == 1:
                fixed = math.prod(size for size in param["shape"] if isinstance(size, int))
                if isinstance(names[0], str):
                    sizes.setdefault(names[0], spec.numel // max(fixed, 1))
    for formula, size in formulas:  # a size may occur only inside others, as in `batch + 1` or `pages * 64`
        terms = _terms(formula)
        if terms.isdisjoint(_NOT_LINEAR) and len(unknown := terms - {*sizes, *_OPERATORS}) == 1:
            name = unknown.pop()
            start, after = (evaluate_size(formula, sizes | {name: each}) for each in (0, 1))
            sizes |= {name: (size - start) // (after - start)} if after != start else {}
    return sizes


def _terms(size: Any) -> set[str]:
    """Its operators and its dynamic sizes."""
    return set().union(*map(_terms, size)) if isinstance(size, list) else {size} if isinstance(size, str) else set()


def evaluate_size(size: Any, sizes: Mapping[str, int]) -> int:
    if isinstance(size, list):
        return _OPERATORS[size[0]](evaluate_size(size[1], sizes), evaluate_size(size[2], sizes))
    if isinstance(size, str) and size not in sizes:
        raise DefinitionError(f"the dynamic size {size} is no dimension of an argument or an output")
    return sizes[size] if isinstance(size, str) else size


def can_view(spec: TensorSpec, declared: TensorSpec) -> bool:
    # An unsigned parameter takes the bits of a float of its size: TileLang's C target has no bfloat16.
    same_bits = declared.dtype == f"uint{8 * spec.itemsize}" and spec.torch_dtype.is_floating_point
    reshaped = declared.ndim != spec.ndim and declared.numel == spec.numel and not (declared.strides or spec.strides)
    return (declared.dtype == spec.dtype or same_bits) and (
        reshaped or (declared.shape, declared.strides) == (spec.shape, spec.strides)
    )
