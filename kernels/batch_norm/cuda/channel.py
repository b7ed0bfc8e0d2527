"""The `channel` strategy: a block takes one channel, or an equal share of it. It suits most shapes.

Batch norm passes over a channel twice: once to sum it, and once to write the results. A block that has a whole channel
does both in one launch, and if the channel fits in its registers (`persistent`) it reads memory only once. Where
channels are long, or too few to fill the card, several blocks share each one. None can write until all have summed, so
that takes two launches.

The arithmetic is in ../formulas.py, and the loops over a thread's vectors are in tile.py.
"""

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.sizes import is_hopper_or_later
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..formulas import Backward, Formulas, Forward
from ..problem import Problem
from ..tensors import Activations, widened, with_bounds
from .blocks import Blocks, channel_blocks
from .shares import Share, collect_sums, last_turn, publish_sums
from .sums import ChannelState
from .tile import Place, Tile


def channel(
    workload: Workload, device: Device, block: int, threads: int, persistent: bool, vector_bytes: int
) -> PrimFunc:
    problem = with_bounds(Problem.of(workload))
    blocks = channel_blocks(problem, block, threads, persistent, vector_bytes)
    channels, sum_count = problem.channels, problem.sum_count
    splits = channel_blocks(Problem.of(workload), block, threads, persistent, vector_bytes).splits

    if not problem.backward:

        @T.prim_func
        def forward(
            running_mean: tensor(problem.running_mean),  # (channels,), like the next three; any may be absent
            running_var: tensor(problem.running_var),
            weight: tensor(problem.weight),
            bias: tensor(problem.bias),
            input: tensor(problem.x),  # (samples, channels, plane)
            residual: tensor(problem.x) if problem.residual else ABSENT,
            out: tensor(problem.x),
            mean: tensor(problem.saved),  # (channels,), like rstd; saved for the backward pass
            rstd: tensor(problem.saved),
            affine: tensor(problem.affine),  # (channels * 3,), if there is an activation to recompute
            partials: T.Tensor((channels, splits, sum_count), "float32") if blocks.is_split else ABSENT,
            momentum: T.float32,
            eps: T.float32,
        ) -> None:
            formulas = Forward(problem, running_mean, running_var, weight, bias, mean, rstd, affine, momentum, eps)
            tensors = Activations(operands=[input], residual=residual, results=[out])
            if not blocks.is_split:
                whole_channels(blocks, device, formulas, tensors)
            else:
                shared_channels(blocks, device, formulas, tensors, partials)

        return forward

    @T.prim_func
    def backward(
        weight: tensor(problem.weight),  # (channels,), like the next four; only the mean is never absent
        bias: tensor(problem.bias),
        mean: tensor(problem.mean),
        rstd: tensor(problem.rstd),
        variance: tensor(problem.variance),
        x: tensor(problem.x),  # (samples, channels, plane)
        grad_out: tensor(problem.x),
        out: tensor(problem.x) if problem.reads_out else ABSENT,
        residual: tensor(problem.x) if problem.rereads_residual else ABSENT,
        grad_input: tensor(problem.x),
        grad_residual: tensor(problem.x) if problem.residual else ABSENT,
        grad_weight: tensor(problem.gradient),  # (channels,), like grad_bias
        grad_bias: tensor(problem.gradient),
        partials: T.Tensor((channels, splits, sum_count), "float32") if blocks.is_split else ABSENT,
        eps: T.float32,
    ) -> None:
        formulas = Backward(problem, weight, bias, mean, rstd, variance, grad_weight, grad_bias, eps)
        tensors = Activations(operands=[x, grad_out, out, residual], results=[grad_input, grad_residual])
        if not blocks.is_split:
            whole_channels(blocks, device, formulas, tensors)
        else:
            shared_channels(blocks, device, formulas, tensors, partials)

    return backward


@T.macro
def whole_channels(blocks: Blocks, device: Device, formulas: Formulas, tensors: Activations) -> None:
    """One launch, with a block for each channel. A persistent block has one tile, so it loads nothing twice."""
    with T.Kernel(blocks.problem.channels, threads=blocks.threads) as channel:
        T.annotate_min_blocks_per_sm(blocks.resident(device))
        share = Share(blocks, widened(blocks.problem, channel), split=0)
        tile, state = Tile(blocks, tensors), ChannelState(formulas)
        state.fetch(0, share.channel)

        # The first pass: each thread sums its vectors, and then the block adds up its threads.
        state.sums.clear()
        for turn in T.serial(blocks.tiles):
            tile.load(along_channel(share, turn))
            tile.accumulate(along_channel(share, turn), state)
        state.sums.reduce_block(share.thread, blocks.threads, blocks.span)
        state.solve()

        # The second pass starts with the last tile, which is still in registers.
        tile.write(along_channel(share, last_turn(blocks)), state)
        for turn in T.serial(blocks.tiles - 1):
            tile.load(along_channel(share, turn))
            tile.write(along_channel(share, turn), state)
        if share.leads() and share.split == 0:
            state.record(share.channel)


@T.macro
def shared_channels(blocks: Blocks, device: Device, formulas: Formulas, tensors: Activations, partials: Buffer) -> None:
    """A launch for each pass, with `splits` blocks for each channel."""
    problem, splits, overlaps = blocks.problem, blocks.splits, is_hopper_or_later(device)

    # The first pass: each block leaves the sums of its share in `partials`.
    with T.Kernel(problem.channels * splits, threads=blocks.threads) as index:
        T.annotate_min_blocks_per_sm(blocks.resident(device))
        if overlaps:
            T.pdl_trigger()
        share = Share(blocks, widened(problem, index // splits), index % splits)
        tile, state = Tile(blocks, tensors), ChannelState(formulas)
        state.fetch(0, share.channel)
        state.sums.clear()
        for turn in T.serial(blocks.tiles):
            tile.load(along_channel(share, turn))
            tile.accumulate(along_channel(share, turn), state)
        state.sums.reduce_block(share.thread, blocks.threads, blocks.span)
        publish_sums(partials, state, share)

    # The second pass: each block adds up its channel's partial sums for itself, and writes its share.
    with T.Kernel(problem.channels * splits, threads=blocks.threads) as index:
        T.annotate_min_blocks_per_sm(blocks.resident(device))
        # The channels that were read last are still in L2. Reverse after dividing: TileLang miscompiles (c - i) // k.
        channel = problem.channels - 1 - index // splits
        share = Share(blocks, widened(problem, channel), index % splits)
        tile, state = Tile(blocks, tensors), ChannelState(formulas)
        state.fetch(0, share.channel)
        tile.load(along_channel(share, last_turn(blocks)))
        if overlaps:
            T.pdl_sync()  # nothing above needs the first launch to have ended
        collect_sums(partials, state, share)
        state.sums.reduce_block(share.thread, blocks.threads, splits)
        state.solve()
        tile.write(along_channel(share, last_turn(blocks)), state)
        for turn in T.serial(blocks.tiles - 1):
            tile.load(along_channel(share, turn))
            tile.write(along_channel(share, turn), state)
        if share.leads() and share.split == 0:
            state.record(share.channel)


def along_channel(share: Share, turn: Index = 0) -> Place:
    """Where the tile of a turn lies. Neighbouring threads take neighbouring vectors, so their loads coalesce."""
    blocks, problem = share.blocks, share.blocks.problem
    per_plane = problem.plane // blocks.width

    def place(step: Index) -> tuple[Expr, Index]:
        step = turn * blocks.steps + step
        in_span = step * blocks.threads + share.thread
        position = widened(problem, widened(problem, share.split) * blocks.span + in_span)  # in the channel
        sample, in_plane = position // per_plane, position % per_plane
        return share.has(step, in_span), (sample * problem.channels + share.channel) * per_plane + in_plane

    return place
