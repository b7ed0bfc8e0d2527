"""Sends a worker what it needs to check an op: its reference and callbacks, with the values that they read now.

Importing the op again would give the values in its file, and an op in a notebook has no file.
"""

from __future__ import annotations

import copy
import importlib
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from ..definition import registry
from ..definition.families import BUILT_IN
from ..definition.op import Op, as_results
from ..definition.reference import is_installed
from ..definition.tolerance import of_kernels

_LIBRARIES = ("autotune", BUILT_IN, "torch", "tilelang", "tvm", "tvm_ffi", "numpy")  # which may be checkouts too


def pickled(value: Any) -> bytes:
    """A module goes with the members that some function names, and those functions may name more."""
    names: set[str] = set()
    with _own_code_by_value():
        while True:
            known, file = len(names), io.BytesIO()
            _Pickler(file, names).dump(value)
            if len(names) == known:
                return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, names: set[str]) -> None:
        super().__init__(file)
        self.names = names

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Op):
            return (
                (_built_in, (value.name,))
                if registry.is_built_in(value)
                else (object.__new__, (Op,), _for_checking(value))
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


def _for_checking(op: Op) -> dict[str, Any]:
    """Its fields, less the kernels, which do not pickle, and all else that a check does not use."""
    templates = [copy.copy(template) for template in op.templates]
    for template in templates:
        vars(template).update(
            dict.fromkeys(("kernel", "space", "valid", "default", "covers", "params")), pass_configs={}
        )
    unused = (
        "function",
        "backward",
        "route",
        "rows",
        "cost",
        "baseline",
        "baseline_inputs",
        "torch_if_untuned",
        "on_new_outputs",
    )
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
