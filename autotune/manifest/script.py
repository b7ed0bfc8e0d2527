"""Cuts a script down to the statements that define one of its ops, for `imports: [train.py:my_op]`."""

from __future__ import annotations

import ast
import symtable
from collections.abc import Iterator
from dataclasses import dataclass

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_IMPORT_SETTINGS = ("sys.path", "os.environ")  # imports depend on them without naming them


@dataclass(eq=False)
class _Statement:
    node: ast.stmt
    binds: set[str]
    reads: set[str]
    changes: set[str]  # as in `SPACE["block"] = ...` or `SPACE.update(...)`

    @classmethod
    def of(cls, node: ast.stmt) -> _Statement:
        # Only the compiler's own table tells a function's `x` from the `x` of the training loop.
        top = symtable.symtable(ast.unparse(node), "<script>", "exec")
        binds = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
        reads = set(_globals_read(top))
        if isinstance(node, ast.AugAssign):
            reads |= binds
        return cls(node, binds, reads, set(_changed(node)))


class Script:
    def __init__(self, source: bytes, file: str) -> None:
        self._statements = [_Statement.of(node) for node in _top_level(ast.parse(source, file).body)]

    def line_of(self, name: str) -> int | None:
        """Where the name is first bound."""
        return next((each.node.lineno for each in self._statements if name in each.binds), None)

    def needed_for(self, line: int) -> ast.Module:
        """The statement at a line, and those that give the names that it uses their values."""
        before = [each for each in self._statements if _first_line(each.node) <= line]
        after = self._statements[len(before) :]
        imported = {name for each in self._statements if isinstance(each.node, _IMPORTS) for name in each.binds}
        own = {name for each in self._statements if isinstance(each.node, _DEFINITIONS) for name in each.binds}
        bound = {name for each in before for name in each.binds}
        kept = {*before[-1:], *filter(_is_always_needed, before)}
        while True:
            names = {name for each in kept for name in each.reads}
            needed = {each for each in before if names & (each.binds | (each.changes - imported))}
            # A template may use a helper or a constant from further down.
            needed |= {each for each in after if (names - bound) & each.binds and _only_defines(each, own)}
            if needed <= kept:
                return ast.Module([each.node for each in self._statements if each in kept], [])
            kept |= needed


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.With) and _only_wraps(node):
            yield from _top_level(node.body)
        else:
            yield node


def _only_wraps(node: ast.If | ast.With) -> bool:
    """Such a block may hold both an op and the training, as `with autotune.record(...):` does."""
    if isinstance(node, ast.With):
        return all(item.optional_vars is None for item in node.items)
    return ast.unparse(node.test) == "__name__ == '__main__'"


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() != "function"):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_read(child)


def _changed(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        return
    target: ast.AST | None = None
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        target = node.value.func
    elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        target = node
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    if isinstance(target, ast.Name):
        yield target.id
    for child in ast.iter_child_nodes(node):
        yield from _changed(child)


def _is_always_needed(statement: _Statement) -> bool:
    node = statement.node
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__" or node.names[0].name == "*"
    return bool(statement.changes) and ast.unparse(node).startswith(_IMPORT_SETTINGS)


def _only_defines(statement: _Statement, own_functions: set[str]) -> bool:
    if isinstance(statement.node, ast.Assign | ast.AnnAssign):
        calls = (each.func for each in ast.walk(statement.node) if isinstance(each, ast.Call))
        return not any(isinstance(called, ast.Name) and called.id in own_functions for called in calls)
    return isinstance(statement.node, (*_DEFINITIONS, *_IMPORTS))
