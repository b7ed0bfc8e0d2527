"""The CPU strategy: the tensor is one run of short pieces, and the loop over a piece is left to the C++ compiler.

Each place in a piece has its own parameters and sums, so one loop with no division serves every axis and layout.
`tasks` threads take equal shares of whole pieces. What is left, which may be everything, follows on one thread.
"""

from typing import NamedTuple

import tilelang.language as T

from autotune import Device, TensorSpec, Workload

from ...pieces.buffers import alias, opaque, zeros
from ...pieces.halves import as_stored, narrow, widen
from ...pieces.signatures import ABSENT
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..formulas import HELPERS, Formulas, gated
from ..problem import Problem, gradient_of
from ..signatures import FIXED_SIZES, Types
from .channels import Channels
from .configs import piece_length, task_count


class Run(NamedTuple):
    """`size` pieces of `length` elements, from `first` on. Unless they are `whole`, the last ends with the tensor."""

    first: Index
    size: Index
    length: int
    whole: bool


def pieces(workload: Workload, device: Device, piece: int, parallel: bool) -> PrimFunc:
    problem = Problem.of(workload)
    tasks = task_count(problem, device, piece) if parallel else 0
    return kernel_for(problem, FIXED_SIZES, piece_length(problem, piece), tasks)


def kernel_for(problem: Problem, types: Types, length: int, tasks: int) -> PrimFunc:
    kernel = _forward if problem.forward else _learnable_backward if problem.learnable else _masked_backward
    with_bits = types._replace(tensor=lambda spec: types.tensor(as_stored(spec)))  # of 16-bit floats
    return kernel(problem, with_bits, length, tasks)


def _forward(problem: Problem, types: Types, length: int, tasks: int) -> PrimFunc:
    has_mask, numbers = not problem.learnable, problem.takes_numbers
    checks = has_mask and problem.per_channel

    @T.prim_func
    def main(
        input: types.tensor(problem.activations),  # (outer, channels, inner), in the order of memory
        scale: ABSENT if numbers else types.tensor(problem.scale),  # (channels,)
        zero_point: ABSENT if numbers else types.tensor(problem.zero_point),  # (channels,)
        out: types.tensor(problem.activations),
        mask: types.tensor(problem.mask) if has_mask else ABSENT,
        bad_zero_point: types.tensor(TensorSpec((1,), "int32")) if checks else ABSENT,
        scale_number: T.float32 if numbers else ABSENT,
        zero_point_number: T.float32 if numbers else ABSENT,
        outer: types.size("outer"),
        channels: types.size("channels"),
        inner: types.size("inner"),
    ) -> None:
        qparams = (scale_number, zero_point_number) if numbers else (scale, zero_point)
        share, _ = _for_each_task(problem, length, tasks)
        if tasks:
            # TileLang's proof of independence multiplies the loops' extents in their own dtype, hence the casts.
            with T.Kernel(T.cast(tasks, problem.index_dtype)) as task:
                T.import_source(HELPERS)
                _quantize(problem, input, qparams, out, mask, Run(task * share, share, length, whole=True))

        with T.Kernel(1):
            T.import_source(HELPERS)
            formulas = Formulas(problem, *qparams, on_cpu=True)
            rest = ceil_div(problem.numel, length) - tasks * share
            if problem.generic or rest > 0:
                _quantize(problem, input, qparams, out, mask, Run(tasks * share, rest, length, whole=False))
            if checks and not formulas.float_zero_point:
                for channel in T.serial(problem.channels):
                    if formulas.clamp(formulas.zero_point(channel)) != formulas.zero_point(channel):
                        bad_zero_point[0] = 1

    return main


@T.macro
def _quantize(
    problem: Problem, input: Buffer, qparams: tuple[Buffer, Buffer], out: Buffer, mask: Buffer, run: Run
) -> None:
    length, dtype = run.length, problem.x.dtype
    inputs, results = _flattened(problem, input), _flattened(problem, out)
    formulas = Formulas(problem, *qparams, on_cpu=True)
    channels = Channels(formulas, length)
    if mask is not ABSENT:
        # The vectorised loop writes a byte for each element, and eight of them then become a byte of the mask.
        mask_bytes = alias(mask, problem.mask.shape, "uint8")
        words = zeros(length // 8, "uint64")
        flags = T.view(words, (length,), "uint8")

    first = run.first
    channels.begin()
    for turn in T.serial(T.cast(run.size, problem.index_dtype)):
        piece, size, first_byte = _piece(problem, run, first + turn)
        channels.move_to(piece * length)
        for place in T.serial(T.cast(size, problem.index_dtype)):
            index = piece * length + place
            x = _load(inputs, index, dtype)
            level = formulas.level(x, channels[place])
            clamped = formulas.clamp(level)
            _store(results, index, formulas.value(clamped, channels[place]), dtype)
            if mask is not ABSENT:
                flags[place] = T.cast(level == clamped, "uint8")
        if mask is not ABSENT:
            for place in T.serial(-size % 8):
                flags[size + place] = T.uint8(0)
            for byte in T.serial(ceil_div(size, 8)):
                mask_bytes[first_byte + byte] = _gathered(words[byte])


def _masked_backward(problem: Problem, types: Types, length: int, tasks: int) -> PrimFunc:
    @T.prim_func
    def main(
        grad_out: types.tensor(problem.activations),
        mask: types.tensor(problem.mask),
        grad_input: types.tensor(problem.activations),
        outer: types.size("outer"),
        channels: types.size("channels"),
        inner: types.size("inner"),
    ) -> None:
        share, _ = _for_each_task(problem, length, tasks)
        if tasks:
            with T.Kernel(T.cast(tasks, problem.index_dtype)) as task:
                T.import_source(HELPERS)
                _gate(problem, grad_out, mask, grad_input, Run(task * share, share, length, whole=True))

        with T.Kernel(1):
            T.import_source(HELPERS)
            rest = ceil_div(problem.numel, length) - tasks * share
            if problem.generic or rest > 0:
                _gate(problem, grad_out, mask, grad_input, Run(tasks * share, rest, length, whole=False))

    return main


@T.macro
def _gate(problem: Problem, grad_out: Buffer, mask: Buffer, grad_input: Buffer, run: Run) -> None:
    length, dtype = run.length, problem.x.dtype
    gradients, results = _flattened(problem, grad_out), _flattened(problem, grad_input)
    mask_bytes = alias(mask, problem.mask.shape, "uint8")
    words = zeros(length // 8, "uint64")
    flags = T.view(words, (length,), "uint8")

    first = run.first
    for turn in T.serial(T.cast(run.size, problem.index_dtype)):
        piece, size, first_byte = _piece(problem, run, first + turn)
        for byte in T.serial(ceil_div(size, 8)):
            words[byte] = _spread(mask_bytes[first_byte + byte])
        for place in T.serial(T.cast(size, problem.index_dtype)):
            index = piece * length + place
            dy = _load(gradients, index, dtype)
            _store(results, index, gated(dy, flags[place] != 0), dtype)


def _learnable_backward(problem: Problem, types: Types, length: int, tasks: int) -> PrimFunc:
    scale_dtype, zero_point_dtype = gradient_of(problem.scale).dtype, gradient_of(problem.zero_point).dtype

    @T.prim_func
    def main(
        grad_out: types.tensor(problem.activations),  # (outer, channels, inner), in the order of memory
        input: types.tensor(problem.activations),
        scale: types.tensor(problem.scale),  # (channels,)
        zero_point: types.tensor(problem.zero_point),  # (channels,)
        grad_input: types.tensor(problem.activations),
        grad_scale: types.tensor(gradient_of(problem.scale)),
        grad_zero_point: types.tensor(gradient_of(problem.zero_point)),
        partials: types.tensor(TensorSpec(((tasks + 1) * 2 * problem.channels,), "float64")),
        grad_factor: T.float32,
        outer: types.size("outer"),
        channels: types.size("channels"),
        inner: types.size("inner"),
    ) -> None:
        tensors = grad_out, input, scale, zero_point, grad_input
        share, fields = _for_each_task(problem, length, tasks)
        totals = alias(partials, ((tasks + 1) * fields,), "float64")  # the sums of all, and then those of each task
        if tasks:
            with T.Kernel(T.cast(tasks, problem.index_dtype)) as task:
                T.import_source(HELPERS)
                own = zeros(fields, "float64")
                _differentiate(problem, *tensors, own, Run(task * share, share, length, whole=True))
                for field in T.serial(fields):
                    totals[(task + 1) * fields + field] = own[field]

        with T.Kernel(1):
            T.import_source(HELPERS)
            _ = Formulas(problem, scale, zero_point, on_cpu=True)  # unused, but stored winners' programs have it
            rest = ceil_div(problem.numel, length) - tasks * share
            for field in T.serial(fields):
                totals[field] = T.float64(0)
            for other, field in T.grid(tasks, fields):
                totals[field] += totals[(other + 1) * fields + field]
            if problem.generic or rest > 0:
                _differentiate(problem, *tensors, totals, Run(tasks * share, rest, length, whole=False))
            for channel in T.serial(problem.channels):
                _store(grad_scale, channel, T.cast(totals[2 * channel], "float32") * grad_factor, scale_dtype)
                of_zero_point = T.cast(totals[2 * channel + 1], "float32") * grad_factor
                _store(grad_zero_point, channel, of_zero_point, zero_point_dtype)

    return main


@T.macro
def _differentiate(
    problem: Problem,
    grad_out: Buffer,
    input: Buffer,
    scale: Buffer,
    zero_point: Buffer,
    grad_input: Buffer,
    totals: Buffer,
    run: Run,
) -> None:
    length, dtype = run.length, problem.x.dtype
    gradients, inputs, results = (_flattened(problem, each) for each in (grad_out, input, grad_input))
    formulas = Formulas(problem, scale, zero_point, on_cpu=True)
    channels = Channels(formulas, length, totals)

    first = run.first
    channels.begin()
    for turn in T.serial(T.cast(run.size, problem.index_dtype)):
        piece, size, _ = _piece(problem, run, first + turn)
        channels.move_to(piece * length)
        for place in T.serial(T.cast(size, problem.index_dtype)):
            index = piece * length + place
            dy = _load(gradients, index, dtype)
            x = _load(inputs, index, dtype)
            level = formulas.level(x, channels[place])
            clamped = formulas.clamp(level)
            _store(results, index, gated(dy, level == clamped), dtype)
            for field, term in enumerate(formulas.terms(x, dy, level, clamped, channels[place])):
                channels.sums[field][place] += T.cast(term, "float64")
    channels.flush()


@T.macro
def _for_each_task(problem: Problem, length: int, tasks: int) -> tuple[int, Index]:
    """How many pieces a task takes, and how many sums a learnable backward op leaves of them."""
    share, fields = problem.numel // (length * tasks) if tasks else 0, 2 * problem.channels
    return share, fields


@T.macro
def _piece(problem: Problem, run: Run, piece: Expr) -> tuple[Expr, Index, Expr]:
    """A piece's number, its size, and its first byte in the mask."""
    left = problem.numel - piece * run.length
    size = run.length if run.whole else opaque(T.min(left, run.length))
    first_byte = piece * (run.length // 8)
    return piece, size, first_byte


def _flattened(problem: Problem, tensor: Buffer) -> Buffer:
    return alias(tensor, (problem.numel,), tensor.dtype)


def _load(buffer: Buffer, index: Expr, dtype: str) -> Expr:
    return opaque(widen(opaque(buffer[index]), dtype))


@T.macro
def _store(buffer: Buffer, index: Expr, value: Expr, dtype: str) -> None:
    buffer[index] = narrow(opaque(value), dtype)


def _spread(bits: Expr) -> Expr:
    """A word whose byte `i` is not zero if bit `i` is set."""
    return (T.cast(bits, "uint64") * T.uint64(0x0101010101010101)) & T.uint64(0x8040201008040201)


def _gathered(word: Expr) -> Expr:
    """Eight bytes of 0 or 1 as eight bits."""
    return T.cast((word * T.uint64(0x0102040810204080)) >> 56, "uint8")
