"""Runs TileLang's passes on one program, and describes how to call the result."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import tilelang.language as T
import torch
from tilelang import tvm
from tilelang.engine.lower import device_codegen_without_compile, host_codegen, lower_to_host_device_ir
from tilelang.transform.pass_config import normalize_pass_configs

from ..core.device import Device
from ..core.errors import BuildError, DefinitionError
from ..core.workload import digest, dtype_name
from . import BACKENDS, names, resources
from .clusters import waiting_for_earlier_launches
from .isolation import tilelang_at_work
from .program import FLAGS, Descriptor, Program


@dataclass(eq=False)
class Lowered:
    program: Program
    context: Any
    host_module: Any = None
    device_module: Any = None
    descriptor: Descriptor = field(default_factory=dict)

    @property
    def device(self) -> Device:
        return self.program.device

    @property
    def flags(self) -> list[str]:
        return self.program.flags

    @property
    def options(self) -> str:
        """Equal for kernels that can be compiled together."""
        program = self.program
        return repr((self.device.arch, sorted(program.pass_configs.items()), program.flags, program.unshared))

    @contextmanager
    def passes(self, *more_flags: str) -> Iterator[None]:
        flags = [shlex.quote(flag) for flag in (*self.flags, *more_flags)]
        config = {**BACKENDS[self.device.kind].PASS_CONFIGS, **self.program.pass_configs, FLAGS: flags}
        with tvm.transform.PassContext(opt_level=3, config=normalize_pass_configs(config)), self.context.target:
            yield


def lower(program: Program) -> Lowered:
    program = replace(program, function=names.fit_for_c(program.function, program.variables))
    backend = BACKENDS[program.device.kind]
    lowered = Lowered(program, backend.context(program.device))
    symbol = f"{program.op}_{program.binary_key[:12]}"  # unique in a batch, and readable in a profile
    with lowered.passes():
        function = program.function.with_attr("global_symbol", symbol)
        lowered.host_module, lowered.device_module, *_ = lower_to_host_device_ir(function, lowered.context)
    lowered.descriptor = {"symbol": symbol, "params": describe_parameters(program.function, program.slots)}
    lowered.descriptor.update(key=program.binary_key, op=program.op, program=program.key)
    if backend.TAKES_POINTERS:
        lowered.descriptor.update(_describe_c_call(program, lowered.device_module))
    else:
        lowered.device_module = waiting_for_earlier_launches(lowered.device_module)
        resources.require_launchable(resources.of_launches(lowered.device_module, ""), program.device)
        functions = lowered.device_module.functions.values()
        lowered.descriptor["grid_barrier"] = any(each.attrs.get("use_cooperative_groups") for each in functions)
        # Tensor maps (TMA) and L2 policies are made by functions that libtilelang registers.
        script = lowered.host_module.script()
        lowered.descriptor["needs_tilelang"] = "__tvm_tensormap" in script or "__tvm_cuda_stream" in script
    return lowered


def rewritten(program: Program) -> str:
    """A hash of the code that registered callbacks make of a program. Only running them tells what they do."""
    with tilelang_at_work():
        kernel = lower(program)
        with kernel.passes():
            sources = [device_codegen_without_compile(kernel.device_module, kernel.context).inspect_source()]
            if program.device.kind == "cuda":
                sources.append(host_codegen(kernel.host_module, kernel.context).inspect_source())
    return digest(sources)


def describe_parameters(function: Any, slots: Sequence[str]) -> list[dict[str, Any]]:
    """Tensors are described as PyTorch holds them."""
    described: list[dict[str, Any]] = []
    for param, slot in zip(function.params, slots, strict=True):
        if (buffer := function.buffer_map.get(param)) is None:
            described.append({"slot": slot, "dtype": str(param.dtype)})
            continue
        shape, strides = ([_size(size) for size in sizes] for sizes in (buffer.shape, buffer.strides))
        dtype = str(buffer.dtype)
        if not isinstance(getattr(torch, dtype, None), torch.dtype) or buffer.dtype.bits < 8:
            with suppress(ValueError):  # a call says that its tensor is of another dtype
                dtype = dtype_name(T.dtype(buffer.dtype).as_torch())
        described.append({"slot": slot, "dtype": dtype, "shape": shape, "strides": strides})
        if (bits := buffer.dtype.bits * buffer.dtype.lanes) < 8 and dtype != "bool":  # several share a byte
            described[-1].update(shape=[*shape[:-1], ["FloorDiv", shape[-1], 8 // bits]], strides=[], packed=True)
    return described


def _size(expression: Any) -> Any:
    """A size as JSON: a number, the name of a dynamic size, or `[operator, left, right]`."""
    if isinstance(expression, tvm.tirx.IntImm):
        return int(expression.value)
    if isinstance(expression, tvm.tirx.Var):
        return str(expression.name)
    if isinstance(expression, tvm.tirx.Cast):
        return _size(expression.value)
    operator = type(expression).__name__
    if operator not in ("Add", "Sub", "Mul", "FloorDiv", "FloorMod", "Min", "Max"):
        raise DefinitionError(f"the buffer size {expression} is not made of +, -, *, //, %, min and max")
    return [operator, _size(expression.a), _size(expression.b)]


def _describe_c_call(program: Program, module: Any) -> dict[str, Any]:
    """The C function takes what it uses, in an order of its own: parameters by index, dynamic sizes by name."""
    if len(module.functions) != 1:
        raise BuildError(f"a CPU kernel must lower to one function, not {len(module.functions)}")
    ((name, function),) = module.functions.items()
    buffers = program.function.buffer_map
    index = {
        (buffers[param].data if param in buffers else param).name: position
        for position, param in enumerate(program.function.params)
    }
    call = [[index.get(param.name, str(param.name)), str(param.dtype)] for param in function.params]
    return {"symbol": name.name_hint, "call": call}
