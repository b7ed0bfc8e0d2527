"""The `imports` through which a manifest finds a user's op."""

from __future__ import annotations

import os
import site
import sys
from pathlib import Path

from ..definition.op import Op
from ..definition.registry import BUILT_IN
from ..errors import DefinitionError
from ..workers.origin import Origin


def imports_of(op: Op) -> list[str]:
    """Paths are absolute. Raises `DefinitionError` if no import would define the op."""
    if op.defined_in[0].partition(".")[0] == BUILT_IN:
        return []
    origin = Origin.of(op)
    module, file = sys.modules[origin.module], Path(os.path.abspath(origin.file))
    spec = getattr(module, "__spec__", None)
    part = ""
    # A module that calls the op while it is being imported does its work at top level, as a script does.
    if origin.in_script or getattr(spec, "_initializing", False):
        name = next((name for name, value in list(vars(module).items()) if value is op.function), None)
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
