"""The `generic` strategy: one build serves many shapes, since the sizes are parameters of the kernel.

With a `group` it is `columns`. Without one it is `channel`, which then must find its vectors without dividing: a 64-bit
division by a size that the compiler does not know would cost more than the rest of an element's work.
"""

from collections.abc import Callable
from functools import partial

import tilelang.language as T

from autotune import Device, TensorSpec, Workload

from ...pieces.buffers import alias, opaque
from ...pieces.signatures import ABSENT, as_size, tensor_of_any_size
from ...pieces.sizes import is_hopper_or_later
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..formulas import Backward, Formulas, Forward
from ..problem import Problem
from ..tensors import Activations, widened
from .columns import by_columns
from .generic_configs import GenericBlocks, Sizes, generic_blocks
from .shares import Share, collect_sums, publish_sums
from .sums import ChannelState
from .tile import Place, Tile


def generic(
    workload: Workload, device: Device, group: int, plane: int, width: int, short: bool, whole: bool
) -> PrimFunc:
    """`generic_configs.default` chooses the knobs, and says what they mean. The tensors are those of channel.py."""
    problem = Problem.of(workload)
    scratch = TensorSpec((None,), "float32") if problem.reduces and not whole else None
    launch = by_columns if group else partial(by_channel, _in_short_planes if short else _in_long_planes)

    def blocks_of(*sizes: Expr) -> GenericBlocks:
        return generic_blocks(problem, Sizes(*map(as_size, sizes)), group, plane, width, whole)

    def unflattened(partials: Buffer, blocks: GenericBlocks) -> Buffer:
        shape = (blocks.problem.channels, blocks.splits, problem.sum_count)
        return alias(partials, shape, "float32") if scratch else ABSENT

    if not problem.backward:

        @T.prim_func
        def forward(
            running_mean: tensor_of_any_size(problem.running_mean),
            running_var: tensor_of_any_size(problem.running_var),
            weight: tensor_of_any_size(problem.weight),
            bias: tensor_of_any_size(problem.bias),
            input: tensor_of_any_size(problem.x),
            residual: tensor_of_any_size(problem.x) if problem.residual else ABSENT,
            out: tensor_of_any_size(problem.x),
            mean: tensor_of_any_size(problem.saved),
            rstd: tensor_of_any_size(problem.saved),
            affine: tensor_of_any_size(problem.affine),
            partials: tensor_of_any_size(scratch),
            momentum: T.float32,
            eps: T.float32,
            samples: T.int64,
            channels: T.int64,
            plane: T.int64,
            positions: T.int64,
            span: T.int64,
            groups: T.int64,
            splits: T.int64,
            tiles: T.int64,
            stride: T.int64,
            reciprocal: T.int64,
        ) -> None:
            blocks = blocks_of(samples, channels, plane, positions, span, groups, splits, tiles, stride, reciprocal)
            formulas = Forward(
                blocks.problem, running_mean, running_var, weight, bias, mean, rstd, affine, momentum, eps
            )
            tensors = Activations(operands=[input], residual=residual, results=[out])
            launch(blocks, device, formulas, tensors, unflattened(partials, blocks))

        return forward

    @T.prim_func
    def backward(
        weight: tensor_of_any_size(problem.weight),
        bias: tensor_of_any_size(problem.bias),
        mean: tensor_of_any_size(problem.mean),
        rstd: tensor_of_any_size(problem.rstd),
        variance: tensor_of_any_size(problem.variance),
        x: tensor_of_any_size(problem.x),
        grad_out: tensor_of_any_size(problem.x),
        out: tensor_of_any_size(problem.x) if problem.reads_out else ABSENT,
        residual: tensor_of_any_size(problem.x) if problem.rereads_residual else ABSENT,
        grad_input: tensor_of_any_size(problem.x),
        grad_residual: tensor_of_any_size(problem.x) if problem.residual else ABSENT,
        grad_weight: tensor_of_any_size(problem.gradient),
        grad_bias: tensor_of_any_size(problem.gradient),
        partials: tensor_of_any_size(scratch),
        eps: T.float32,
        samples: T.int64,
        channels: T.int64,
        plane: T.int64,
        positions: T.int64,
        span: T.int64,
        groups: T.int64,
        splits: T.int64,
        tiles: T.int64,
        stride: T.int64,
        reciprocal: T.int64,
    ) -> None:
        blocks = blocks_of(samples, channels, plane, positions, span, groups, splits, tiles, stride, reciprocal)
        formulas = Backward(blocks.problem, weight, bias, mean, rstd, variance, grad_weight, grad_bias, eps)
        tensors = Activations(operands=[x, grad_out, out, residual], results=[grad_input, grad_residual])
        launch(blocks, device, formulas, tensors, unflattened(partials, blocks))

    return backward


@T.macro
def by_channel(
    addressing: Callable[[Share, Sizes], Callable[[Index], Place]],
    blocks: GenericBlocks,
    device: Device,
    formulas: Formulas,
    tensors: Activations,
    partials: Buffer,
) -> None:
    """The launches of channel.py, and inference too."""
    problem, two_launches = blocks.problem, partials is not ABSENT
    overlaps = two_launches and is_hopper_or_later(device)

    if two_launches:
        with T.Kernel(blocks.count, threads=blocks.threads) as index:
            T.annotate_min_blocks_per_sm(blocks.resident(device))
            if overlaps:
                T.pdl_trigger()
            share = Share(blocks, widened(problem, index // blocks.splits), index % blocks.splits)
            tile, state, place = Tile(blocks, tensors), ChannelState(formulas), addressing(share, blocks.sizes)
            state.fetch(0, share.channel)
            _sum_share(share, tile, state, place)
            publish_sums(partials, state, share)

    with T.Kernel(blocks.count, threads=blocks.threads) as index:
        T.annotate_min_blocks_per_sm(blocks.resident(device))
        # The channels that were read last are still in L2.
        channel = blocks.groups - 1 - index // blocks.splits if two_launches else index // blocks.splits
        share = Share(blocks, widened(problem, channel), index % blocks.splits)
        tile, state, place = Tile(blocks, tensors), ChannelState(formulas), addressing(share, blocks.sizes)
        state.fetch(0, share.channel)
        if problem.reduces and not two_launches:
            _sum_share(share, tile, state, place)
        else:
            tile.load(place(blocks.tiles - 1))
        if two_launches:
            if overlaps:
                T.pdl_sync()
            collect_sums(partials, state, share)
            state.sums.reduce_block(share.thread, blocks.threads, blocks.splits)
        state.solve()
        tile.write(place(blocks.tiles - 1), state)
        for turn in T.serial(blocks.tiles - 1):
            tile.load(place(turn))
            tile.write(place(turn), state)
        if problem.has_records and share.leads() and share.split == 0:
            state.record(share.channel)


@T.macro
def _sum_share(share: Share, tile: Tile, state: ChannelState, place: Callable[[Index], Place]) -> None:
    state.sums.clear()
    for turn in T.serial(share.blocks.tiles):
        tile.load(place(turn))
        tile.accumulate(place(turn), state)
    state.sums.reduce_block(share.thread, share.blocks.threads, share.blocks.span)


def _in_long_planes(share: Share, sizes: Sizes) -> Callable[[Index], Place]:
    """Positions are vectors, as in channel.py. Multiplying by a reciprocal gives a position's sample."""
    blocks, problem = share.blocks, share.blocks.problem
    per_plane = problem.plane // blocks.width

    def place(turn: Index, step: Index) -> tuple[Expr, Index]:
        step = turn * blocks.steps + step
        in_span = step * blocks.threads + share.thread
        position = widened(problem, widened(problem, share.split) * blocks.span + in_span)
        scaled, reciprocal = T.cast(position * 4, "uint64"), T.cast(sizes.reciprocal, "uint64")
        sample = T.cast(T.call_pure_extern("uint64", "__umul64hi", scaled, reciprocal), "int64")
        vector = sample * ((problem.channels - 1) * per_plane) + share.channel * per_plane + position
        return share.has(step, in_span), vector

    return lambda turn: partial(place, turn)


def _in_short_planes(share: Share, sizes: Sizes) -> Callable[[Index], Place]:
    """Positions are samples. A thread stays on one vector of the plane, so its addresses are evenly spaced."""
    blocks, channels = share.blocks, share.blocks.problem.channels
    across = blocks.problem.plane // blocks.width
    row, column = share.thread // T.cast(across, "int32"), share.thread % T.cast(across, "int32")
    first = share.split * blocks.span + row
    remaining = T.cast(T.min(blocks.span - row, blocks.positions - first), "int32")
    # Opaque, so that each is computed once and not in every step.
    rows = opaque(T.cast(sizes.stride, "int32"))
    samples = opaque(T.Select(row < rows, remaining, 0))
    start = opaque((first * channels + share.channel) * across + column)
    jump = opaque(sizes.stride * channels * across)

    def place(turn: Index, step: Index) -> tuple[Expr, Index]:
        step = T.cast(turn, "int32") * blocks.steps + step
        return step * rows < samples, start + step * jump

    return lambda turn: partial(place, turn)
