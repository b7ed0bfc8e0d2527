"""Runs a file of ops, and says where an op came from, so that a recording or another machine can find it again."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType

from ..core.errors import DefinitionError
from ..core.workload import digest
from ..definition import registry
from ..definition.op import Op
from .script import Script

_FILE_PREFIX, _SCRIPT_PREFIX = "autotune_import_", "autotune_script_"


def import_file(path: Path) -> ModuleType:
    """Run a file of ops once. Its folder goes on the import path, as a script's does."""
    path = path.resolve()
    name = _FILE_PREFIX + digest([str(path), path.read_bytes()])
    if name in sys.modules:
        for op in vars(sys.modules[name]).values():  # another file may have taken their names since
            if isinstance(definition := getattr(op, "definition", None), Op):
                registry.register(definition)
        return sys.modules[name]
    return _execute(name, path, ast.parse(path.read_bytes(), str(path)), "")


def import_from_script(path: Path, place: str | int, package: str = "") -> ModuleType:
    """Run only what defines an op of a script. `place` is the op's name there, or its line."""
    path = path.resolve()
    script = Script(path.read_bytes(), str(path))
    line = script.line_of(place) if isinstance(place, str) else place
    if line is None:
        raise DefinitionError(f"{path.name} does not define {place} at its top level")
    arguments, sys.argv = sys.argv, [str(path)]  # a script that parses its flags must not see ours
    try:
        return _execute(_SCRIPT_PREFIX + digest([str(path), line]), path, script.needed_for(line), package)
    finally:
        sys.argv = arguments


def _execute(name: str, path: Path, tree: ast.Module, package: str) -> ModuleType:
    if str(path.parent) not in sys.path and not package:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(path), package
    try:
        exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


@dataclass(frozen=True)
class Origin:
    op: str
    module: str
    file: str
    package: str
    line: int
    search_path: tuple[str, ...]

    @classmethod
    def of(cls, op: Op) -> Origin:
        module, line = op.defined_in
        file = getattr(sys.modules.get(module), "__file__", None)
        if not file or not Path(file).is_file():
            raise DefinitionError(f"{op.name} must be defined in a file, for a manifest to name it")
        origin = cls(op.name, module, file, sys.modules[module].__package__ or "", line, tuple(sys.path))
        if origin.in_script:
            top_level_name(op)  # without one, its line is a call such as `main()`, which must not be run again
        return origin

    @property
    def in_script(self) -> bool:
        return self.module in ("__main__", "__mp_main__") or self.module.startswith(_SCRIPT_PREFIX)

    def load(self) -> Op:
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        path = Path(self.file)
        if self.in_script:
            import_from_script(path, self.line, self.package)
        elif self.module.startswith(_FILE_PREFIX) or not _importable(self.module, path):
            import_file(path)
        else:
            importlib.import_module(self.module)
        if self.module.partition(".")[0] == registry.BUILT_IN:
            return registry.built_in()[self.op]
        if self.op not in registry.names() or registry.is_built_in(registry.find(self.op)):
            raise DefinitionError(f"importing {self.file} does not define {self.op} at its top level")
        return registry.find(self.op)


def top_level_name(op: Op) -> str:
    """Its own, or that of an op which the same statement makes, as a fused function makes its backward."""
    module = sys.modules[op.defined_in[0]]
    functions = {name: value for name, value in list(vars(module).items()) if isinstance(value, FunctionType)}
    ops = {
        name: each for name, value in functions.items() if isinstance(each := getattr(value, "definition", None), Op)
    }
    if not (names := [name for name, each in ops.items() if each.defined_in == op.defined_in]):
        file = Path(module.__file__ or "").name
        raise DefinitionError(
            f"to be tuned from a manifest, it must be defined at the top level of {file} or of a module"
        )
    return min(names, key=lambda name: ops[name] is not op)


def _importable(module: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path.resolve()
