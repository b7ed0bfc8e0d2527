"""The files that define a user's ops, on their way to a worker that shares no file system with the driver."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path

from ..definition import registry
from ..definition.op import Op
from ..definition.reference import is_installed
from ..manifest.origin import Origin


@dataclass
class Code:
    """What the ops' files reach by import statements, and their search-space files. Installed packages stay behind."""

    files: dict[Path, bytes] = field(default_factory=dict)
    roots: list[Path] = field(default_factory=list)  # the folders on the import path that hold them

    @classmethod
    def of(cls, ops: Iterable[Op]) -> Code:
        code = cls()
        for op in ops:
            if registry.is_built_in(op):
                continue
            origin = Origin.of(op)
            code._add_file(Path(origin.file), origin.package)
            code._add_module(origin.package)
            for template in op.templates:
                if isinstance(template.kernel, str):
                    code._add_module(template.kernel.partition(":")[0])
                if isinstance(template.space, Path) and _travels(template.space):
                    code.files[template.space.resolve()] = template.space.read_bytes()
        return code

    def _add_module(self, module: str) -> None:
        parts = module.split(".") if module else []
        if not parts or parts[0] in ("autotune", registry.BUILT_IN, "__main__", *sys.stdlib_module_names):
            return
        for name in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
            path, folders = _locate(name)
            if path and not _travels(Path(path)):
                return
            if path and path.endswith(".py"):
                self._add_file(Path(path), name if folders is not None else name.rpartition(".")[0])

    def _add_file(self, path: Path, package: str) -> None:
        if (path := path.resolve()) in self.files or not _travels(path):
            return
        self.files[path] = path.read_bytes()
        if (root := path.parents[package.count(".") + 1 if package else 0]) not in self.roots:
            self.roots.append(root)
        for module in _imported(self.files[path], package):
            self._add_module(module)

    def unpack(self, mirror: Path) -> None:
        """Each file keeps its whole path below `mirror`, so that relative ones between them hold."""
        for path, content in self.files.items():
            _below(mirror, path).parent.mkdir(parents=True, exist_ok=True)
            _below(mirror, path).write_bytes(content)

    def moved(self, origin: Origin, mirror: Path) -> Origin:
        """On a worker. The file of `origin` is a resolved path of the driver's."""
        if Path(origin.file) in self.files:
            file = str(_below(mirror, Path(origin.file)))
        elif (spec := importlib.util.find_spec(origin.module)) and spec.origin:
            file = spec.origin
        else:
            raise ModuleNotFoundError(f"{origin.module}, which defines {origin.op}, is not installed")
        return replace(origin, file=file, search_path=tuple(str(_below(mirror, root)) for root in self.roots))


def origin_of(op: Op) -> Origin:
    origin = Origin.of(op)
    return replace(origin, file=str(Path(origin.file).resolve()), search_path=())


def _below(mirror: Path, path: Path) -> Path:
    return mirror / path.relative_to(path.anchor)


def _travels(path: Path) -> bool:
    return not is_installed(str(path))


def _locate(module: str) -> tuple[str | None, list[str] | None]:
    """A module's file and, for a package, its folders. Unlike `find_spec`, this imports no parent."""
    if loaded := sys.modules.get(module):
        return getattr(loaded, "__file__", None), getattr(loaded, "__path__", None)
    parent, _, child = module.rpartition(".")
    if parent:
        spec = PathFinder.find_spec(child, list(_locate(parent)[1] or ()))
    else:
        spec = next(filter(None, (finder.find_spec(module, None) for finder in sys.meta_path)), None)
    return (spec.origin, spec.submodule_search_locations) if spec else (None, None)


def _imported(source: bytes, package: str) -> Iterator[str]:
    """Whatever may be a module: `from a import b` gives both `a` and `a.b`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # named by an import that never runs
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, (base, node.module)))
            yield from (".".join(filter(None, (module, alias.name))) for alias in node.names)
