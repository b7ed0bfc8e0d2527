"""The CPU strategies: plain loops over runs of elements, which the C++ compiler vectorises."""

import platform
from collections.abc import Mapping
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.halves import as_stored, narrow, widen
from ..pieces.program import Buffers, alias, widened_if
from ..sizes import FLOATS
from .arithmetic import evaluate
from .c_math import SOURCE
from .formula import Formula
from .layout import offset
from .problem import Problem, Walk
from .programs import for_any_shape, for_one_shape

_GENERIC_BLOCK = 1024


def declared(spec: TensorSpec) -> TensorSpec:
    return as_stored(spec) if spec.dtype in FLOATS else spec


def stored(dtype: str) -> str:
    """As bytes, bools are vectorised."""
    return "uint8" if dtype == "bool" else declared(TensorSpec((), dtype)).dtype


def with_flags(function: Any, vector_bytes: int) -> Any:
    """Products are rounded before they are added, as in eager PyTorch."""
    width = [f"-mprefer-vector-width={8 * vector_bytes}"] * (platform.machine() == "x86_64")
    return function.with_attr("tilelang_compile_flags", ["-ffp-contract=off", "-fwrapv", *width])


class Runs:
    def __init__(self, problem: Problem, walk: Walk, buffers: Buffers) -> None:
        self.problem, self.walk, self.buffers = problem, walk, buffers
        self.inputs = {
            name: alias(buffers[name], (walk.accesses[name].extent,), stored(spec.dtype))
            for name, spec in problem.inputs.items()
        }
        self.outputs = {
            name: alias(buffers[name], (walk.count,), stored(dtype)) for name, dtype in problem.dtypes.items()
        }

    def _results(self, start: Any, position: Any) -> list[tuple[Any, Any]]:
        elements = {}
        for name, spec in self.problem.inputs.items():
            access = self.walk.accesses[name]
            element = self.inputs[name][offset(access.terms, start) + position * access.step]
            elements[name] = widen(element, spec.dtype) if spec.dtype in FLOATS else element
        values = evaluate(self.problem, self.buffers | elements, on_cuda=False)
        return [
            (
                self.outputs[name],
                narrow(values[name], dtype) if dtype in FLOATS else T.cast(values[name], stored(dtype)),
            )
            for name, dtype in self.problem.dtypes.items()
        ]

    @inline
    def compute(self, start: Any, length: Any) -> None:
        for position in T.serial(length):
            for output, value in self._results(start, position):
                output[start + position] = value


def _index(walk: Walk, size: Any) -> Any:
    return T.cast(T.int64(size) if isinstance(size, int) else size, "int64" if walk.is_large else "int32")


@T.macro
def _launch(block: int, parallel: bool, problem: Problem, walk: Walk, buffers: Buffers) -> None:
    length = block if walk.is_flat else walk.run
    tasks, runs = walk.count // length, Runs(problem, walk, buffers)
    if not isinstance(tasks, int) or tasks:
        with T.Kernel(_index(walk, tasks if parallel else 1)) as outer:
            T.import_source(SOURCE)
            for inner in T.serial(_index(walk, 1 if parallel else tasks)):
                runs.compute(widened_if(walk.is_large, outer + inner) * length, _index(walk, length))
    if walk.is_flat and (not isinstance(tasks, int) or walk.count % length):
        with T.Kernel(1):
            T.import_source(SOURCE)
            runs.compute(widened_if(walk.is_large, _index(walk, tasks * length)), _index(walk, walk.count % length))


def _on_one_thread(function: Any) -> Any:
    """With 64-bit indices TileLang cannot prove the tasks independent, and would warn of that."""
    return function.with_attr("tilelang_pass_configs", {"tl.cpu_parallel": False})


def runs(formula: Formula, workload: Any, block: int, vector_bytes: int, parallel: bool) -> Any:
    problem = Problem.of(formula, workload)
    function = with_flags(for_one_shape(problem, 1, declared, partial(_launch, block, parallel)), vector_bytes)
    return _on_one_thread(function) if problem.walk(1).is_large else function


def generic(formula: Formula, workload: Any, width: int, flat: bool, operands: Mapping[str, Any]) -> Any:
    form, body = {"width": width, "flat": flat, "operands": operands}, partial(_launch, _GENERIC_BLOCK, False)
    return _on_one_thread(with_flags(for_any_shape(Problem.of(formula, workload), form, declared, body), 64))
