"""A formula as TileLang expressions for one element. Floats are held as float32, integers as int64, bools as int32."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import tilelang.language as T

from ..pieces.buffers import opaque
from ..pieces.types import Expr
from .formula import c_math
from .formula.promotion import Type, category
from .formula.steps import number
from .formula.values import LEAVES
from .problem import Problem

# By `category`: the type of a register, and the start of a C function's name.
_HELD = ("int32", "int64", "float32")
_PREFIXES = ("pwb", "pwi", "pwf")
_SAME = {"clamp_min": "maximum", "clamp_max": "minimum", "quotient": "div"}
_ON_BOOLS = {
    "add": "logical_or",
    "mul": "logical_and",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_not": "logical_not",
}


def held(dtype: str) -> str:
    """The type of the register that a value of this dtype is computed in."""
    return _HELD[category(dtype)]


def _call(dtype: str, name: str, *operands: Expr) -> Expr:
    return T.call_pure_extern(dtype, name, *operands)


def _float(value: float) -> Expr:
    """By its bits, since the C target prints only 7 digits."""
    with np.errstate(over="ignore"):
        return _call("float32", "pwf_constant", T.int32(int(np.float32(value).view(np.int32))))


def _converted(value: Expr | float, dtype: str) -> Expr:
    if isinstance(value, int | float):
        return _float(value) if category(dtype) == 2 else T.cast(T.int64(int(value)), held(dtype))
    if dtype == "bool" and value.dtype != "int32":
        return _call("int32", "pwi_ne", value, T.int64(0))
    return value if value.dtype == held(dtype) else T.cast(value, held(dtype))


def _apply(op: str, operands: Sequence[Expr | float], kind: Type, on_cuda: bool) -> Expr:
    level = category(kind.working)
    if op == "like" or (level == 1 and op in ("ceil", "floor", "round", "trunc")):
        return _converted(operands[0], kind.working)
    if op == "div" and on_cuda and isinstance(operands[1], int | float):  # as PyTorch does there
        with np.errstate(divide="ignore", over="ignore"):
            op, operands = "mul", [operands[0], float(1 / np.float32(operands[1]))]
    name = _ON_BOOLS.get(op, op) if level == 0 else op
    prefix = "pwr" if op in c_math.ROUGH and kind.working != "float32" else _PREFIXES[level]
    converted = [
        _converted(each, "bool" if op == "where" and not position else kind.working)
        for position, each in enumerate(operands)
    ]
    result = _call(held(kind.dtype), f"{prefix}_{_SAME.get(name, name)}", *converted)
    overflows = category(kind.dtype) == 1 and kind.dtype != "int64"
    return _call("int64", f"pwi_as_{kind.dtype}", result) if overflows else result


def evaluate(problem: Problem, elements: Sequence[Expr], scalars: Sequence[Expr], on_cuda: bool) -> list[Expr]:
    """From one element of each of the problem's inputs, and the formula's scalars, to one element of each output."""
    formula = problem.formula
    inputs = dict(zip([*problem.inputs, *formula.scalars], [*elements, *scalars], strict=True))
    values: list[Expr | float] = []
    uses = Counter({step: 2 for _, step in formula.results})  # narrowing reads a result several times
    uses.update(each for op, *operands in formula.steps if op not in LEAVES for each in operands)
    for position, ((op, *operands), kind) in enumerate(zip(formula.steps, problem.types, strict=True)):
        if op == "constant":
            values.append(number(operands[0]))
        elif op == "scalar":  # in a call, since a macro would rename a bare parameter
            values.append(_apply("same", [inputs[operands[0]]], kind, on_cuda))
        elif op == "tensor":  # loaded before any choice: g++ 12 miscompiles a load in one arm of a select
            values.append(opaque(T.cast(inputs[operands[0]], held(kind.dtype))))
        else:  # TileLang would write out a plain variable's expression at each use
            value = _apply(op, [values[each] for each in operands], kind, on_cuda)
            values.append(opaque(value) if uses[position] > 1 else value)
    return [values[step] for _, step in formula.results]
