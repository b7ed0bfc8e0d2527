"""Runs TileLang's passes on one request, and describes how to call the result."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilelang import tvm
from tilelang.engine.lower import lower_to_host_device_ir
from tilelang.transform.pass_config import normalize_pass_configs

from ..definition.template import as_names
from ..errors import BuildError, DefinitionError
from . import BACKENDS
from .elaborate import Program, elaborate
from .request import Descriptor, Request

_FLAGS = "tl.device_compile_flags"


@dataclass(eq=False)
class Lowered:
    request: Request
    context: Any
    pass_configs: dict[str, Any]
    flags: list[str]
    host_module: Any = None
    device_module: Any = None
    descriptor: Descriptor = field(default_factory=dict)

    @property
    def options(self) -> str:
        """Equal for kernels that can be compiled together."""
        return repr((self.request.device.arch, sorted(self.pass_configs.items()), self.flags))

    @contextmanager
    def passes(self) -> Iterator[None]:
        config = {**self.pass_configs, _FLAGS: [shlex.quote(flag) for flag in self.flags]}
        with tvm.transform.PassContext(opt_level=3, config=normalize_pass_configs(config)), self.context.target:
            yield


def lower(request: Request) -> Lowered:
    backend = BACKENDS[request.device.kind]
    context = backend.context(request.device)
    with context.target:
        program = elaborate(request)
    pass_configs = {**backend.PASS_CONFIGS, **program.pass_configs}
    flags = [word for flag in (*as_names(pass_configs.pop(_FLAGS, ())), *program.flags) for word in shlex.split(flag)]
    lowered = Lowered(request, context, pass_configs, flags)
    symbol = f"{request.op.name}_{request.key[:12]}"  # unique in a batch, and readable in a profile
    with lowered.passes():
        function = program.function.with_attr("global_symbol", symbol)
        lowered.host_module, lowered.device_module, *_ = lower_to_host_device_ir(function, context)
    lowered.descriptor = {
        "symbol": symbol,
        "template_hash": request.template.hash,
        "params": _describe_parameters(program),
    }
    if backend.TAKES_POINTERS:
        lowered.descriptor.update(_describe_c_call(program, lowered.device_module))
    else:
        _check_shared_memory(lowered)
        functions = lowered.device_module.functions.values()
        lowered.descriptor["grid_barrier"] = any(each.attrs.get("use_cooperative_groups") for each in functions)
        # Tensor maps (TMA) and L2 policies are made by functions that libtilelang registers.
        script = lowered.host_module.script()
        lowered.descriptor["needs_tilelang"] = "__tvm_tensormap" in script or "__tvm_cuda_stream" in script
    return lowered


def _describe_parameters(program: Program) -> list[dict[str, Any]]:
    described: list[dict[str, Any]] = []
    for param, slot in zip(program.function.params, program.slots, strict=True):
        if (buffer := program.function.buffer_map.get(param)) is None:
            described.append({"slot": slot, "dtype": str(param.dtype)})
        else:
            shape, strides = ([_size(size) for size in sizes] for sizes in (buffer.shape, buffer.strides))
            described.append({"slot": slot, "dtype": str(buffer.dtype), "shape": shape, "strides": strides})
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


def _check_shared_memory(lowered: Lowered) -> None:
    limit = lowered.request.device.shared_bytes_per_block
    for function in lowered.device_module.functions.values():
        needed = function.attrs.get("dyn_shared_memory_buf")
        if isinstance(needed, int | tvm.tirx.IntImm) and int(needed) > limit:
            raise BuildError(f"needs {int(needed)} bytes of shared memory, and a block has {limit}")
