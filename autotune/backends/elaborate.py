"""Turns a template, in any of TileLang's styles, into a plain `prim_func` whose buffers we all allocate."""

from __future__ import annotations

import inspect
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import tilelang.language as T
from tilelang import tvm
from tilelang.jit import JITImpl, JITKernel

from ..core.errors import DefinitionError, MismatchError, suggest
from ..core.workload import Dynamic, TensorSpec, Workload, digest
from ..definition import existing
from ..definition.calling import call_by_name
from ..definition.families import BUILT_IN
from ..definition.options import as_names
from . import BACKENDS, headers, names, structure
from .isolation import tilelang_at_work
from .program import FLAGS, Program

if TYPE_CHECKING:
    from .request import Request

_MOST_FACTORIES = 4
_DIRECTIVE = re.compile(r"^\s*#", re.MULTILINE)


def trace(request: Request) -> Program:
    with tilelang_at_work(), BACKENDS[request.device.kind].context(request.device).target:
        return _elaborate(request)


def _elaborate(request: Request) -> Program:
    template = request.template
    made, options, own_pass_configs = _make(request)
    names.tell_parameters_apart(made)
    attrs = made.attrs or {}
    out_idx = attrs.get("tilelang_out_idx") or getattr(options, "out_idx", None)
    called = [made.buffer_map[param].name if param in made.buffer_map else param.name for param in made.params]
    scalars = {name for name, param in zip(called, made.params, strict=True) if param not in made.buffer_map}
    places = [int(index) for index in ([out_idx] if isinstance(out_idx, int) else out_idx or ())]
    matched = _match(called, scalars, [called[index] for index in places], request)
    for name, spec in request.outputs.items():
        if spec is not None and name not in matched:
            raise DefinitionError(f"the template {template.name} has no parameter for the output {name}")

    given = {
        **dict(attrs.get("tilelang_pass_configs") or {}),
        **(getattr(options, "pass_configs", None) or {}),
        **template.pass_configs,
        **own_pass_configs,
    }
    pass_configs = {str(getattr(name, "value", name)): value for name, value in given.items()}
    pass_configs.pop("tl.cuda_compiler", None)  # NVRTC cannot list the headers that it reads
    lines = [
        *as_names(pass_configs.pop(FLAGS, ())),
        *(attrs.get("tilelang_compile_flags") or ()),
        *as_names(getattr(options, "compile_flags", None) or ()),
        *template.compile_flags,
    ]
    flags = [word for line in lines for word in shlex.split(str(line))]

    function = _keep_parameters(made, [slot is not None for slot in matched])
    for name in ("tilelang_out_idx", "tilelang_pass_configs", "tilelang_compile_flags"):
        function = function.without_attr(name)
    slots = [slot for slot in matched if slot is not None]
    # Plain scratch is left out: it has no size of its own, and can only borrow one by name.
    sized = (
        param
        for param, slot in zip(function.params, slots, strict=True)
        if slot not in template.scratch or slot in request.sizes
    )
    names.tell_sizes_apart(function.buffer_map[param] for param in sized if param in function.buffer_map)
    body, texts, variables = structure.structure_of(function)
    # Neither a scratch buffer's name nor the place of the headers changes what is computed.
    roles = [
        [template.scratch.index(each) if each in template.scratch else each, each in template.zeroed] for each in slots
    ]
    key = digest([body, roles, pass_configs, headers.split_flags(flags)[1]])
    unshared = [key] if any("__global__" in text for text in texts) else sorted(filter(_DIRECTIVE.search, texts))
    if template.is_built_in:  # their preludes agree with each other, and tell nothing of a user's
        unshared = [BUILT_IN]
    outputs = [slot for index in places if (slot := matched[index])]
    op, device, binary_key = request.op.name, request.device, request.binary_key(key)
    return Program(function, op, device, slots, pass_configs, flags, key, binary_key, outputs, unshared, variables)


def _make(request: Request) -> tuple[Any, Any, Mapping[str, Any]]:
    """The `prim_func`, the jit object that it came from if any, and the config's own pass configs."""
    template, knobs = request.template, request.knobs
    own_pass_configs = knobs.pop("pass_configs", None) or {}  # as in TileLang's own tuner
    facts, params = template.kernel_inputs(request.workload, request.device, knobs)
    symbols: dict[str, Any] = {}
    inputs = {name: _with_symbols(value, symbols) for name, value in (facts | params).items()}
    made, options, asked = template.load(), None, set()
    for _ in range(_MOST_FACTORIES):
        _refuse_what_is_dropped(made, request)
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
    readers = {name for each in (template.params, *template.packs.values()) for name in _parameter_names(each)}
    for what, offered, taken in ("knob", knobs, asked | readers), ("param", params, asked):
        if "**" not in taken and (unused := sorted(offered.keys() - taken)):
            raise DefinitionError(
                f"the template {template.name} takes no {what} {unused[0]!r}; {suggest(unused[0], taken)}"
            )
    return made, options, own_pass_configs


def _refuse_what_is_dropped(kernel: Any, request: Request) -> None:
    op, template, device = request.op, request.template, request.device
    kind, capability = existing.target_of(kernel)
    if kind not in (None, device.kind) or capability not in (None, existing.capability(device.arch)):
        wanted = f"sm_{capability}" if capability else kind
        raise MismatchError(f"the target of {template.name} is {wanted}, and this call is on {device.model}")
    if kernel is template.load():
        return
    # A factory's product exists only once it is traced, and the inputs and tolerances are settled before that.
    instead = {
        "supply_prog": op.inputs,
        **dict.fromkeys(("rtol", "atol", "max_mismatched_ratio"), op.tolerance is not None),
    }
    if dropped := [name for name in existing.check_options(kernel) if not instead.get(name)]:
        raise DefinitionError(
            f"{template.name}: {dropped[0]} is honoured only on a kernel that is given to Template as it is; "
            "say the same with the op's reference, inputs= or tolerance="
        )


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
    specs |= _packed_specs(request)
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


def _packed_specs(request: Request) -> dict[str, TensorSpec]:
    workload, offered = request.workload, {**request.op.facts(request.workload), "device": request.device}
    offered |= request.knobs | {name: spec.empty("meta") for name, spec in workload.present.items()}
    packs = {name: pack for name, pack in request.template.packs.items() if name in workload.present}
    return {name: TensorSpec.of(call_by_name(pack, offered)).packed() for name, pack in packs.items()}


def _match(
    called: Sequence[str], scalars: Collection[str], outputs: Sequence[str], request: Request
) -> list[str | None]:
    """The slot of each kernel parameter, by name and else by order; None for an absent optional tensor."""
    op, template = request.op, request.template
    specs = {**request.workload.tensors, **request.outputs}
    known = [*op.names, *request.outputs, *template.scratch, *request.sizes]
    if template.arguments is not None:
        if len(template.arguments) < len(called):
            raise DefinitionError(f"{template.name}: arguments= needs an entry for each of {', '.join(called)}")
        for slot in template.arguments:
            if slot not in known:
                raise DefinitionError(f"{template.name}: arguments= names {slot!r}; {suggest(slot, known)}")
        slots = dict(zip(called, template.arguments, strict=False))
    else:
        slots = {}
        for spell in (str, str.lower):
            for name in called:
                # What the kernel marks as a result is never the caller's input, whatever it is called.
                free = [
                    each
                    for each in known
                    if each not in slots.values()
                    and not (name in outputs and each in op.names and each not in op.mutates)
                ]
                if name not in slots and (same := [each for each in free if spell(each) == spell(name)]):
                    slots[name] = same[0]
        for name in [*outputs, *called]:
            if name in slots:
                continue
            pool = op.scalars if name in scalars else request.outputs if name in outputs else specs
            free = [slot for slot in known if slot in pool and slot not in slots.values() and specs.get(slot, True)]
            if not free:
                raise DefinitionError(
                    f"{template.name}: nothing of {op.name} is left for the kernel's parameter {name}; "
                    "list it in scratch=, or set arguments="
                )
            slots[name] = free[0]
    return [slots[name] if specs.get(slots[name], True) else None for name in called]


def _keep_parameters(function: Any, keep: Sequence[bool]) -> Any:
    if all(keep):
        return function
    params = [param for param, kept in zip(function.params, keep, strict=True) if kept]
    buffers = {param: function.buffer_map[param] for param in params if param in function.buffer_map}
    return tvm.tirx.PrimFunc(params, function.body, function.ret_type, buffers, function.attrs)
