"""The CUDA strategies. A thread loads all of its vectors before it computes any."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.program import Buffers, alias, widened_if
from ..pieces.vectors import Vectors
from ..sizes import FLOATS
from .arithmetic import evaluate, held
from .c_math import SOURCE
from .formula import Formula
from .layout import offset
from .problem import DENSE, LANES, SPLAT, VECTOR, Access, Problem, Walk
from .programs import for_any_shape, for_one_shape

_GENERIC_THREADS, _GENERIC_STEPS = 128, 2


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


class Operand:
    """`steps` vectors of one input."""

    def __init__(self, buffer: Any, dtype: str, access: Access, width: int, steps: int) -> None:
        self.access, self.width, self.dtype = access, width, _stored(dtype)
        self.elements = alias(buffer, (access.extent,), self.dtype)
        self.is_vector = access.mode in (DENSE, VECTOR)
        if self.is_vector:
            self.vectors = Vectors(buffer, TensorSpec((access.extent + width - 1,), self.dtype), width)
            self.registers = self.vectors.registers(steps) if dtype in FLOATS else self._own(steps, width)
        else:
            self.registers = self._own(steps, 1 if access.mode == SPLAT else width)

    def _own(self, steps: int, lanes: int) -> Any:
        return T.alloc_local((steps, lanes), self.dtype)

    def at(self, index: Any) -> Any:
        return self.elements[offset(self.access.terms, index)]

    def _vector_at(self, vector: Any) -> Any:
        return vector if self.access.mode == DENSE else offset(self.access.terms, vector * self.width) // self.width

    @inline
    def load(self, step: Any, vector: Any) -> None:
        if self.is_vector and self.dtype in FLOATS:
            self.vectors.load(self.registers, step, self._vector_at(vector))
        elif self.is_vector:
            for lane in T.vectorized(self.width):
                self.registers[step, lane] = self.vectors.as_elements[self._vector_at(vector), lane]
        else:
            for lane in T.unroll(self.width if self.access.mode == LANES else 1):
                self.registers[step, lane] = self.at(vector * self.width + lane)

    def element(self, step: Any, lane: Any) -> Any:
        if self.is_vector and self.dtype in FLOATS:
            return self.vectors.element(self.registers, step, lane)
        return self.registers[step, 0 if self.access.mode == SPLAT else lane]


class Tile:
    def __init__(self, problem: Problem, walk: Walk, buffers: Buffers, steps: int) -> None:
        self.problem, self.width, self.buffers = problem, walk.width, buffers
        self.operands = {
            name: Operand(buffers[name], spec.dtype, walk.accesses[name], walk.width, steps)
            for name, spec in problem.inputs.items()
        }
        self.results = {
            name: Vectors(buffers[name], TensorSpec((walk.count + walk.width - 1,), _stored(dtype)), walk.width)
            for name, dtype in problem.dtypes.items()
        }

    def _evaluate(self, element_of: Any) -> dict[str, Any]:
        elements = {name: element_of(operand) for name, operand in self.operands.items()}
        return evaluate(self.problem, self.buffers | elements, on_cuda=True)

    def _lane(self, step: Any, lane: Any) -> dict[str, Any]:
        return self._evaluate(lambda operand: operand.element(step, lane))

    def _element(self, index: Any) -> dict[str, Any]:
        return self._evaluate(lambda operand: operand.at(index))

    def _registers(self) -> dict[str, Any]:
        return {name: T.alloc_local((self.width,), held(dtype)) for name, dtype in self.problem.dtypes.items()}

    @inline
    def load(self, step: Any, vector: Any) -> None:
        for operand in tuple(self.operands.values()):
            operand.load(step, vector)

    @inline
    def write(self, step: Any, vector: Any) -> None:
        registers = self._registers()
        for lane in T.unroll(self.width):
            for name, value in tuple(self._lane(step, lane).items()):
                registers[name][lane] = value
        for name, result in tuple(self.results.items()):
            result.store(vector, registers[name])

    @inline
    def write_one(self, index: Any) -> None:
        for name, value in tuple(self._element(index).items()):
            result = self.results[name]
            result.as_elements[index // self.width, index % self.width] = T.cast(value, result.dtype)


@T.macro
def _launch(threads: int, steps: int, most_blocks: int | None, problem: Problem, walk: Walk, buffers: Buffers) -> None:
    vectors = walk.count // walk.width
    tiles = (walk.count + steps * threads * walk.width - 1) // (steps * threads * walk.width)
    blocks = min(tiles, most_blocks) if most_blocks else tiles
    with T.Kernel(blocks if isinstance(blocks, int) else T.cast(blocks, "int32"), threads=threads) as block:
        T.import_source(SOURCE)
        thread = T.get_thread_binding()
        tile = Tile(problem, walk, buffers, steps)
        for turn in T.serial((tiles + blocks - 1) // blocks if most_blocks else 1):
            first = widened_if(walk.is_large, turn * blocks + block) * (steps * threads) + thread
            for step in T.unroll(steps):
                if first + step * threads < vectors:
                    tile.load(step, first + step * threads)
            for step in T.unroll(steps):
                if first + step * threads < vectors:
                    tile.write(step, first + step * threads)
        if not isinstance(walk.count, int) or walk.count % walk.width:  # noqa: SIM102 - this test is Python's
            if block == 0 and thread < walk.count % walk.width:
                tile.write_one(widened_if(walk.is_large, thread) + vectors * walk.width)


def tiles(
    formula: Formula, workload: Any, device: Any, block: int, threads: int, vector_bytes: int, persistent: bool
) -> Any:
    problem = Problem.of(formula, workload)
    width, resident = problem.width(vector_bytes), device.units * (device.threads_per_unit // threads)
    body = partial(_launch, threads, block // (threads * width), resident if persistent else None)
    return for_one_shape(problem, width, lambda spec: spec, body)


def generic(formula: Formula, workload: Any, width: int, flat: bool, operands: Mapping[str, Any]) -> Any:
    form, body = (
        {"width": width, "flat": flat, "operands": operands},
        partial(_launch, _GENERIC_THREADS, _GENERIC_STEPS, None),
    )
    return for_any_shape(Problem.of(formula, workload), form, lambda spec: spec, body)
