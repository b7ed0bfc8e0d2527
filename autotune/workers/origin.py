"""Finds an op again in another process. TileLang's objects do not pickle, so workers import it."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ..definition import registry
from ..definition.op import Op
from ..errors import DefinitionError
from ..workload import digest

_FILE_PREFIX = "autotune_import_"


def import_file(path: Path) -> ModuleType:
    """Run a file of ops once. Its folder goes on the import path, as a script's does."""
    path = path.resolve()
    name = _FILE_PREFIX + digest([str(path), path.read_text(errors="replace")])
    if name in sys.modules:
        for op in vars(sys.modules[name]).values():  # another file may have taken their names since
            if isinstance(definition := getattr(op, "definition", None), Op):
                registry.register(definition)
        return sys.modules[name]
    return _execute(name, path, ast.parse(path.read_bytes(), str(path)), "")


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
            raise DefinitionError(f"{op.name} must be defined in a file to be tuned, since workers import it")
        return cls(op.name, module, file, sys.modules[module].__package__ or "", line, tuple(sys.path))

    def load(self) -> Op:
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        path = Path(self.file)
        if self.module == "__main__":
            _execute("autotune_script", path, self._definitions(ast.parse(path.read_bytes(), self.file)), self.package)
        elif self.module.startswith(_FILE_PREFIX) or not _importable(self.module, path):
            import_file(path)
        else:
            importlib.import_module(self.module)
        if self.op not in registry.names():
            raise DefinitionError(
                f"importing {self.file} does not define {self.op}; to be tuned, an op must be at top level"
            )
        return registry.find(self.op)

    def _definitions(self, script: ast.Module) -> ast.Module:
        """A script up to the op, and after it only what defines names: its work must not be done again."""

        def defines(statement: ast.stmt) -> bool:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                return all(
                    not isinstance(node, ast.Call | ast.Name) for node in ast.walk(statement.value or ast.Pass())
                )
            return isinstance(statement, ast.Import | ast.ImportFrom) or (
                isinstance(statement, ast.FunctionDef)
                and not any("Template" in ast.unparse(part) for part in statement.decorator_list)
            )

        def starts(statement: ast.stmt) -> int:
            return min(part.lineno for part in (statement, *getattr(statement, "decorator_list", ())))

        return ast.Module([each for each in script.body if starts(each) <= self.line or defines(each)], [])


def _importable(module: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path.resolve()
