"""The dtype of each step of a formula, by PyTorch's rules of promotion."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from autotune import TensorSpec

from ...pieces.sizes import FLOATS
from .steps import Formula, number
from .values import COMPARISONS

INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float32"}

_NUMBER, _ZERO_DIM, _TENSOR = range(3)
_TESTS = (*COMPARISONS, "isnan", "logical_and", "logical_or", "logical_not")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_not")
_ALSO_ON_BOOLS = ("add", "mul", "fma", "maximum", "minimum", "where", *_TESTS, *_BITWISE)
_ON_INTEGERS = ("sub", "neg", "abs", "relu", "sign", "ceil", "floor", "round", "trunc", "clamp_min", "clamp_max")
_NOT_CONVERTING = ("hardswish", "pow")  # PyTorch does not take their integers as floats


class Type(NamedTuple):
    """`working` is the dtype that the operands are brought to. A lower `rank` has less say in promotion."""

    dtype: str
    rank: int
    working: str


def category(dtype: str) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    if dtype == "bool":
        return 0
    return 3 if dtype.startswith("complex") else 2 if "float" in dtype else 1


def _promote(first: str, second: str) -> str:
    return str(torch.promote_types(getattr(torch, first), getattr(torch, second))).removeprefix("torch.")


def _common(operands: Sequence[Type]) -> str:
    """A lower rank counts only if it is of a higher category: an integer tensor and 0.5 give float32."""
    dtype = None
    for rank in (_TENSOR, _ZERO_DIM, _NUMBER):
        if peers := [each.dtype for each in operands if each.rank == rank]:
            own = reduce(_promote, peers)
            if dtype is not None and (category(dtype), category(own)) == (2, 3):  # it keeps the float's precision
                dtype = str(getattr(torch, dtype).to_complex()).removeprefix("torch.")
            elif dtype is None or category(own) > category(dtype):
                dtype = own if dtype is None else _promote(dtype, own)
    return str(dtype)


def infer(formula: Formula, tensors: Mapping[str, TensorSpec]) -> list[Type]:
    types: list[Type] = []
    for op, *operands in formula.steps:
        if op == "tensor":
            spec = tensors[operands[0]]
            types.append(Type(spec.dtype, _TENSOR if spec.ndim else _ZERO_DIM, spec.dtype))
        elif op in ("scalar", "constant"):
            dtype = operands[1] if op == "scalar" else NUMBER_DTYPES[type(number(operands[0]))]
            types.append(Type(dtype, _NUMBER, dtype))
        else:
            given = [types[each] for each in operands]
            # A condition, the value to be conformed, and `alpha` have no say.
            working = _common(given[1:] if op in ("where", "like") else given[:2])
            if category(working) < 2 and op not in (*_ALSO_ON_BOOLS, *_ON_INTEGERS, *_NOT_CONVERTING):
                working = "float32"
            types.append(Type("bool" if op in _TESTS else working, max(each.rank for each in given), working))
    return types


def supported(formula: Formula, types: Sequence[Type]) -> bool:
    """False for float64 and the rarer dtypes, and for what PyTorch itself refuses, such as negating a bool."""
    for (op, *operands), each in zip(formula.steps, types, strict=True):
        if each.working in FLOATS:
            allowed = op not in _BITWISE
        elif each.working == "bool":
            allowed = op in ("tensor", "scalar", "constant", *_ALSO_ON_BOOLS)
        else:
            allowed = each.working in INTEGERS and op not in _NOT_CONVERTING
        if not allowed or (op == "where" and types[operands[0]].dtype != "bool"):
            return False
    return True
