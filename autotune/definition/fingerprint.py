"""Hashes a function and the helpers it uses from their source, without importing or running anything.

The hash is of the syntax tree, so comments, docstrings and formatting do not move it. Imports are followed into
the function's own package and into modules that are not installed libraries.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from ..errors import DefinitionError
from ..workload import digest

_LIBRARIES = {"autotune", "tilelang", "tvm", "torch", *sys.stdlib_module_names}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def of_name(module: str, name: str) -> str:
    """The hash of a top-level definition in a module that need not be imported yet."""
    source = _find(module)
    if source is None or not (name in source.bindings or source.star_imports):
        raise DefinitionError(f"cannot find {name!r} in the source of the module {module!r}")
    walk = _Walk(module)
    walk.name(source, name)
    return digest(walk.parts)


def of_object(thing: Any) -> str:
    """The hash of a function, a TileLang jit object or a partial, with the values that it closes over."""
    walk = _Walk(getattr(unwrap(thing), "__module__", None) or "")
    walk.value(thing)
    return digest(walk.parts)


def unwrap(thing: Any) -> Any:
    """The Python function inside TileLang's decorators."""
    for attribute in ("jit_impl", "func", "orig_func"):
        if type(thing).__module__.startswith(("tilelang", "tvm")):
            thing = getattr(thing, attribute, thing)
    return thing


def _canonical(node: Any) -> Any:
    """A syntax tree as JSON. Empty fields are left out, since newer Pythons add some."""
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_noise(item)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: _canonical(value) for name, value in ast.iter_fields(node) if value is not None and name != "kind"}
    if isinstance(node, ast.JoinedStr):  # Python 3.12 puts empty strings into f-strings
        fields["values"] = [_canonical(part) for part in node.values if getattr(part, "value", None) != ""]
    return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]


def _is_noise(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@dataclass(frozen=True, eq=False)
class _Source:
    package: str
    tree: ast.Module
    bindings: dict[str, list[ast.stmt]]  # the top-level statements that give each name its value
    star_imports: list[ast.ImportFrom]


def _read(path: str, package: str) -> _Source | None:
    try:
        return _parse(Path(path).read_bytes(), package)
    except (OSError, SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=256)
def _parse(text: bytes, package: str) -> _Source:
    source = _Source(package, ast.parse(text), {}, [])
    for statement in source.tree.body:
        if isinstance(statement, ast.If) and "__name__" in _names_read(statement.test):
            continue
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
            source.star_imports.append(statement)
        for name in dict.fromkeys(_names_bound(statement)):
            source.bindings.setdefault(name, []).append(statement)
    return source


def _names_bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _Definition):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        yield from _names_read(node.value)
    elif not isinstance(node, ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _names_bound(child)


def _names_read(node: ast.AST) -> list[str]:
    """The names in `node`, less its parameters: those hide the module's."""
    if isinstance(node, ast.Name):
        return [node.id]
    names = [name for child in ast.iter_child_nodes(node) for name in _names_read(child)]
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        hidden = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        outside = [node.args, *getattr(node, "decorator_list", ())]
        hidden -= {name for part in outside for name in _names_read(part)}
        return [name for name in names if name not in hidden]
    return names


def locate(module: str) -> tuple[str | None, list[str] | None]:
    """A module's file and, for a package, its folders. Unlike `find_spec`, this imports no parent."""
    if loaded := sys.modules.get(module):
        return getattr(loaded, "__file__", None), getattr(loaded, "__path__", None)
    parent, _, child = module.rpartition(".")
    if parent:
        spec = PathFinder.find_spec(child, list(locate(parent)[1] or ()))
    else:
        spec = next(filter(None, (finder.find_spec(module, None) for finder in sys.meta_path)), None)
    return (spec.origin, spec.submodule_search_locations) if spec else (None, None)


def _find(module: str) -> _Source | None:
    path, folders = locate(module)
    if not path or not path.endswith(".py"):
        return None
    return _read(path, module if folders is not None else module.rpartition(".")[0])


class _Walk:
    """Collects, in a fixed order, everything that a function reaches."""

    def __init__(self, module: str) -> None:
        self.home = module.partition(".")[0]
        self.parts: list[Any] = []
        self.seen: dict[int, object] = {}

    def first_visit(self, thing: object) -> bool:
        fresh = id(thing) not in self.seen
        self.seen[id(thing)] = thing
        return fresh

    def follows(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top == self.home:
            return True
        if top in _LIBRARIES:
            return False
        path = locate(module)[0] or ""
        installed = path.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
        if not installed and "-packages/" not in path:
            return True
        # An installed library of macros is as much a part of the kernel as a local one.
        return path.endswith(".py") and b"tilelang" in Path(path).read_bytes()

    def name(self, source: _Source, name: str, user: ast.AST | None = None) -> None:
        for statement in source.bindings.get(name, ()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self.imported(source, statement, name, user)
            else:
                self.node(source, statement)
        for statement in () if name in source.bindings else source.star_imports:
            module = self.absolute(source, statement)
            if self.follows(module) and (other := _find(module)) and name in other.bindings:
                self.name(other, name, user)

    def node(self, source: _Source, node: ast.AST) -> None:
        if not self.first_visit(node):
            return
        if isinstance(node, ast.FunctionDef):
            # How a function is tuned is no part of what it computes.
            kept = [part for part in node.decorator_list if not _is_tuning_decorator(part)]
            node = type(node)(**{**dict(ast.iter_fields(node)), "decorator_list": kept})
        self.parts.append(_canonical(node))
        for name in dict.fromkeys(_names_read(node)):
            self.name(source, name, node)
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import | ast.ImportFrom):
                for name in _names_bound(inner):
                    self.imported(source, inner, name, node)

    @staticmethod
    def absolute(source: _Source, statement: ast.ImportFrom) -> str:
        base = source.package.rsplit(".", statement.level - 1)[0] if statement.level else ""
        return ".".join(filter(None, (base, statement.module)))

    def imported(
        self, source: _Source, statement: ast.Import | ast.ImportFrom, name: str, user: ast.AST | None
    ) -> None:
        for alias in statement.names:
            if name not in _names_bound(alias):
                continue
            self.parts.append([getattr(statement, "module", None), alias.name])
            if isinstance(statement, ast.Import):
                self.members(alias.name, user)
                continue
            module = self.absolute(source, statement)
            if not self.follows(module):
                continue
            other = _find(module)
            if _find(f"{module}.{alias.name}"):
                self.members(f"{module}.{alias.name}", user)
            if other and other is not source and self.first_visit(alias):
                self.name(other, alias.name, user)

    def members(self, module: str, user: ast.AST | None) -> None:
        """Follow `module.member` for each attribute name that `user` mentions."""
        if user is not None and self.follows(module) and (source := _find(module)):
            for attribute in dict.fromkeys(part.attr for part in ast.walk(user) if isinstance(part, ast.Attribute)):
                self.name(source, attribute, user)

    def value(self, thing: Any) -> None:
        inner = unwrap(thing)
        if inner is not thing:
            jit = getattr(thing, "jit_impl", thing)
            self.value([getattr(jit, option, None) for option in ("out_idx", "pass_configs", "compile_flags")])
            self.value(inner)
        elif isinstance(thing, functools.partial):
            self.value([thing.func, thing.args, thing.keywords])
        elif isinstance(thing, dict):
            self.value(sorted(((getattr(key, "value", key), item) for key, item in thing.items()), key=_by_key))
        elif isinstance(thing, list | tuple):
            self.parts.append(len(thing))
            for item in thing:
                self.value(item)
        elif _is_plain(thing):
            self.parts.append(ascii(thing))
        elif isinstance(thing, FunctionType):
            self.function(thing)
        elif inspect.ismethod(thing):
            self.value([thing.__func__, thing.__self__])
        elif hasattr(thing, "__wrapped__"):
            self.value(thing.__wrapped__)
        elif self.first_visit(thing):
            kind = thing if isinstance(thing, type) else type(thing)
            self.parts.append(getattr(thing, "__name__", kind.__name__))
            if self.follows(kind.__module__) and (source := _find(kind.__module__)):
                self.name(source, kind.__name__)
                self.value({} if thing is kind else getattr(thing, "__dict__", {}))

    def function(self, function: FunctionType) -> None:
        if not self.first_visit(function):
            return
        code = function.__code__
        if not self.follows(function.__globals__.get("__name__", "")):
            self.value([function.__qualname__, getattr(function, "__wrapped__", None)])
            return
        source = _read(code.co_filename, function.__globals__.get("__package__") or "")
        nodes = [node for node in ast.walk(source.tree) if _defines(node, code)] if source else []
        if source is None or not nodes:  # typed at a prompt: only its compiled form exists
            self.parts.append(_compiled(code))
        else:
            for node in nodes:
                self.node(source, node)
        # The source does not show values that were computed, from the environment say. Its place is no part of it.
        read = {name for node in nodes for name in _names_read(node)} - {"__file__", "__name__"}
        names = sorted(read & function.__globals__.keys())
        self.value({name: value for name in names if _is_plain(value := function.__globals__[name])})
        self.value([function.__defaults__, function.__kwdefaults__, [*_closed_over(function)]])


def _by_key(item: tuple[Any, Any]) -> str:
    return str(item[0])


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | bytes | None) or type(value).__name__ in ("dtype", "DataType")


def _is_tuning_decorator(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in (
        "tilelang.autotune",
        "autotune",
        "autotune.op",
        "op",
    )


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        parameters = tuple(parameter.arg for parameter in node.args.args)
        return (
            code.co_name == "<lambda>"
            and node.lineno == code.co_firstlineno
            and parameters == code.co_varnames[: code.co_argcount]
        )
    if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
        return min([node.lineno, *(part.lineno for part in node.decorator_list)]) == code.co_firstlineno
    return False


def _compiled(code: CodeType) -> Any:
    constants = [_compiled(item) if isinstance(item, CodeType) else ascii(item) for item in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
