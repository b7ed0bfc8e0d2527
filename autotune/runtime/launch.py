"""Makes the function that runs one kernel on one workload: allocate, call, return.

All that it must do is decided here, as a list of calls. That list is unrolled, so a warm call takes no branches.
"""

from __future__ import annotations

import copy
import ctypes
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch

from ..backends import BACKENDS
from ..backends.request import Request
from ..core import torch_private
from ..core.errors import DefinitionError, MismatchError
from ..core.workload import TensorSpec
from .codegen import Call, Constant, IfElse, Source, Statement, unrolled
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
    mutated = op.mutated(request.workload)
    before: list[Statement] = []
    after: list[Statement] = []
    passed: list[Any] = []  # for each of the kernel's parameters

    for param in params:
        slot = param["slot"]
        if "shape" not in param:
            number = float if "float" in param["dtype"] else int
            size = request.sizes.get(slot)
            passed.append(Call(number, [Source(slot)]) if size is None else Constant(number(size)))
            continue
        shape = tuple(_evaluate(size, sizes) for size in param["shape"])
        if slot in template.raises:  # a tensor would take ten times as long to make, zero and read
            if math.prod(shape) != 1:
                raise DefinitionError(f"the template {template.name} must declare {slot} with one element")
            before.append((f"_{slot}_flag", Call(ctypes.c_int64)))
            passed.append(Call(ctypes.addressof, [Source(f"_{slot}_flag")]))
            continue
        spec = specs.setdefault(slot, TensorSpec(shape, param["dtype"]))
        # Where the kernel takes another layout than the caller's, it works on a buffer, which is copied in or out.
        tensor = Source(slot)
        buffer = tensor if spec == given.get(slot) else Source(f"_{slot}_buffer")
        if slot not in request.workload.present:
            new = Call(Constant(allocate(slot, spec), f"new_{slot}"))
            before.append((buffer.text, Call("zero_", [new]) if slot in template.zeroed else new))
            if slot in outputs and buffer != tensor:
                after.append((slot, Call("copy_", [Call(_plain_allocator(device.torch, slot, outputs[slot])), buffer])))
        elif buffer != tensor:
            before.append((buffer.text, Call("copy_", [Call(_plain_allocator(device.torch, slot, spec)), tensor])))
            if slot in mutated:
                after.append((None, Call("copy_", [tensor, buffer])))
        view = _as_declared(buffer, template.name, spec, param, shape, sizes)
        passed.append(Call("data_ptr", [buffer]) if BACKENDS[device.kind].TAKES_POINTERS else view)

    if "call" in kernel.descriptor:
        order = [item for item, _ in kernel.descriptor["call"]]
        passed = [passed[item] if isinstance(item, int) else Constant(sizes[item]) for item in order]
    if mutated:
        after.append((None, Call(torch_private.increment_version, [tuple(map(Source, mutated))])))
    for slot, error in template.raises.items():
        after.append((None, IfElse([Source(f"_{slot}_flag.value")], Call(_raise, [error]), None)))
    statements = [*before, (None, Call(Constant(kernel.function, "kernel"), passed)), *after]
    results = tuple(Source(name) if name in outputs else None for name in request.outputs)
    launch = unrolled("launch", op.name, op.names, statements, results)
    return (
        partial(_on_card, device.index, launch) if device.kind == "cuda" and torch.cuda.device_count() > 1 else launch
    )


def _raise(error: Exception) -> NoReturn:
    raise copy.copy(error)  # so that each has its own traceback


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


def _as_declared(
    tensor: Any, template: str, spec: TensorSpec, param: dict[str, Any], shape: tuple[int, ...], sizes: dict[str, int]
) -> Any:
    """A view of the tensor with the kernel's shape and dtype. CPU kernels check nothing, so all is checked here."""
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
    if reshaped:
        tensor = Call("view", [tensor, Constant(shape)])
    return Call("view", [tensor, declared.torch_dtype]) if same_bits else tensor
