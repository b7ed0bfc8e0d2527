"""The CPU strategy: the tensor is one run of short pieces, and loops are left to the C++ compiler.

Each place in a piece has its own parameters and sums, so one loop serves every axis and layout. They are replaced only
when a piece meets other channels than the last one did.
"""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.halves import as_stored, narrow, widen
from ..pieces.program import Buffers, alias, generic_program, opaque, program, zeros
from ..sizes import ceil_div
from .cpu_geometry import piece_length, task_count
from .formulas import HELPERS, Formulas, Parameters, gated, scaled_gradients
from .problem import SIZES, Problem, kernel_scalars, kernel_tensors

_GENERIC_PIECE = 256


@T.macro
def _store(buffer: Any, index: Any, value: Any, dtype: str) -> None:
    buffer[index] = narrow(opaque(value), dtype)


def _spread(bits: Any) -> Any:
    """A word whose byte `i` is not zero if bit `i` is set."""
    return (T.cast(bits, "uint64") * T.uint64(0x0101010101010101)) & T.uint64(0x8040201008040201)


def _gathered(word: Any) -> Any:
    """Eight bytes of 0 or 1 as eight bits."""
    return T.cast((word * T.uint64(0x0102040810204080)) >> 56, "uint8")


class Channels:
    """The parameters and sums of each place in a piece. `totals` has two sums for each channel."""

    def __init__(self, problem: Problem, formulas: Formulas, length: int, totals: Any) -> None:
        self.problem, self.formulas, self.length, self.totals = problem, formulas, length, totals
        self.held = [zeros(1 if problem.one_channel else length, "float32") for _ in range(3)]
        self.sums = [zeros(length, "float64") for _ in range(2 * problem.reduces)]
        self.phase = zeros(1, "int64")  # where in the period the held piece starts
        self.stretch, self.fetched = [zeros(1, "int64") for _ in range(3)], zeros(3, "float32")

    def __getitem__(self, place: Any) -> Parameters:
        return [each[0 if self.problem.one_channel else place] for each in self.held]

    @inline
    def _by_channel(self, action: Any) -> None:
        """Calls `action(channel, start, size)` for each stretch of the held piece that is in one channel."""
        problem = self.problem
        start, size, channel = self.stretch
        start[0] = T.int64(0)
        channel[0] = self.phase[0] // problem.inner
        size[0] = problem.inner - self.phase[0] % problem.inner
        while start[0] < self.length:
            if size[0] > self.length - start[0]:  # not T.min, whose operands the C target reuses after they change
                size[0] = self.length - start[0]
            action(channel[0], start[0], size[0])
            start[0] += size[0]
            size[0] = T.cast(problem.inner, "int64")
            channel[0] = T.Select(channel[0] + 1 == problem.channels, T.int64(0), channel[0] + 1)

    @inline
    def _fill(self, channel: Any, start: Any, size: Any) -> None:
        for row, value in enumerate(self.formulas.parameters(channel)):
            self.fetched[row] = value
        for place in T.serial(size):
            for row, held in enumerate(self.held):
                held[start + place] = self.fetched[row]

    @inline
    def _drain(self, channel: Any, start: Any, size: Any) -> None:
        for place in T.serial(size):
            for field, sums in enumerate(self.sums):
                self.totals[2 * channel + field] += sums[start + place]
                sums[start + place] = T.float64(0)

    @inline
    def begin(self) -> None:
        if self.problem.one_channel:
            self._fill(0, 0, 1)
        else:
            self._by_channel(self._fill)

    @inline
    def flush(self) -> None:
        if self.problem.reduces:
            if self.problem.one_channel:
                self._drain(0, 0, self.length)
            else:
                self._by_channel(self._drain)

    @inline
    def move_to(self, first: Any) -> None:
        if not self.problem.one_channel:
            phase = opaque(T.cast(first, "int64") % self.problem.period)
            offset = opaque(phase % self.problem.inner)
            # All pieces that lie within a channel are like the one at its start.
            alike = T.Select(offset + self.length <= self.problem.inner, phase - offset, phase)
            if alike != self.phase[0]:
                self.flush()
                self.phase[0] = alike
                self._by_channel(self._fill)


class Task:
    """A run of pieces on one thread."""

    def __init__(self, problem: Problem, buffers: Buffers, length: int, totals: Any) -> None:
        self.problem, self.length, self.dtype = problem, length, problem.x.dtype
        self.formulas = Formulas(problem, buffers, "cpu", widen)
        names = {problem.source, problem.result, *["input"] * problem.reduces}
        self.flat = {name: alias(buffers[name], (problem.numel,), as_stored(problem.x).dtype) for name in names}
        self.has_parameters = problem.forward or problem.reduces
        if self.has_parameters:
            self.channels = Channels(problem, self.formulas, length, totals)
        if not problem.learnable:
            self.mask = alias(buffers["mask"], (ceil_div(problem.numel, 8),), "uint8")
            self.words = zeros(length // 8, "uint64")
            self.flags = T.view(self.words, (length,), "uint8")

    def _read(self, name: str, index: Any) -> Any:
        return opaque(widen(opaque(self.flat[name][index]), self.dtype))

    @inline
    def _element(self, index: Any, place: Any) -> None:
        problem, formulas, result = self.problem, self.formulas, self.flat[self.problem.result]
        given = self._read(problem.source, index)
        if not self.has_parameters:
            _store(result, index, gated(given, self.flags[place] != 0), self.dtype)
        else:
            x = self._read("input", index) if problem.reduces else given
            level = formulas.level(x, self.channels[place])
            clamped = formulas.clamp(level)
            if problem.reduces:
                _store(result, index, gated(given, level == clamped), self.dtype)
                for field, term in enumerate(formulas.terms(x, given, level, clamped, self.channels[place])):
                    self.channels.sums[field][place] += T.cast(term, "float64")
            else:
                _store(result, index, formulas.value(clamped, self.channels[place]), self.dtype)
                if not problem.learnable:
                    self.flags[place] = T.cast(level == clamped, "uint8")

    @inline
    def _piece(self, piece: Any, size: Any) -> None:
        problem, first_byte = self.problem, piece * (self.length // 8)
        if self.has_parameters:
            self.channels.move_to(piece * self.length)
        else:
            for byte in T.serial(ceil_div(size, 8)):
                self.words[byte] = _spread(self.mask[first_byte + byte])
        for place in T.serial(T.cast(size, problem.index_dtype)):
            self._element(piece * self.length + place, place)
        if problem.forward and not problem.learnable:
            for place in T.serial(-size % 8):
                self.flags[size + place] = T.uint8(0)
            for byte in T.serial(ceil_div(size, 8)):
                self.mask[first_byte + byte] = _gathered(self.words[byte])

    @inline
    def run(self, first: Any, count: Any, whole: bool) -> None:
        """`count` pieces from `first` on. Unless they are `whole`, the last one ends with the tensor."""
        if self.has_parameters:
            self.channels.begin()
        for turn in T.serial(T.cast(count, self.problem.index_dtype)):
            piece = first + turn
            left = self.problem.numel - piece * self.length
            self._piece(piece, self.length if whole else opaque(T.min(left, self.length)))
        if self.has_parameters:
            self.channels.flush()


@T.macro
def _run(problem: Problem, buffers: Buffers, length: int, tasks: int) -> None:
    """`tasks` threads take equal shares. What is left, which may be everything, follows on one thread."""
    share, fields = problem.numel // (length * tasks) if tasks else 0, 2 * problem.channels
    partials = alias(buffers["partials"], ((tasks + 1) * fields,), "float64") if problem.reduces else None
    if tasks:
        # TileLang's proof of independence multiplies the loops' extents in their own dtype, hence the casts of each.
        with T.Kernel(T.cast(tasks, problem.index_dtype)) as task:
            T.import_source(HELPERS)
            totals = zeros(fields, "float64") if problem.reduces else None
            Task(problem, buffers, length, totals).run(task * share, share, True)
            if problem.reduces:
                for field in T.serial(fields):
                    partials[(task + 1) * fields + field] = totals[field]  # type: ignore[index]
    with T.Kernel(1):
        T.import_source(HELPERS)
        formulas, rest = Formulas(problem, buffers, "cpu", widen), ceil_div(problem.numel, length) - tasks * share
        if problem.reduces:
            for field in T.serial(fields):
                partials[field] = T.float64(0)  # type: ignore[index]
            for other, field in T.grid(tasks, fields):
                partials[field] += partials[(other + 1) * fields + field]  # type: ignore[index]
        if problem.generic or rest > 0:
            Task(problem, buffers, length, partials).run(tasks * share, rest, False)
        if problem.reduces:
            _record(problem, buffers, partials)
        if "bad_zero_point" in buffers and not formulas.float_zero_point:
            for channel in T.serial(problem.channels):
                if formulas.clamp(formulas.zero_point(channel)) != formulas.zero_point(channel):
                    buffers["bad_zero_point"][0] = 1


@T.macro
def _record(problem: Problem, buffers: Buffers, totals: Any) -> None:
    tensors = kernel_tensors(problem.workload)
    for channel in T.serial(problem.channels):
        sums = (T.cast(totals[2 * channel], "float32"), T.cast(totals[2 * channel + 1], "float32"))
        for name, value in scaled_gradients(buffers, sums).items():
            _store(buffers[name], channel, value, tensors[name].dtype)


def _tensors(workload: Any, partials: int | None) -> dict[str, TensorSpec]:
    tensors = {name: as_stored(spec) for name, spec in kernel_tensors(workload).items()}
    if "grad_scale" in tensors:
        tensors["partials"] = TensorSpec((partials,), "float64")
    elif "mask" in tensors and "axis" in workload.statics:
        tensors["bad_zero_point"] = TensorSpec((1,), "int32")
    return tensors


def pieces(workload: Any, device: Any, piece: int, parallel: bool) -> Any:
    problem = Problem.of(workload)
    length, tasks = piece_length(problem, piece), task_count(problem, device, piece) if parallel else 0
    tensors = _tensors(workload, (tasks + 1) * 2 * problem.channels)
    return program(tensors, kernel_scalars(workload), lambda buffers: _run(problem, buffers, length, tasks))


def generic(workload: Any) -> Any:
    """On one thread: TileLang cannot prove that shares of unknown length do not overlap."""

    def body(buffers: Buffers) -> None:
        _run(Problem.sized(workload, buffers), buffers, _GENERIC_PIECE, 0)

    return generic_program(_tensors(workload, None), kernel_scalars(workload), SIZES, body)
