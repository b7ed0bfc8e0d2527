"""The one place where autotune writes and compiles Python source.

A warm call takes a few microseconds, and loops over its arguments would add a tenth or more. So these are written out:

- `op_function`: what users call.
- `autograd_passes`: the forward and backward of an op's `autograd.Function`.
- `unrolled`: a fixed list of calls, such as a kernel's launch or a fused forward.

To read one, use `inspect.getsource(ops.batch_norm.__code__)`. Names of ours begin with an underscore, which no
argument of an op may.
"""

from __future__ import annotations

import hashlib
import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.device import KINDS
from ..core.workload import FULL_ALIGNMENT
from ..definition.calling import parameters_of
from ..definition.op import Op
from ..definition.signature import REQUIRED, Argument

# entry.py binds the other names. A hole that is filled with True or False costs nothing: Python folds it away.
_OP_FUNCTION = """\
def $name($parameters):
    if $has_route and (_routed := _route($route_keywords)) is not None:
        return (_variant_of(_routed[0]) if $is_variant else _routed[0])(**_routed[1])
    if _is_compiling() or _dispatch_modes() or _function_modes() or _is_jit_tracing():
        if (_results := _call_traced($arguments)) is not None:
            return $public_results
    _casting = $follows_autocast and _autocast_enabled()
    if _casting and not $lowers_precision:
        return _call_with_casts(_call_again, $arguments)
    if _native.call is not None and (_results := _native.call(_casting, $arguments)) is not _declined:
        return _results
    $look_up
    if _plan is None:
        $make_plan
    if _casting and _plan.through_torch is None:  # else PyTorch's own casts are quicker
        if (_cast := _plan.casts and _plan.casts($arguments)) is None:
            return _call_with_casts(_call_again, $arguments)
        [$arguments] = _cast
    _counts[_plan.source] += 1
    if _plan.through_torch is not None:
        _results = _plan.through_torch($arguments)
    elif not (_grad_enabled() and ($requires_grad)):
        _results = _plan.launch($arguments)
        return $results_not_hidden
    elif _func_transforms():
        _results = _call_transformed(_plan.source, $arguments)
    else:
        _results = _differentiable(_plan.launch, $arguments)
    return $public_results

def _call_again($arguments):
    return $name($keywords)

def _find_plan($arguments, _casting=False, _may_make=True):
    $look_up
    if _plan is None and _may_make:
        $make_plan
    return _plan
"""

# The key is finer than the workload, and much cheaper. The thread count is part of a CPU's identity.
# Whatever is added here must be added to native/src/key.h too.
_LOOK_UP = """\
try:
    _key = (
        _state.active,
        _threads(),
        _forward_ad._current_level,
        _casting and ($autocast_dtypes),
        _grad_enabled() and ($requires_grad),
        $modes_and_arguments
    )
    _plan = _plans.get(_key)
except (AttributeError, TypeError, RuntimeError):  # bad arguments: the slow path names the cause
    _key = _plan = None
"""
_MAKE_PLAN = "_plan = (_make_plan_under_autocast if _casting else _make_plan)(_key, ($arguments,))"

# The last item tells whether the storage has no memory. Most real addresses are too high to be an offset, which saves
# two calls.
_TENSOR_KEY = """\
($x.__class__, $x.shape, $x.stride(), $x.dtype, $x.device, $x.is_neg(), (_address := $x.data_ptr()) % $alignment,
    _address < 1 << 44 and _address == $x.storage_offset() * $x.itemsize)"""

# autograd.py binds the other names.
_AUTOGRAD = """\
def _forward(_ctx, _launch, $arguments):
    $check_mutated
    [$outputs] = _launch($arguments)
    _ctx.save_for_backward($values_to_save)
    _ctx.held = ($values_to_hold)
    if $returns_hidden:
        _ctx.mark_non_differentiable($hidden)
    return ($returned)

def _backward(_ctx, *_gradients):
    [$saved] = _ctx.saved_tensors
    [$held] = _ctx.held
    $protect_hidden
    _needed = _ctx.needs_input_grad  # the first is for `_launch`
    _found = _callback($callback_keywords)
    try:
        return (None, $gradients)
    except KeyError as _error:
        raise _missing(_error) from None
"""

_CHECK_MUTATED = """\
_mutates_$x = $flag and $x is not None
if _mutates_$x and $x.requires_grad:
    _refuse_mutation("$x")"""

_PROTECT_HIDDEN = """\
if _grad_enabled() and $x is not None:  # a second derivative may be taken
    $x = _refuse_derivative($x, $saved *_gradients)"""

LAYOUTS = {"shapes": "shape", "strides": "stride()", "dtypes": "dtype"}
"""What a `backward` may know of the tensor arguments without saving them."""

_UNROLLED = """\
def $name($parameters):
    $guards
    $statements
    return $result
"""


def op_function(op: Op, is_variant: bool, namespace: dict[str, Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The function that users call, and one that only finds the plan for the op's arguments, given in order."""
    arguments = ", ".join(op.names)
    keys = [*(f"_mode_{name}()" for name in op.modes), *(_key(op, each) for each in op.arguments)]
    tensors = [each for each in op.arguments if each.kind == "tensor"]
    requires_grad = " or ".join(_if_present(each, f"{each.name}.requires_grad") for each in tensors)
    look_up = _fill(
        _LOOK_UP,
        autocast_dtypes=", ".join(f"_autocasts({kind!r}) and _autocast_dtype({kind!r})" for kind in KINDS),
        requires_grad=requires_grad,
        modes_and_arguments=",\n".join(keys),
    )
    source = _fill(
        _OP_FUNCTION,
        name=op.name,
        parameters=_parameters(op.signature),
        arguments=arguments,
        keywords=_keywords(op.names),
        has_route=op.route is not None,
        route_keywords=_keywords(each.name for each in parameters_of(op.route)) if op.route else "",
        is_variant=is_variant,
        follows_autocast=op.autocast != "keep",
        lowers_precision=op.autocast == "lower",
        look_up=look_up,
        make_plan=_fill(_MAKE_PLAN, arguments=arguments),
        requires_grad=requires_grad,
        public_results=_results(range(len(op.public_names))),
        results_not_hidden=_results(map(op.output_names.index, op.public_names)),
    )
    namespace |= {f"_default_{name}": parameter.default for name, parameter in op.signature.parameters.items()}
    _execute(op.name, source, namespace)
    return namespace[op.name], namespace["_find_plan"]


def is_keyed_by_type(op: Op, argument: Argument) -> bool:
    """One plan serves all values of a run-time scalar, unless `validate` must see each."""
    validated = [each.name for each in parameters_of(op.validate)] if op.validate else []
    return argument.kind == "scalar" and argument.name not in validated


def _key(op: Op, argument: Argument) -> str:
    name = argument.name
    if argument.kind == "tensor":
        return _if_present(argument, _fill(_TENSOR_KEY, x=name, alignment=FULL_ALIGNMENT))
    if is_keyed_by_type(op, argument):
        return f"{name}.__class__"  # so that a value of the wrong type takes the slow path
    if argument.type in ("bool", "str", "float"):
        return name
    return f"(*{name},) if {name}.__class__ is [].__class__ else {name}"  # an argument may be called `list`


def _if_present(argument: Argument, expression: str) -> str:
    return f"{argument.name} is not None and {expression}" if argument.optional else expression


def _parameters(signature: inspect.Signature) -> str:
    parts: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        parts.append(name if parameter.default is REQUIRED else f"{name}=_default_{name}")
    return ", ".join(parts)


def _keywords(names: Iterable[str]) -> str:
    return ", ".join(f"{name}={name}" for name in names)


def _results(positions: Iterable[int]) -> str:
    return ", ".join(f"_results[{position}]" for position in positions) or "None"


@dataclass(frozen=True)
class Kept:
    """What a forward pass keeps for the op's `backward`, by name. An argument that the call mutated is kept as None."""

    returned: Sequence[str]  # the outputs that the pass returns
    saved: Sequence[str]  # with `save_for_backward`
    held: Sequence[str]  # as they are
    only_for: Mapping[str, Sequence[str]]  # each is kept as None unless one of those that it lists needs a gradient
    versioned: Sequence[str]  # those of `held` that `changed` reports on
    layouts: Sequence[str]  # keys of LAYOUTS
    passed: Sequence[str] | None  # the callback's keywords; None for all that there are
    constants: Mapping[str, bool]  # keywords that are the same in every call


def autograd_passes(op: Op, kept: Kept, namespace: dict[str, Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def value(name: str) -> str:
        dropped_if = [f"_mutates_{name}"] if name in op.mutates else []
        if name in kept.only_for:
            wanted = (f"{user} is not None and {user}.requires_grad" for user in kept.only_for[name])
            dropped_if.append(f"not ({' or '.join(wanted) or False})")
        return f"None if {' or '.join(dropped_if)} else {name}" if dropped_if else name

    # By its variable in the backward pass, each value that the forward pass holds.
    held = {name: value(name) for name in kept.held}
    held |= {f"_version_{x}": f"None if ({value(x)}) is None else _version({x})" for x in kept.versioned}
    # By keyword, all that the callback can get.
    offered = {name: name for name in (*kept.saved, *kept.held)}
    offered |= {f"grad_{name}": f"_gradients[{index}]" for index, name in enumerate(kept.returned)}
    offered["needs"] = f"{{_name for _name, _wanted in zip({op.names}, _needed[1:]) if _wanted}}"
    for layout in kept.layouts:
        held |= {f"_{layout}_{x}": f"None if {x} is None else {x}.{LAYOUTS[layout]}" for x in op.tensor_names}
        offered[layout] = "{" + _listed(f"{x!r}: _{layout}_{x}" for x in op.tensor_names) + "}"
    offered |= {name: repr(value) for name, value in kept.constants.items()}
    if kept.versioned:
        tests = (f"(({x!r},) if {x} is not None and _version({x}) != _version_{x} else ())" for x in kept.versioned)
        offered["changed"] = " + ".join(tests)
    saved = _listed(kept.saved)
    source = _fill(
        _AUTOGRAD,
        arguments=", ".join(op.names),
        check_mutated="\n".join(_fill(_CHECK_MUTATED, x=x, flag=flag or True) for x, flag in op.mutates.items()),
        outputs=_listed(op.output_names),
        values_to_save=_listed(map(value, kept.saved)),
        values_to_hold=_listed(held.values()),
        returns_hidden=any(name in op.hidden for name in kept.returned),
        hidden=_listed(op.hidden),
        returned=_listed(kept.returned),
        saved=saved,
        held=_listed(held),
        protect_hidden="\n".join(_fill(_PROTECT_HIDDEN, x=x, saved=saved) for x in kept.saved if x in op.hidden),
        callback_keywords=_listed(f"{x}={offered[x]}" for x in (offered if kept.passed is None else kept.passed)),
        gradients=_listed(
            f"_found[{name!r}] if _needed[{index}] else None" if name in op.tensor_names else "None"
            for index, name in enumerate(op.names, 1)
        ),
    )
    _execute(op.name, source, namespace)
    return namespace["_forward"], namespace["_backward"]


def _listed(items: Iterable[str]) -> str:
    """With a comma at the end, so that in parentheses any number of them make a tuple."""
    return " ".join(f"{item}," for item in items)


@dataclass(frozen=True)
class Source:
    """A variable, or other code that is written as it is."""

    text: str


@dataclass(frozen=True)
class Constant:
    """A value that is kept out of the source, so that launches which differ only in sizes share their lines."""

    value: Any
    label: str = ""  # for its name, where its own would tell a reader nothing


@dataclass(frozen=True)
class Call:
    """As in torch.fx, a `function` that is text names a method of the first argument."""

    function: Any
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class IfElse:
    conditions: Sequence[Any]  # all must hold
    then: Any
    otherwise: Any


Statement = tuple[str | None, Any]
"""The variable to assign, if any, and an expression: one of the classes above, a value, or a container of these."""

GUARD_FAILED = object()
GENERATED = "_autotune_generated"
"""A name among the globals of every function that is written here."""


class Namespace:
    """The globals of an unrolled function."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def name_of(self, value: Any, label: str = "") -> str:
        is_named = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        label = label or (getattr(value, "__name__", "") if is_named else type(value).__name__)
        name = self._names.setdefault(id(value), f"_{re.sub('[^a-zA-Z0-9_]', '', label).strip('_')}_{len(self._names)}")
        self.values[name] = value
        return name

    def write(self, value: Any) -> str:
        match value:
            case Source(text):
                return text
            case Constant(constant, label):
                return self.name_of(constant, label)
            case Call(str(method), [owner, *arguments], keywords):
                return self.write(Call(Source(f"{self.write(owner)}.{method}"), arguments, keywords))
            case Call(function, arguments, keywords):
                named = (f"{name}={self.write(each)}" for name, each in keywords.items())
                return f"{self.write(function)}({', '.join([*map(self.write, arguments), *named])})"
            case IfElse(conditions, then, otherwise):
                return f"{self.write(then)} if {' and '.join(map(self.write, conditions))} else {self.write(otherwise)}"
            case slice():
                return self.write(Call(slice, (value.start, value.stop, value.step)))
            case dict():
                return f"{{{', '.join(f'{self.write(key)}: {self.write(item)}' for key, item in value.items())}}}"
            case tuple():
                return f"({', '.join(map(self.write, value))}{',' * (len(value) == 1)})"
            case list():
                return f"[{', '.join(map(self.write, value))}]"
        return repr(value) if type(value) in (type(None), bool, int, str) else self.name_of(value)


def unrolled(
    name: str,
    owner: str,
    parameters: Sequence[str],
    statements: Iterable[Statement],
    result: Any,
    guards: Iterable[str] = (),
    namespace: Namespace | None = None,
) -> Callable[..., Any]:
    """A function that runs the statements and returns `result`. `owner` stands for its file in tracebacks.

    Guards are conditions over the parameters and `namespace`. If one is false, it returns `GUARD_FAILED` instead.
    """
    namespace = namespace or Namespace()
    write = namespace.write
    source = _fill(
        _UNROLLED,
        name=name,
        parameters=", ".join(parameters),
        guards="\n".join(f"if not ({guard}): return _GUARD_FAILED" for guard in guards),
        statements="\n".join(f"{target} = {write(value)}" if target else write(value) for target, value in statements),
        result=write(result),
    )
    return _execute(owner, source, {**namespace.values, "_GUARD_FAILED": GUARD_FAILED})[name]


def _fill(template: str, **holes: object) -> str:
    """A `$hole` that is alone on its line takes any number of lines, at that indentation."""

    def filled(found: re.Match[str]) -> str:
        indentation, block, inline = found.groups()
        if inline:
            return str(holes[inline])
        return "".join(f"{indentation}{line}\n" for line in str(holes[block]).splitlines())

    return re.sub(r"(?m)^( +)\$(\w+)\n|\$(\w+)", filled, template)


def _execute(owner: str, source: str, namespace: dict[str, Any]) -> dict[str, Any]:
    file = f"<autotune: {owner} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # for tracebacks and `inspect`
    namespace[GENERATED] = True
    exec(compile(source, file, "exec", dont_inherit=True), namespace)
    return namespace
