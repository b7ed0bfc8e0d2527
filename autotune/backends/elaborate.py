"""Turns a template, in any of TileLang's styles, into a plain `prim_func` whose buffers we all allocate."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tilelang.jit import JITImpl, JITKernel
from tvm.script.ir_builder import IRBuilder

from ..definition.calling import call_by_name
from ..definition.template import as_names
from ..errors import DefinitionError, suggest
from ..workload import Dynamic, TensorSpec, Workload
from .request import Request

_MOST_FACTORIES = 4


@dataclass
class Program:
    function: Any
    slots: list[str]  # the argument, output or scratch buffer behind each parameter
    pass_configs: dict[str, Any]
    flags: list[str]


def elaborate(request: Request) -> Program:
    template = request.template
    knobs = request.knobs
    own_pass_configs = knobs.pop("pass_configs", None) or {}  # as in TileLang's own tuner
    symbols: dict[str, Any] = {}
    inputs = {
        name: _with_symbols(value, symbols)
        for name, value in template.kernel_inputs(request.workload, request.device, knobs).items()
    }
    made, options, asked = template.load(), None, _parameter_names(template.params)
    for _ in range(_MOST_FACTORIES):
        made = getattr(made, "jit_impl", made)
        if isinstance(made, tvm.tirx.PrimFunc) or not callable(made):
            break
        if isinstance(made, JITKernel):
            made, options = made.prim_func, made
        elif isinstance(made, JITImpl):
            asked |= _parameter_names(made.func.orig_func)
            made, options = _trace(made, inputs, request), made
        else:
            asked |= _parameter_names(made)
            made = call_by_name(made, inputs)
    if not isinstance(made, tvm.tirx.PrimFunc):
        raise DefinitionError(f"the template {template.name} must return a prim_func or a jit kernel, not {made!r}")
    if "**" not in asked and (unused := sorted(knobs.keys() - asked)):
        raise DefinitionError(f"the template {template.name} takes no knob {unused[0]!r}; {suggest(unused[0], asked)}")

    _name_apart(made)
    attrs = made.attrs or {}
    out_idx = attrs.get("tilelang_out_idx") or getattr(options, "out_idx", None) or []
    names = [made.buffer_map[param].name if param in made.buffer_map else param.name for param in made.params]
    scalars = {name for name, param in zip(names, made.params, strict=True) if param not in made.buffer_map}
    outputs = [names[int(index)] for index in ([out_idx] if isinstance(out_idx, int) else out_idx)]
    slots = _match(names, scalars, outputs, request)
    for name, spec in request.outputs.items():
        if spec is not None and name not in slots:
            raise DefinitionError(f"the template {template.name} has no parameter for the output {name}")

    present = [slot is not None for slot in slots]
    pass_configs = {
        **dict(attrs.get("tilelang_pass_configs") or {}),
        **(getattr(options, "pass_configs", None) or {}),
        **template.pass_configs,
        **own_pass_configs,
    }
    flags = [*(attrs.get("tilelang_compile_flags") or ()), *as_names(getattr(options, "compile_flags", None) or ())]
    return Program(
        _keep_parameters(made, present).without_attr("tilelang_out_idx"),
        [slot for slot in slots if slot is not None],
        {str(getattr(name, "value", name)): value for name, value in pass_configs.items()},
        [*map(str, flags), *template.compile_flags],
    )


def _name_apart(function: Any) -> None:
    """Parameters are found by name, and TileLang renames one after any variable that holds it or an alias of it."""
    taken = set()
    for position, param in enumerate(function.params):
        parameter = function.buffer_map.get(param, param)
        name = parameter.name if parameter.name not in taken else f"{parameter.name}_{position}"
        if name != parameter.name or name != getattr(parameter, "data", parameter).name:
            IRBuilder.name(name, parameter)
        taken.add(name)


def _parameter_names(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values() if function else ()
    return {"**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters}


def _with_symbols(value: Any, symbols: dict[str, Any]) -> Any:
    if isinstance(value, Dynamic):
        return symbols.setdefault(value.name, T.dynamic(value.name))
    if isinstance(value, TensorSpec):
        spec = TensorSpec(_with_symbols(value.shape, symbols), value.dtype, None, value.align)
        object.__setattr__(spec, "strides", value.strides)
        return spec
    if isinstance(value, Workload):
        return replace(value, tensors={name: _with_symbols(spec, symbols) for name, spec in value.tensors.items()})
    if isinstance(value, list | tuple):  # a jit kernel's arguments must be hashable
        return tuple(_with_symbols(item, symbols) for item in value)
    return value


def _trace(kernel: JITImpl, inputs: Mapping[str, Any], request: Request) -> Any:
    """An eager-style kernel reads its sizes from example tensors; every other parameter is given by name."""
    run_time = kernel.func.tensor_args
    scalars = {name for name, declared in run_time.items() if isinstance(declared, tvm.tirx.Var)}
    scalars -= {name for name in scalars if run_time[name].dtype == "handle"}  # tensors annotated in the body
    specs = request.template.laid_out(request.workload, {**request.workload.tensors, **request.outputs})
    slots = _match(list(run_time), scalars, (), request)
    arguments = {name: specs[slot].empty("meta") for name, slot in zip(run_time, slots, strict=True) if slot in specs}
    for name, parameter in kernel.signature.parameters.items():
        if name in run_time or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        if name in inputs:
            arguments[name] = inputs[name]
        elif parameter.default is parameter.empty:
            raise DefinitionError(
                f"the kernel {request.template.name} needs {name!r}: make it a knob, or give it through params="
            )
    return kernel.get_tir(**arguments)


def _match(
    names: Sequence[str], scalars: Collection[str], outputs: Sequence[str], request: Request
) -> list[str | None]:
    """The slot of each kernel parameter, by name and else by order; None for an absent optional tensor."""
    op, template = request.op, request.template
    specs = {**request.workload.tensors, **request.outputs}
    known = [*op.names, *op.output_names, *template.scratch, *request.sizes]
    if template.arguments is not None:
        if len(template.arguments) < len(names):
            raise DefinitionError(f"{template.name}: arguments= needs an entry for each of {', '.join(names)}")
        for slot in template.arguments:
            if slot not in known:
                raise DefinitionError(f"{template.name}: arguments= names {slot!r}; {suggest(slot, known)}")
        slots = dict(zip(names, template.arguments, strict=False))
    else:
        spellings = {slot.lower(): slot for slot in known} | {slot: slot for slot in known}
        slots = {name: same for name in names if (same := spellings.get(name) or spellings.get(name.lower()))}
        for name in [*outputs, *names]:
            if name in slots:
                continue
            pool = op.scalars if name in scalars else op.output_names if name in outputs else specs
            free = [slot for slot in known if slot in pool and slot not in slots.values() and specs.get(slot, True)]
            if not free:
                raise DefinitionError(
                    f"{template.name}: nothing of {op.name} is left for the kernel's parameter {name}; "
                    "list it in scratch=, or set arguments="
                )
            slots[name] = free[0]
    return [slots[name] if specs.get(slots[name], True) else None for name in names]


def _keep_parameters(function: Any, keep: Sequence[bool]) -> Any:
    if all(keep):
        return function
    params = [param for param, kept in zip(function.params, keep, strict=True) if kept]
    buffers = {param: function.buffer_map[param] for param in params if param in function.buffer_map}
    return tvm.tirx.PrimFunc(params, function.body, function.ret_type, buffers, function.attrs)
