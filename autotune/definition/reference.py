"""Names what an op's kernels are checked against, so that a verdict lasts only as long as that stays the same."""

from __future__ import annotations

import dis
import functools
import hashlib
import sysconfig
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import is_dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..core.workload import Workload, digest
from .existing import check_options
from .op import Op

_CHECK = 2  # raise it when the check itself becomes stricter
_BY_CODE = "code-"
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or "-packages/" in path


def reference_hash(op: Op, workload: Workload) -> str:
    """Of the calls that the reference makes. Where it needs values to run, its code stands in for those."""
    if all(template.is_built_in for template in op.templates):  # the workload's key says what these compute
        return digest(_CHECK)
    others = _code([dict(op.inputs), *(check_options(template.tilelang_tuned()) for template in op.templates)], set())
    if op.compare is not None or not op.has_reference:
        others = [others, _code(op.compare, set()), op.has_reference, op.needs_majority]
    if packs := [dict(template.packs) for template in op.templates if template.packs]:  # no program shows these
        others.append(_code(packs, set()))
    if (calls := calls_hash(op, workload)) is None:
        return _BY_CODE + digest([_CHECK, _code(op.reference, set()), others])
    return digest([_CHECK, calls, others])


def is_complete(reference: str) -> bool:
    """Whether a hash has seen all that its reference reads. Code does not show a file or an environment variable."""
    return not reference.startswith(_BY_CODE)


def calls_hash(op: Op, workload: Workload) -> str | None:
    """An op that describes its outputs has not agreed to a run on meta tensors, which could crash an extension."""
    calls = None if isinstance(op.outputs, Mapping) or not op.has_reference else _calls(op, workload)
    return None if calls is None else digest(calls)


class _Calls(TorchFunctionMode):
    """Records each call on the arguments, which are meta tensors, or on what has been made of them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}  # held, so that no id is used again
        self._met = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, before = function(*args, **(kwargs or {})), self._met
        name = getattr(function, "__name__", "")
        if name != "__get__" or isinstance(result, torch.Tensor):
            name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
            call = [name, self.describe([args, kwargs or {}, result])]
            self.calls += [call] * (self._met > before)
        return result

    def describe(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_meta:
            self._met += 1
            return self._tensors.setdefault(id(value), (len(self._tensors), value))[:1]
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, dict):
            return {str(name): self.describe(item) for name, item in value.items()}
        return _constant(value)


def _calls(op: Op, workload: Workload) -> list[Any] | None:
    """Run-time scalars and dynamic sizes are no part of a workload, so each gets one fixed value."""
    workload = workload.resized(lambda name, size: 8)
    values = op.facts(workload) | {name: spec.empty("meta") for name, spec in workload.present.items()}
    values |= {
        each.name: {"bool": True, "int": 3}.get(each.type or "", 0.75) for each in op.arguments if each.kind == "scalar"
    }
    values = {name: values[name] for name in op.names}
    recorded = _Calls()
    recorded.describe(values)
    try:
        with torch.random.fork_rng(devices=[]), recorded:
            results = op.reference(**values)
    except Exception:
        return None
    return [*recorded.calls, recorded.describe(results)]


def _constant(value: Any) -> Any:
    if isinstance(value, torch.Tensor):  # reading a card's tensor would spoil a graph that is being captured
        is_readable = value.is_cpu and value.layout == torch.strided
        content = _constant(value.detach().flatten().contiguous().view(torch.uint8).numpy()) if is_readable else None
        return [list(value.shape), str(value.dtype), content]
    if hasattr(value, "tobytes") and not isinstance(value, type):  # NumPy's arrays and numbers
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, int | float | complex | str | bytes | slice | torch.dtype | None):
        return ascii(value)
    return type(value).__name__


def code_hash(*functions: Any) -> str:
    return digest([_code(function, set()) for function in functions])


def _code(value: Any, seen: set[int]) -> Any:
    """A function's instructions and the values that they name. Comments, places and local names are left out."""
    if isinstance(value, list | tuple):
        return [_code(item, seen) for item in value]
    if isinstance(value, dict):
        return {str(name): _code(item, seen) for name, item in value.items()}
    if isinstance(value, functools.partial):
        return _code([value.func, value.args, value.keywords], seen)
    if isinstance(value, CodeType):
        return [
            [each.opname, _code(each.argval, seen) if each.opcode in (*dis.hasconst, *dis.hasname) else each.arg]
            for each in dis.get_instructions(value)
        ]
    value = getattr(value, "__wrapped__", value) if callable(value) else value
    if not isinstance(value, FunctionType):
        if id(value) in seen or not _holds_settings(value):
            return _constant(value)
        seen.add(id(value))
        return _code(vars(value), seen)
    if id(value) in seen or (seen and is_installed(value.__code__.co_filename)):
        return value.__name__
    seen.add(id(value))
    names = _names(value.__code__)
    named = [value.__globals__[name] for name in names if name in value.__globals__]
    modules = [each for each in named if isinstance(each, ModuleType)]
    local = [vars(each) for each in modules if not is_installed(getattr(each, "__file__", None) or _INSTALLED[0])]
    members = [module[name] for module in local for name in names if name in module]
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return _code([value.__code__, value.__defaults__, value.__kwdefaults__, cells, named, members], seen)


def _holds_settings(value: Any) -> bool:
    return isinstance(value, SimpleNamespace | Namespace) or (
        is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type)
    )


def _names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return [name for name in (*code.co_names, *inner) if not name.startswith("__")]
