"""TileOPs' rows that give sizes by name, and leave the tensors' shapes to the entry's `signature`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ..core.errors import ArgumentError
from ..core.yamlvalues import Section, as_list, shown, typed
from .spellings import MOST_DIMENSIONS

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def signature_of(entry: Section) -> dict[str, Any] | None:
    """None for the flat format, whose signature says nothing about the rows."""
    signature = entry.get("signature")
    return typed(signature, quoted_too=False) if isinstance(signature, Section) and "forall" in signature else None


def plain_rows(signature: dict[str, Any] | None, row: Section) -> Iterator[Section]:
    """The row in our own keys, once for each of its `dtype_cases`. Any other row is given back as it is."""
    if signature is None or any(key.endswith("_shape") and key not in (signature.get("params") or ()) for key in row):
        yield row
        return
    for case in as_list(row.get("dtype_cases")) or [{}]:
        try:
            values = _translated(signature, row, case)
        except (LookupError, TypeError, AttributeError, ArithmeticError, SyntaxError, RecursionError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise row.error(None, f"the row does not fit the signature ({cause}); give `<tensor>_shape` keys") from None
        yield row.with_values(values)


def _translated(signature: dict[str, Any], row: Section, case: dict[str, Any]) -> dict[str, Any]:
    params = signature.get("params") or {}
    defaults = {name: param["default"] for name, param in params.items() if "default" in param}
    scope = _Scope(signature, {**defaults, **typed(row), **typed(case)}, as_list(row.get("some")))
    if strangers := set(scope.some) - signature["inputs"].keys():
        raise row.error(
            "some", f"some names {shown(sorted(strangers))}; the inputs are {', '.join(signature['inputs'])}"
        )
    consumed = {*signature["forall"], "some", "dtype_cases"}
    values = {**defaults, **{key: value for key, value in row.items() if key not in consumed}}
    for name, tensor in signature["inputs"].items():
        values[f"{name}_shape"] = scope.evaluate(tensor["shape"]) if scope.is_present(name) else None
        if values[f"{name}_shape"] is not None:
            values[f"{name}_dtype"] = scope.names.get(tensor["dtype"], tensor["dtype"])
            values.setdefault("dtypes", values[f"{name}_dtype"])
    return values


class _Scope:
    """Evaluates the arithmetic of shapes. Nothing in a file is run as Python."""

    def __init__(self, signature: dict[str, Any], names: dict[str, Any], some: list[str]) -> None:
        self.signature, self.names, self.some = signature, names, some

    def is_present(self, name: str) -> bool:
        tensor = self.signature["inputs"][name]
        optional = tensor.get("optional", "default" in tensor)
        return bool(self.evaluate(optional)) if isinstance(optional, str) else not optional or name in self.some

    def evaluate(self, source: Any) -> Any:
        text = f"[{', '.join(map(str, source))}]" if isinstance(source, list) else str(source)
        return self._value(ast.parse(text.strip(), mode="eval").body)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                if name not in self.names:
                    if name not in self.signature.get("let", ()):
                        raise ArgumentError(f"the row needs {name}")
                    self.names[name] = self.evaluate(self.signature["let"][name])
                return self.names[name]
            case ast.List(parts) | ast.Tuple(parts):
                sizes: list[Any] = []
                for part in parts:
                    sizes += self._value(part.value) if isinstance(part, ast.Starred) else [self._value(part)]
                    if len(sizes) > MOST_DIMENSIONS:
                        raise ArgumentError(f"a shape is over the limit of {MOST_DIMENSIONS} dimensions")
                return sizes
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                a, b = self._value(left), self._value(right)
                if not all(type(each) is int and abs(each) < 2**63 for each in (a, b)):
                    raise ArgumentError(f"`{ast.unparse(node)}` needs whole numbers, not {shown(a)} and {shown(b)}")
                return _OPERATORS[type(sign)](a, b)
            case ast.Call(ast.Name("present"), [ast.Name(name)]):
                return self.is_present(name)
            case ast.Subscript(ast.Name(name), arguments) if name in self.signature.get("types", ()):
                return self._shape_of_family(self.signature["types"][name], as_list(self._value(arguments)))
        raise ArgumentError(f"the signature's `{ast.unparse(node)}` is not supported; give `<tensor>_shape` keys")

    def _shape_of_family(self, family: dict[str, Any], arguments: list[Any]) -> Any:
        names = dict(zip(family["params"], arguments, strict=False))
        found = [names[name] for name in as_list(family["match"])]
        shapes = [case["is"] for case in family["cases"] if as_list(case["when"]) == found]
        if not shapes:
            raise ArgumentError(f"no case of the signature's type matches {shown(found)}")
        return _Scope({"inputs": {}}, names, []).evaluate(shapes[0])
