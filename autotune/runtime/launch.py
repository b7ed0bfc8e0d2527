"""Makes the Python function that runs one kernel on one workload. Its steps are unrolled, so it takes no branches."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from ..backends import BACKENDS
from ..backends.request import Request
from ..core import torch_private
from ..core.workload import TensorSpec, Workload
from .codegen import Call, Constant, IfElse, Source, Statement, unrolled
from .kernels import Kernel
from .packing import with_packing
from .steps import Copy, Flag, New, Number, View, steps_of

Launch = Callable[..., tuple[torch.Tensor | None, ...]]
"""Takes the op's arguments in order, and returns all of its outputs. That of a kernel has its `steps`."""

Allocator = Callable[[str, TensorSpec], Callable[[], torch.Tensor]]


def make_launch(
    request: Request, kernel: Kernel, allocator: Allocator | None = None, called: Workload | None = None
) -> Launch:
    """For calls of the request's own workload, or of one that it is a view of."""
    op, device, steps = request.op, request.device, steps_of(request, kernel, called)

    def statement(step: New | Copy) -> Statement:
        if isinstance(step, Copy):
            return None, Call("copy_", [Source(step.target), Source(step.source)])
        allocate = allocator(step.slot, step.spec) if allocator and step.slot else _plain(device.torch, step.spec)
        new = Call(Constant(allocate, f"new_{step.slot or step.name}"))
        return step.name, Call("zero_", [new]) if step.is_zeroed else new

    flags = [each for each in steps.passed if isinstance(each, Flag)]
    passed = [_expression(each, BACKENDS[device.kind].TAKES_POINTERS) for each in steps.passed]
    statements: list[Statement] = [(f"_{flag.name}_flag", Call(ctypes.c_int64)) for flag in flags]
    statements += map(statement, steps.before)
    statements.append((None, Call(Constant(kernel.function, "kernel"), passed)))
    statements += map(statement, steps.after)
    if steps.mutated:
        statements.append((None, Call(torch_private.increment_version, [tuple(map(Source, steps.mutated))])))
    for name, error in flags:
        statements.append((None, IfElse([Source(f"_{name}_flag.value")], Call(raise_copy, [error]), None)))
    results = tuple(name and Source(name) for name in steps.results)
    launch = unrolled("launch", op.name, op.names, statements, results)
    if device.kind == "cuda" and torch.cuda.device_count() > 1:
        launch = partial(_on_card, device.index, launch)
    if steps.packed:  # which takes Python, so the native path gets no steps
        launch = with_packing(launch, request, steps.packed, allocator)
    vars(launch)["steps"] = None if steps.packed else steps
    return launch


def _plain(device: torch.device, spec: TensorSpec) -> Callable[[], torch.Tensor]:
    # Inductor's allocator skips PyTorch's dispatcher, and takes a third of torch.empty's time.
    if direct := torch_private.quick_allocator(device.type):
        return partial(direct, spec.shape, spec.element_strides, spec.torch_dtype)
    return partial(spec.empty, device)


def _expression(passed: Number | Flag | View, takes_pointers: bool) -> Any:
    if isinstance(passed, Number):
        return Call(passed.type, [Source(passed.name)]) if passed.name else Constant(passed.value)
    if isinstance(passed, Flag):
        return Call(ctypes.addressof, [Source(f"_{passed.name}_flag")])
    tensor: Any = Source(passed.name)
    if takes_pointers:
        return Call("data_ptr", [tensor])
    spec, declared = passed.spec, passed.declared
    if (declared.shape, declared.strides) != (spec.shape, spec.strides):
        tensor = Call("as_strided", [tensor, Constant(declared.shape), Constant(declared.element_strides)])
    return tensor if declared.dtype == spec.dtype else Call("view", [tensor, declared.torch_dtype])


def raise_copy(error: Exception) -> NoReturn:
    raise copy.copy(error)  # so that each has its own traceback


def _on_card(index: int, launch: Launch, *arguments: Any) -> tuple[torch.Tensor | None, ...]:
    """A kernel makes its tensors' card current and leaves it so."""
    if torch.cuda.current_device() == index:
        return launch(*arguments)
    with torch.cuda.device(index):
        return launch(*arguments)
