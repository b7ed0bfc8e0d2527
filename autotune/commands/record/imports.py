"""The `imports` through which a manifest finds a user's op."""

from __future__ import annotations

import os
import site
import sys
from pathlib import Path

from ...core.errors import DefinitionError
from ...definition import registry
from ...definition.op import Op
from ...manifest.origin import Origin, top_level_name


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
        part = f":{top_level_name(op)}"
    if spec is None:
        return [f"{file}{part}"]
    if any(file.is_relative_to(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())):
        return [f"{spec.name}{part}"]
    if not spec.parent:
        return [f"{file}{part}"]
    # A package's module goes by its name, so that its relative imports work, after the folder that holds the package.
    return [f"{file.parents[spec.parent.count('.') + 1]}/", f"{spec.name}{part}"]
