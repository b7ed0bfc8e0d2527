"""What the CPU kernels share: their tensors as floats, their grids, and the passes that rearrange a weight."""

import math
import platform
from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.halves import as_stored, narrow, widen
from ...pieces.program import Buffers, alias, opaque, program
from ..problem import Problem
from . import vectors


class Floats:
    """One of the problem's tensors, indexed as PyTorch does whatever its layout."""

    def __init__(self, problem: Problem, buffers: Buffers, name: str) -> None:
        self.spec = problem.tensors[name]
        self.flat = alias(buffers[name], (self.spec.numel,), as_stored(self.spec).dtype)

    def _offset(self, index: tuple[Any, ...]) -> Any:
        return sum(part * stride for part, stride in zip(index, self.spec.element_strides, strict=True))

    def at(self, *index: Any) -> Any:
        return widen(self.flat[self._offset(index)], self.spec.dtype)

    def locate(self) -> None:
        """Before the grid: TileLang keeps one on a single thread if it passes a pointer."""
        self.address = opaque(T.reinterpret(T.address_of(self.flat[0]), "int64"))

    def reading_ahead(self, passed: Any, start: Any, count: int) -> Any:
        """`passed`. Asking for it starts to load these elements, which need not exist, into L2."""
        address = self.address + T.cast(start, "int64") * self.spec.itemsize
        return T.call_pure_extern("int32", "read_ahead", passed, address, count * self.spec.itemsize)

    @inline
    def store(self, index: tuple[Any, ...], value: Any) -> None:
        self.flat[self._offset(index)] = narrow(value, self.spec.dtype)


def source_and_result(problem: Problem, buffers: Buffers) -> tuple[Floats, Floats]:
    names = ("input", "out") if problem.direction == "forward" else ("grad_out", "grad_input")
    return Floats(problem, buffers, names[0]), Floats(problem, buffers, names[1])


def tap_of(problem: Problem, tap: Any) -> tuple[Any, Any]:
    """The weight's row and column. An input's gradient takes them in reverse."""
    (height, width), row, column = problem.kernel, tap // problem.kernel[1], tap % problem.kernel[1]
    return (height - 1 - row, width - 1 - column) if problem.direction == "input" else (row, column)


def cpu_program(problem: Problem, body: Callable[[Buffers], None], **scratch: tuple[int, ...]) -> Any:
    tensors = {name: as_stored(spec) for name, spec in problem.tensors.items()}
    tensors |= {name: TensorSpec(shape, "float32") for name, shape in scratch.items()}

    @T.macro
    def with_vectors(buffers: Buffers) -> None:
        with T.attr(0, "pragma_import_c", vectors.SOURCE):
            body(buffers)

    flags = ["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")
    return program(tensors, (), with_vectors).with_attr("tilelang_compile_flags", flags)


@T.macro
def tasks(counts: tuple[int, ...], parallel: bool, task: Callable[..., None]) -> None:
    """`task` gets an index below each of `counts`."""
    if parallel:
        with T.Kernel(math.prod(counts)) as index:
            T.sblock_attr({"lexical_alloc_scope": 1})  # each task then has its own local buffers
            task(*_split(index, counts))
    else:
        with T.Kernel(1):
            for index in T.serial(math.prod(counts)):
                task(*_split(index, counts))


def _split(index: Any, counts: tuple[int, ...]) -> list[Any]:
    return [index // math.prod(counts[axis + 1 :]) % count for axis, count in enumerate(counts)]


@T.macro
def fill(buffer: Any, count: int, value: Callable[[Any], Any], start: Any = 0) -> None:
    """A loop for the compiler to vectorise."""
    for index in T.serial(count):
        buffer[start + index] = value(index)


def zero(_: Any) -> Any:
    return T.float32(0)


@T.macro
def add_parts(problem: Problem, buffers: Buffers, parts: int, parallel: bool, partial: Callable[..., Any]) -> None:
    """Writes a weight's gradient from `partial(part, output channel, input channel, tap)`."""
    gradient = Floats(problem, buffers, "grad_weight")
    tasks((problem.out_channels,), parallel, lambda channel: _add_filter(problem, gradient, parts, channel, partial))


@T.macro
def _add_filter(problem: Problem, gradient: Floats, parts: int, channel: Any, partial: Callable[..., Any]) -> None:
    for inner, row, column in T.grid(*gradient.spec.shape[1:]):
        total = T.alloc_var("float32", init=0)
        for part in T.serial(parts):
            total += partial(part, channel, inner, row * problem.kernel[1] + column)
        gradient.store((channel, inner, row, column), total)
