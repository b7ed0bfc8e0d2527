"""The `imports` through which a manifest finds a user's op."""

from __future__ import annotations

import os
import site
import sys
from pathlib import Path
from types import FunctionType, ModuleType

from ...core.errors import DefinitionError
from ...definition import registry
from ...definition.op import Op
from ...workers.origin import Origin


def _name_in(module: ModuleType, op: Op) -> str | None:
    """Its own, or that of an op which the same statement makes, as a fused function makes its backward."""
    ops = {name: value.definition for name, value in list(vars(module).items()) if _is_op(value)}
    names = [name for name, each in ops.items() if each.defined_in == op.defined_in]
    return min(names, key=lambda name: ops[name] is not op, default=None)


def _is_op(value: object) -> bool:
    return isinstance(value, FunctionType) and isinstance(getattr(value, "definition", None), Op)


def imports_of(op: Op) -> list[str]:
    """Paths are absolute. Raises `DefinitionError` if no import would define the op."""
    if registry.is_built_in(op):
        if registry.find(op.name) is not op:
            raise DefinitionError("an op of yours has taken this built-in op's name; to tune both, give yours another")
        return []
    origin = Origin.of(op)
    module, file = sys.modules[origin.module], Path(os.path.abspath(origin.file))
    spec = getattr(module, "__spec__", None)
    part = ""
    # A module that calls the op while it is being imported does its work at top level, as a script does.
    if origin.in_script or getattr(spec, "_initializing", False):
        name = _name_in(module, op)
        if name is None:
            raise DefinitionError(f"to be tuned, it must be defined at the top level of {file.name} or of a module")
        part = f":{name}"
    if spec is None:
        return [f"{file}{part}"]
    if any(file.is_relative_to(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())):
        return [f"{spec.name}{part}"]
    if not spec.parent:
        return [f"{file}{part}"]
    # A package's module goes by its name, so that its relative imports work, after the folder that holds the package.
    return [f"{file.parents[spec.parent.count('.') + 1]}/", f"{spec.name}{part}"]
