"""Writes the Python function that runs one kernel on one workload: allocate, call, return.

It is generated so that a warm call does no lookups and takes no branches.
"""

from __future__ import annotations

import copy
import ctypes
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ..backends import BACKENDS
from ..backends.request import Request
from ..core import torch_private
from ..core.errors import DefinitionError, MismatchError
from ..core.workload import TensorSpec
from .kernels import Kernel

Launch = Callable[..., tuple[torch.Tensor | None, ...]]
"""Takes the op's arguments in order, and returns all of its outputs."""

Allocator = Callable[[str, TensorSpec], Callable[[], torch.Tensor]]

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": min,
    "Max": max,
}


def define(name: str, parameters: str, body: list[str], namespace: dict[str, Any]) -> Callable[..., Any]:
    source = "\n    ".join([f"def {name}({parameters}):", *body])
    exec(compile(source, f"<autotune {name}>", "exec"), namespace)
    return namespace[name]


def _plain_allocator(device: torch.device, slot: str, spec: TensorSpec) -> Callable[[], torch.Tensor]:
    # Inductor's allocator skips PyTorch's dispatcher, and takes a third of torch.empty's time.
    if direct := torch_private.quick_allocator(device.type):
        return partial(direct, spec.shape, spec.element_strides, spec.torch_dtype)
    return partial(spec.empty, device)


def make_launch(request: Request, kernel: Kernel, allocator: Allocator | None = None) -> Launch:
    op, template, device = request.op, request.template, request.device
    allocate = allocator or partial(_plain_allocator, device.torch)
    params = kernel.descriptor["params"]
    outputs = {name: spec for name, spec in request.outputs.items() if spec is not None}
    given = {**request.workload.present, **outputs}
    specs = template.laid_out(request.workload, given)
    for param in params:
        if "shape" in param and param["slot"] in request.sizes:
            specs[param["slot"]] = TensorSpec(request.sizes[param["slot"]], param["dtype"])
    sizes = _dynamic_sizes(params, specs)
    namespace: dict[str, Any] = {"_kernel": kernel.function, "_torch": torch}
    namespace.update(_flag=ctypes.c_int64, _address=ctypes.addressof)
    before: list[str] = []
    after: list[str] = []
    passed: list[str] = []

    for param in params:
        slot = param["slot"]
        if "shape" not in param:
            converted = f"{'float' if 'float' in param['dtype'] else 'int'}({slot})"
            passed.append(str(request.sizes.get(slot, converted)))
            continue
        shape = tuple(_evaluate(size, sizes) for size in param["shape"])
        if slot in template.raises:  # a tensor would take ten times as long to make, zero and read
            if math.prod(shape) != 1:
                raise DefinitionError(f"the template {template.name} must declare {slot} with one element")
            before.append(f"_{slot}_flag = _flag()")
            passed.append(f"_address(_{slot}_flag)")
            continue
        spec = specs.setdefault(slot, TensorSpec(shape, param["dtype"]))
        variable = f"_{slot}_buffer" if spec != given.get(slot) else slot
        if slot not in request.workload.present:
            namespace[f"_new_{slot}"] = allocate(slot, spec)
            before.append(f"{variable} = _new_{slot}(){'.zero_()' if slot in template.zeroed else ''}")
            if slot in outputs and variable != slot:
                namespace[f"_laid_out_{slot}"] = _plain_allocator(device.torch, slot, outputs[slot])
                after.append(f"{slot} = _laid_out_{slot}().copy_({variable})")
        elif variable != slot:
            namespace[f"_new_{slot}"] = _plain_allocator(device.torch, slot, spec)
            before.append(f"{variable} = _new_{slot}().copy_({slot})")
            if slot in op.mutated(request.workload):
                after.append(f"{slot}.copy_({variable})")
        views = _views(template.name, spec, param, shape, sizes)
        passed.append(f"{variable}.data_ptr()" if BACKENDS[device.kind].TAKES_POINTERS else variable + views)

    if "call" in kernel.descriptor:
        passed = [passed[item] if isinstance(item, int) else str(sizes[item]) for item, _ in kernel.descriptor["call"]]
    if mutated := op.mutated(request.workload):
        namespace["_bump"] = torch_private.increment_version
        after.append(f"_bump(({', '.join(mutated)},))")
    for slot, error in template.raises.items():
        namespace[f"_error_{slot}"] = partial(copy.copy, error)  # each raise has its own traceback
        after.append(f"if _{slot}_flag.value: raise _error_{slot}()")
    results = "".join(f"{name if name in outputs else None}, " for name in request.outputs)
    body = [*before, f"_kernel({', '.join(passed)})", *after, f"return ({results})"]
    launch = define("_launch", ", ".join(op.names), body, namespace)
    return (
        partial(_on_card, device.index, launch) if device.kind == "cuda" and torch.cuda.device_count() > 1 else launch
    )


def _on_card(index: int, launch: Launch, *arguments: Any) -> tuple[torch.Tensor | None, ...]:
    """A kernel makes its tensors' card current and leaves it so."""
    if torch.cuda.current_device() == index:
        return launch(*arguments)
    with torch.cuda.device(index):
        return launch(*arguments)


def _dynamic_sizes(params: list[dict[str, Any]], specs: Mapping[str, TensorSpec]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for param in params:
        if "shape" in param and (spec := specs.get(param["slot"])):
            if len(param["shape"]) == spec.ndim:
                pairs = [*zip(param["shape"], spec.shape, strict=True)]
                pairs += zip(param["strides"], spec.element_strides, strict=False)
                sizes = {name: size for name, size in pairs if isinstance(name, str)} | sizes
            elif len(names := [size for size in param["shape"] if not isinstance(size, int)]) == 1:
                fixed = math.prod(size for size in param["shape"] if isinstance(size, int))
                if isinstance(names[0], str):
                    sizes.setdefault(names[0], spec.numel // max(fixed, 1))
    return sizes


def _evaluate(size: Any, sizes: Mapping[str, int]) -> int:
    if isinstance(size, list):
        return _OPERATORS[size[0]](_evaluate(size[1], sizes), _evaluate(size[2], sizes))
    if isinstance(size, str) and size not in sizes:
        raise DefinitionError(f"the dynamic size {size} is no dimension of an argument or an output")
    return sizes[size] if isinstance(size, str) else size


def _views(
    template: str, spec: TensorSpec, param: dict[str, Any], shape: tuple[int, ...], sizes: dict[str, int]
) -> str:
    """The calls that give a tensor the kernel's shape and dtype. CPU kernels check nothing, so all is checked here."""
    strides = tuple(_evaluate(stride, sizes) for stride in param["strides"]) or None
    declared = TensorSpec(shape, param["dtype"], strides)
    # An unsigned parameter takes the bits of a float of its size: TileLang's C target has no bfloat16.
    same_bits = declared.dtype == f"uint{8 * spec.itemsize}" and spec.torch_dtype.is_floating_point
    reshaped = declared.ndim != spec.ndim and declared.numel == spec.numel and not (declared.strides or spec.strides)
    if not (declared.dtype == spec.dtype or same_bits) or not (
        reshaped or (declared.shape, declared.strides) == (spec.shape, spec.strides)
    ):
        raise MismatchError(
            f"the template {template} declares {param['slot']} as {declared.to_json()}, not {spec.to_json()}"
        )
    return (f".view({shape})" if reshaped else "") + (f".view(_torch.{declared.dtype})" if same_bits else "")
