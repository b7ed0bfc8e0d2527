"""The `prim_func` of a pointwise kernel, for one shape or for any."""

from collections.abc import Callable, Mapping
from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import Buffers, generic_program, program
from . import generic
from .problem import Problem, Walk

Body = Callable[[Problem, Walk, Buffers], None]
Stored = Callable[[TensorSpec], TensorSpec]


def _scalars(problem: Problem) -> dict[str, Any]:
    return {name: T.float32 if dtype == "float32" else T.int64 for name, dtype in problem.formula.scalars.items()}


def for_one_shape(problem: Problem, width: int, stored: Stored, body: Body) -> Any:
    tensors = {name: stored(spec) for name, spec in {**problem.inputs, **problem.outputs}.items()}
    return program(tensors, _scalars(problem), lambda buffers: body(problem, problem.walk(width), buffers))


def for_any_shape(problem: Problem, form: Mapping[str, Any], stored: Stored, body: Body) -> Any:
    rank = max(spec.ndim for spec in problem.inputs.values())
    outputs = {name: TensorSpec((None,) * rank, dtype) for name, dtype in problem.dtypes.items()}
    tensors = {name: stored(spec) for name, spec in {**problem.inputs, **outputs}.items()}
    sizes: list[str] = []
    generic.walk_of(**form, size=sizes.append)

    def run(buffers: Buffers) -> None:
        body(problem, generic.walk_of(**form, size=buffers.__getitem__), buffers)

    return generic_program(tensors, _scalars(problem), sizes, run)
