"""Decides what torch.compile's graph holds for a call: our operator, or PyTorch's own ops, which it can fuse.

It decides while Dynamo traces, on stand-ins for the tensors. So it runs nothing, fixes no symbolic size, and leaves the
answer in Dynamo's graph, which is what PyTorch's caches on disk are keyed by.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..backends import BACKENDS
from ..core import environment, torch_private
from ..core.device import Device, describe
from ..core.errors import AutotuneError, CompilerMissingError, UnsupportedError
from ..core.workload import TensorSpec, Workload, digest
from ..definition.calling import evaluate
from ..definition.families import BUILT_IN
from ..definition.op import Op
from . import dispatch, settings, watching
from .autocast import call_with_casts
from .evidence import Evidence
from .selection import Choice, backward_calls, choices
from .settings import Settings

TORCH, OPERATOR = "torch", "operator"
"""The answers. `OPERATOR` may be followed by the answers for its backward ops."""

answers = ModuleType("answers")
"""An attribute for each call that was decided. Dynamo guards on those that a graph has read, and on no others."""
_calls: dict[str, Call] = {}  # by the same names


@dataclass(frozen=True)
class Call:
    op: Op
    workload: Workload  # with a symbolic size as it is in the call that is being traced
    device: Device | None  # None if there is no back end for it
    place: torch.device
    settings: Settings
    varies: bool  # whether the graph will serve other workloads too

    @cached_property
    def is_traceable(self) -> bool:
        """Whether PyTorch's side runs on tensors without values. If not, it can still serve inside the operator."""
        op, workload = self.op, self.workload
        mode = torch_private.FakeTensorMode(allow_fallback_kernels=False)
        try:
            with mode, torch_private.without_autocast(), torch.set_grad_enabled(bool(workload.requires_grad)):
                values = op.facts(workload) | {name: spec.empty(self.place) for name, spec in workload.present.items()}
                leaves = [values[name].requires_grad_() for name in workload.requires_grad]
                results = op.run_torch({name: values[name] for name in op.names})
                if tracked := [each for each in results if each is not None and each.requires_grad]:
                    torch.autograd.grad(tracked, leaves, list(map(torch.empty_like, tracked)), allow_unused=True)
        except Exception:  # the op's own code
            return False
        return True


def why_torch(call: Call) -> str | None:
    """The policy. None keeps the operator."""
    op, device = call.op, call.device
    if environment.recordings() or any(spec.numel == 0 for spec in call.workload.present.values()):
        return None  # the operator counts calls for a recording, and knows what empty tensors give
    if not op.has_reference:
        return None
    if device is None:
        return f"there is no back end for {call.place}"
    if _loses_to_compiler(call, tuned=True):
        return "the compiler's own code is likely to be faster"
    if call.varies:
        is_kept = op.origin != BUILT_IN or call.settings.on_miss in ("tune", "error")
        return None if is_kept else "its sizes are symbolic, and its kernels are for fixed ones"
    # When the graph runs, the operator is called with gradients off.
    for needs in dict.fromkeys([call.workload.requires_grad, frozenset[str]()]):
        if (choice := choice_in_eager(op, replace(call.workload, requires_grad=needs), device, call.settings)) is None:
            return None
        if choice.source == "torch":
            return choice.reason
    if choice and choice.source != "exact" and _loses_to_compiler(call, tuned=False):
        return "it has no winner, and the compiler's own code is likely to be faster than an untuned kernel"
    return None


def _loses_to_compiler(call: Call, tuned: bool) -> bool:
    facts = {**call.op.facts(call.workload), "device": call.device, "tuned": tuned}
    return bool(evaluate(call.op.torch_if_compiled, facts))


def choice_in_eager(op: Op, workload: Workload, device: Device, active: Settings) -> Choice | None:
    """None if the call will tune the workload, or raise."""
    evidence = Evidence(op, active.cache_dir)
    with suppress(AutotuneError):
        for choice in choices(op, workload, device, active, active.on_miss, evidence=evidence):
            if choice.source == "torch" or _can_build(device):
                return choice
            if evidence.find(choice.request(op, workload, device)):
                return choice
    return None


def _can_build(device: Device) -> bool:
    with suppress(CompilerMissingError):
        BACKENDS[device.kind].require_compiler()
        return True
    return False


def _answer(call: Call) -> str:
    with watching.unwatched():
        if why_torch(call) and call.is_traceable:
            return TORCH
        calls = backward_calls(call.op, call.workload, in_graph=True)
        backward = (replace(call, op=op, workload=each) for op, each in calls)
        return " ".join([OPERATOR, *(TORCH if why_torch(each) else OPERATOR for each in backward)])


def _describe(op: Op, arguments: Sequence[Any]) -> Call | None:
    """None for arguments that the op refuses: its operator then says why."""
    given = dict(zip(op.names, arguments, strict=True))
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    with watching.unwatched():
        places = {tensor.device for tensor in tensors.values()}
        if len(places) != 1 or any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors.values()):
            return None
        place, device = places.pop(), None
        with suppress(UnsupportedError):
            device = describe(place)
        needs = frozenset(name for name, each in tensors.items() if each.requires_grad and torch.is_grad_enabled())
        try:
            workload = replace(op.workload(_as_called(op, given, place)), requires_grad=needs)
        except Exception:  # `validate` may raise anything
            return None
        return Call(op, workload, device, place, settings.current(), _varies(op, given))


def _as_called(op: Op, given: dict[str, Any], place: torch.device) -> dict[str, Any]:
    """With plain numbers, and with a `TensorSpec` for each tensor as autocast leaves it."""
    values = {name: example(value) for name, value in given.items()}
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    layouts = {name: (example(each.shape), example(each.stride()), each.dtype) for name, each in tensors.items()}
    offsets = {name: example(each.storage_offset()) * each.itemsize for name, each in tensors.items()}
    with torch_private.FakeTensorMode():
        for name, (shape, strides, dtype) in layouts.items():
            values[name] = torch.empty_strided(shape, strides, dtype=dtype, device=place)
        cast = values.values() if op.autocast == "keep" else call_with_casts(op, lambda *cast: cast, *values.values())
        return {
            name: TensorSpec.of(value, offsets[name] * (value is values[name])) if name in tensors else value
            for name, value in zip(op.names, cast, strict=True)
        }


def example(value: Any) -> Any:
    """A symbol's value in this call, with no guard. One that depends on data has none, and gets any."""
    if isinstance(value, list | tuple):
        return [example(each) for each in value]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.pytype(2) if value.node.hint is None else value.node.hint
    return value


def _varies(op: Op, given: dict[str, Any]) -> bool:
    """Whether anything that belongs to the workload's key is symbolic."""
    parts: list[Any] = []
    for name, value in given.items():
        if isinstance(value, Tensor):
            dynamic = {axis % max(value.ndim, 1) for axis in op.dynamic.get(name, ())}
            parts += [size for axis, size in enumerate(value.shape) if axis not in dynamic]
        elif name not in op.scalars:
            parts.append(value)
    return is_symbolic(parts)


def is_symbolic(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it imports SymPy, which takes a while

    if isinstance(value, list | tuple):
        return any(map(is_symbolic, value))
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and not has_static_value(value)


def reason_for_torch(op: Op, arguments: Sequence[Any]) -> str | None:
    """Why a graph holds PyTorch's ops for this call; None if it holds the operator."""
    if not settings.current().allow_torch or (call := _describe(op, arguments)) is None:
        return None
    with watching.unwatched():
        reason = why_torch(call)
        return reason if reason and call.is_traceable else None


def decide(function: Any, arguments: Sequence[Any]) -> str:
    """Sets one of `answers`, and gives its name, less the label of the settings."""
    op, active = function.definition, settings.current()
    if not active.allow_torch or (call := _describe(op, arguments)) is None:
        setattr(answers, active.label, OPERATOR)
        return ""
    workload = call.workload
    name = digest(
        [
            id(op),
            workload.key,
            workload.dynamic_sizes,
            sorted(workload.requires_grad),
            call.place,
            call.device,
            call.varies,
        ]
    )
    if active.label + name not in _calls:
        setattr(answers, active.label + name, _answer(call))
        _calls[active.label + name] = call
    return name


def op_of(name: str) -> Op:
    return _calls[name].op


def _decide_again() -> None:
    """A graph is compiled again only if one of its own answers changes, or is for settings that are not in force."""
    for name, call in list(_calls.items()):
        if call.settings is settings.current():
            setattr(answers, name, _answer(call))
        else:
            delattr(answers, name)
            del _calls[name]


dispatch.after_forgetting.append(_decide_again)

# The backward graph is traced after Dynamo, so the answers for its ops would be no part of any key on disk. This
# operator writes them into Dynamo's graph, and is gone from all later graphs.
_library = torch.library.Library("autotune_notes", "DEF")
_library.define("note(Tensor beside, str text) -> ()")
_library.impl("note", lambda beside, text: None, "CompositeImplicitAutograd")
note = torch.fx.node.has_side_effect(torch.ops.autotune_notes.note.default)
