"""Runs a Python function on symbolic values, which gives its formula."""

from __future__ import annotations

import hashlib
import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from autotune import UnsupportedError

from ..pointwise.formula.derivatives import gradients
from ..pointwise.formula.promotion import NUMBER_DTYPES
from ..pointwise.formula.steps import Formula
from ..pointwise.formula.values import Value
from .constants import Reader, readers_of
from .parameters import parameters_of


@dataclass(frozen=True, eq=False)
class Trace:
    signature: inspect.Signature  # with each parameter annotated as `Tensor`, `float`, `int` or `bool`
    result: Value
    formula: Formula
    readers: tuple[Reader, ...]  # of the globals and closure cells that the function reaches
    seen: tuple[object, ...]  # what they gave

    def __reduce__(self) -> tuple[object, ...]:
        """A worker needs only the formula, and a reader holds all of its module's globals."""
        return Trace, (self.signature, self.result, self.formula, (), ())

    @property
    def variant(self) -> str:
        """Names what the function computes. It is part of every workload's key, so stored winners depend on it."""
        return hashlib.sha256(repr(self.formula.to_json()).encode()).hexdigest()[:24]

    def is_current(self) -> bool:
        for reader, before in zip(self.readers, self.seen, strict=True):
            if (now := reader()) is not before and (type(now) is not type(before) or now != before):
                return False
        return True


def trace(function: Callable[..., object], title: str) -> Trace:
    parameters = parameters_of(function, title)
    dtypes = {kind.__name__: dtype for kind, dtype in NUMBER_DTYPES.items()}
    values = {
        each.name: Value("scalar", each.name, dtypes[each.annotation])
        if each.annotation in dtypes
        else Value("tensor", each.name)
        for each in parameters
    }
    try:
        result = function(**values)
    except UnsupportedError as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [each for each in frames if each.filename == frames[0].filename]
        raise UnsupportedError(f"{title}: {error}, at {own[-1].filename}:{own[-1].lineno}") from None
    if not isinstance(result, Value) or result.is_number:
        given = "a number" if isinstance(result, Value) else f"a {type(result).__name__}"
        raise UnsupportedError(f"{title}: a fused function returns one tensor made from its arguments, not {given}")
    readers = tuple(readers_of(function, set()))
    seen = tuple(reader() for reader in readers)
    return Trace(inspect.Signature(parameters), result, Formula.of({"out": result}), readers, seen)


@cache
def gradient_formula(traced: Trace, wanted: str) -> Formula:
    """One formula, with a result `grad_NAME` for each name in `wanted`, such as "x gate"."""
    found = gradients(traced.result, Value("tensor", "grad_out"), wanted.split())
    return Formula.of({f"grad_{name}": found[name] for name in sorted(found)})
