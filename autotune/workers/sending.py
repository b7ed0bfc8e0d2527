"""Sends a task to a runner: the op's reference and callbacks go by cloudpickle, with the values that they read now.

Templates stay behind, since a runner gets binaries. Only a reference that does not survive the trip, because it holds
a lock or calls a custom op that its file registers, makes the runner import that file.
"""

from __future__ import annotations

import copy
import importlib
import io
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch

from ..checking import switches
from ..checking.existing import KernelChecks
from ..core.device import Device
from ..core.errors import DefinitionError, is_shortage
from ..definition import registry
from ..definition.families import BUILT_IN
from ..definition.op import Op, as_results
from ..definition.reference import calls_hash, is_installed
from ..definition.tolerance import of_kernels
from ..manifest.origin import Origin
from .kernel_checks import with_kernel_checks
from .task import Task
from .witnesses import with_witnesses

Result = TypeVar("Result")

_LIBRARIES = ("autotune", BUILT_IN, "torch", "tilelang", "tvm", "tvm_ffi", "numpy")  # which may be checkouts too
_NEVER_NEEDED = ("function", "backward", "route", "rows", "torch_if_untuned", "on_new_outputs")
_NEEDED_FOR_TIMING = ("cost", "baseline", "baseline_inputs")
_default_switches = cache(switches.read)
_import = cache(Origin.load)


@dataclass(frozen=True)
class SentTask:
    name: str  # under which a runner may keep the task's tensors
    device: Device
    whole: bytes | str  # the task and its kernels' checks, or why they do not pickle
    origin: Origin | None
    without_op: bytes
    calls: str | None  # what the reference does in the caller
    switches: dict[str, Any]  # where PyTorch's are to differ from a new process's

    @classmethod
    def of(cls, task: Task, switches: dict[str, Any], is_timed: bool = True) -> SentTask:
        task, op, origin, without_op = with_witnesses(task), task.op, None, b""
        checked, others = with_kernel_checks(op, task.workload, task.device)
        try:
            whole: bytes | str = _pickled((replace(task, op=checked), others), is_timed, registry.is_built_in(op))
        except Exception as error:
            whole = f"its reference cannot be sent to a worker: {error}"
        with suppress(DefinitionError, pickle.PicklingError, AttributeError):  # it is in a notebook, say
            if not registry.is_built_in(op):
                without_op, origin = pickle.dumps({**vars(task), "op": None}), Origin.of(op)
        is_sure = all(template.is_built_in for template in op.templates)
        calls = None if is_sure else calls_hash(op, task.workload)
        return cls(uuid.uuid4().hex, task.device, whole, origin, without_op, calls, switches)

    def set_switches(self) -> None:
        switches.write(_default_switches() | self.switches)

    def open(
        self, use: Callable[[Task, Sequence[KernelChecks]], Result], on_import: Callable[[], None] = lambda: None
    ) -> Result:
        """In a runner. `use` runs the reference, so it shows whether that has survived."""
        try:
            self.set_switches()
            if isinstance(self.whole, str):
                raise DefinitionError(self.whole)
            task, others = pickle.loads(self.whole)
            return use(self._if_faithful(task), others)
        except Exception as error:
            if self.origin is None or is_shortage(error):
                raise
            on_import()
            try:
                op = _import(self.origin)  # first, since a static argument's class may be of that file
            except (Exception, SystemExit) as failure:
                raise DefinitionError(f"{error}; and importing {self.origin.file} failed: {failure}") from None
            with suppress(Exception):
                self.set_switches()
                task = Task(**{**pickle.loads(self.without_op), "op": op})
                op, others = with_kernel_checks(op, task.workload, task.device)
                return use(self._if_faithful(replace(task, op=op)), others)
            raise

    def _if_faithful(self, task: Task) -> Task:
        if self.calls and calls_hash(task.op, task.workload) != self.calls:
            raise DefinitionError("its reference reads a value that another process does not see")
        return task


def _pickled(value: Any, is_timed: bool, is_built_in: bool) -> bytes:
    """A module goes with the members that some function names, and those functions may name more."""
    names: set[str] = set()
    with nullcontext() if is_built_in else _own_code_by_value():  # which looks at each of thousands of modules
        while True:
            known, file = len(names), io.BytesIO()
            _Pickler(file, names, is_timed).dump(value)
            if len(names) == known:
                return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, names: set[str], is_timed: bool) -> None:
        super().__init__(file)
        self.names, self.is_timed = names, is_timed

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Op):
            return (
                (_built_in, (value.name,))
                if registry.is_built_in(value)
                else (object.__new__, (Op,), _without_kernels(value, self.is_timed))
            )
        if isinstance(value, FunctionType) and isinstance(op := getattr(value, "definition", None), Op):
            return (getattr, (op, "function")) if registry.is_built_in(op) else (partial, (_call_reference, op))
        if isinstance(value, torch.Tensor) and value.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("its reference holds a tensor, which cannot be read while a graph is captured")
        if isinstance(value, CodeType):
            self.names |= {*value.co_names, *(each for each in value.co_consts if isinstance(each, str))}
        if isinstance(value, ModuleType) and _is_own(value):
            members = {name: each for name, each in vars(value).items() if name in self.names and name[:2] != "__"}
            return ModuleType, (value.__name__,), members
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:  # `torch.ops` is of a subclass
            return importlib.import_module, (value.__name__,)
        if hasattr(type(value), "cache_clear") and _is_own(sys.modules.get(value.__module__)):
            return partial, (value.__wrapped__,)
        return super().reducer_override(value)


def _built_in(name: str) -> Op:
    return registry.built_in()[name]


def _call_reference(op: Op, /, *arguments: Any, **named: Any) -> Any:
    results = zip(op.output_names, as_results(op.reference(*arguments, **named)), strict=True)
    public = tuple(result for name, result in results if name not in op.hidden)
    return public[0] if len(public) == 1 else public or None


def _without_kernels(op: Op, is_timed: bool) -> dict[str, Any]:
    """Its fields, less the kernels, which do not pickle, and all else that a runner does not use."""
    templates = [copy.copy(template) for template in op.templates]
    for template in templates:
        vars(template).update(
            dict.fromkeys(("kernel", "space", "valid", "default", "covers", "params")), pass_configs={}
        )
    unused = _NEVER_NEEDED if is_timed else (*_NEVER_NEEDED, *_NEEDED_FOR_TIMING)
    fields = {name: value for name, value in vars(op).items() if name != "signature"}
    tolerance = of_kernels(op) if op.tolerance is None else op.tolerance
    return fields | dict.fromkeys(unused) | {"templates": templates, "tolerance": tolerance}


def _is_own(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    path = vars(module).get("__file__")
    return (
        isinstance(path, str)
        and path.endswith(".py")
        and not is_installed(path)
        and module.__name__.partition(".")[0] not in _LIBRARIES
    )


@contextmanager
def _own_code_by_value() -> Iterator[None]:
    before = cloudpickle.list_registry_pickle_by_value()
    modules = [each for name, each in list(sys.modules.items()) if type(each) is ModuleType and each.__name__ == name]
    own = [each for each in modules if _is_own(each) and each.__name__ not in before]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
