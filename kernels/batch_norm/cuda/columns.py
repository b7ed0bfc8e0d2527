"""The `columns` strategy: a block takes a group of adjacent channels, which is one run of memory in each sample.

That allows wide loads in channels-last, or where a plane has 49 elements. Picture the group as a matrix with a row for
each sample. A thread stays on one vector's columns and walks down the rows, so each lane of its vectors belongs to one
channel, and has sums of its own.

A block that has all the rows needs one launch. Blocks that share the rows exchange their sums between two launches; or,
if they are `persistent`, they keep their tiles in registers and wait for each other within one.
"""

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.buffers import assign, at_most, once, opaque, row_of
from ...pieces.signatures import ABSENT, tensor
from ...pieces.sizes import WARP, ceil_div, is_hopper_or_later
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..formulas import Backward, Formulas, Forward
from ..problem import Problem
from ..tensors import Activations, widened, with_bounds
from .blocks import Blocks, channels_in_vector, column_blocks
from .shares import Share, collect_sums, last_turn, publish_sums
from .sums import ChannelState
from .tile import Place, Tile


def columns(
    workload: Workload, device: Device, resident: int, threads: int, persistent: bool, group: int, least_steps: int
) -> PrimFunc:
    problem = with_bounds(Problem.of(workload))
    blocks = column_blocks(problem, device, resident, threads, persistent, group, least_steps)
    channels, sum_count = problem.channels, problem.sum_count
    splits = column_blocks(Problem.of(workload), device, resident, threads, persistent, group, least_steps).splits
    merges = blocks.is_split and problem.reduces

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
            partials: T.Tensor((channels, splits, sum_count), "float32") if merges else ABSENT,
            momentum: T.float32,
            eps: T.float32,
        ) -> None:
            formulas = Forward(problem, running_mean, running_var, weight, bias, mean, rstd, affine, momentum, eps)
            tensors = Activations(operands=[input], residual=residual, results=[out])
            by_columns(blocks, device, formulas, tensors, partials)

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
        partials: T.Tensor((channels, splits, sum_count), "float32") if merges else ABSENT,
        eps: T.float32,
    ) -> None:
        formulas = Backward(problem, weight, bias, mean, rstd, variance, grad_weight, grad_bias, eps)
        tensors = Activations(operands=[x, grad_out, out, residual], results=[grad_input, grad_residual])
        by_columns(blocks, device, formulas, tensors, partials)

    return backward


@T.macro
def by_columns(blocks: Blocks, device: Device, formulas: Formulas, tensors: Activations, partials: Buffer) -> None:
    """`lanes` is for the channels whose elements a thread holds, and `total` for the one that its team finishes."""
    problem, merges = blocks.problem, partials is not ABSENT
    two_launches = merges and not blocks.persistent
    overlaps = two_launches and is_hopper_or_later(device)

    if two_launches:
        with T.Kernel(blocks.count, threads=blocks.threads) as index:
            T.annotate_min_blocks_per_sm(blocks.resident(device))
            if overlaps:
                T.pdl_trigger()
            share = ColumnShare(blocks, widened(problem, _group_of(blocks, index)), _split_of(blocks, index))
            tile, lanes, total = Tile(blocks, tensors), ChannelState(formulas, blocks.width), ChannelState(formulas)
            _fetch_parameters(share, lanes, total)
            _sum_columns(share, tile, lanes, total)
            publish_sums(partials, total, share)

    with T.Kernel(blocks.count, threads=blocks.threads) as index:
        T.annotate_min_blocks_per_sm(blocks.resident(device))
        # The groups that were read last are still in L2. Reverse after dividing: TileLang miscompiles (c - i) // k.
        group = blocks.groups - 1 - _group_of(blocks, index) if two_launches else _group_of(blocks, index)
        share = ColumnShare(blocks, widened(problem, group), _split_of(blocks, index))
        tile, lanes, total = Tile(blocks, tensors), ChannelState(formulas, blocks.width), ChannelState(formulas)
        _fetch_parameters(share, lanes, total)

        # The first pass, unless it was a launch of its own. Either way the last tile ends up in registers.
        if problem.reduces and not two_launches:
            _sum_columns(share, tile, lanes, total)
        else:
            tile.load(share.place(last_turn(blocks)))
        if merges:
            if overlaps:
                T.pdl_sync()
            if blocks.persistent:
                publish_sums(partials, total, share)
                T.sync_grid()
            collect_sums(partials, total, share)
            total.sums.reduce_lanes(share.team)

        # One thread solves each channel, and hands its coefficients to the lanes that hold its elements.
        solved = T.alloc_shared((blocks.group, problem.coefficient_count), "float32")
        if share.member == 0 and share.finishes < blocks.group:
            total.solve()
            assign(solved, share.finishes, row_of(total.coefficients, 0))
        T.sync_threads()
        for lane in T.unroll(blocks.width):
            assign(lanes.coefficients, lane, row_of(solved, share.channel_in_group(lane)))

        # The second pass goes backwards, since what was read last is still in L2.
        tile.write(share.place(last_turn(blocks)), lanes)
        for done in T.serial(blocks.tiles - 1):
            turn = opaque(blocks.tiles - 2 - done)  # or TileLang would make (c - i) // k of it
            tile.load(share.place(turn))
            tile.write(share.place(turn), lanes)
        if problem.has_records and share.leads() and share.split == 0:
            total.record(share.channel)


def _group_of(blocks: Blocks, index: Expr) -> Expr:
    return (
        once(T.truncdiv(index, blocks.splits)) if blocks.problem.varies and blocks.is_split else index // blocks.splits
    )


def _split_of(blocks: Blocks, index: Expr) -> Expr:
    return (
        once(T.truncmod(index, blocks.splits)) if blocks.problem.varies and blocks.is_split else index % blocks.splits
    )


class ColumnShare(Share):
    """A thread starts at a `row`, stays on a `column` of vectors, and helps to finish one channel of the group."""

    def __init__(self, blocks: Blocks, group: Index, split: Index) -> None:
        super().__init__(blocks, group, split)
        self.across = blocks.group * blocks.problem.plane // blocks.width  # vectors in a row
        self.row, self.column = self.thread // self.across, self.thread % self.across
        # A team adds up by shuffles, so it is a power of two within a warp.
        self.team = min(1 << (blocks.threads // blocks.group).bit_length() - 1, WARP)
        self.finishes, self.member = self.thread // self.team, self.thread % self.team
        self.channel = group * blocks.group + self.finishes

    def channel_in_group(self, lane: Index) -> Index:
        return (self.column * self.blocks.width + lane) // self.blocks.problem.plane

    def place(self, turn: Index) -> Place:
        """Where the tile of a turn lies."""
        blocks = self.blocks
        per_sample = blocks.problem.channels * blocks.problem.plane // blocks.width
        column = self.group * self.across + self.column
        busy = T.And(self.row < blocks.stride, column < per_sample)

        def place(step: Index) -> tuple[Expr, Index]:
            step = turn * blocks.steps + step
            sample = step * blocks.stride + self.row
            vector = (widened(blocks.problem, self.split) * blocks.span + sample) * per_sample + column
            return T.And(busy, self.has(step, sample)), vector

        return place


@T.macro
def _fetch_parameters(share: ColumnShare, lanes: ChannelState, total: ChannelState) -> None:
    blocks = share.blocks
    last = blocks.problem.channels - 1  # the last group may reach past it
    total.fetch(0, T.min(share.channel, last))
    if blocks.problem.backward:  # its terms need the mean
        for lane in T.unroll(blocks.width):
            lanes.fetch(lane, T.min(share.group * blocks.group + share.channel_in_group(lane), last))


@T.macro
def _sum_columns(share: ColumnShare, tile: Tile, lanes: ChannelState, total: ChannelState) -> None:
    """The first pass. It leaves each team with the block's sums for its channel, in `total`."""
    blocks, sums = share.blocks, total.sums
    plane, width = blocks.problem.plane, blocks.width
    lanes.sums.clear()
    for turn in T.serial(blocks.tiles):
        tile.load(share.place(turn))
        tile.accumulate(share.place(turn), lanes)

    # Each thread adds up those of its lanes that share a channel, and puts each such sum in a slot of the table.
    slots = channels_in_vector(blocks)
    table = T.alloc_shared((slots * blocks.threads, sums.fields), "float32")
    for slot in T.unroll(slots):
        sums.clear()
        for lane in T.unroll(width):
            if share.channel_in_group(lane) - share.channel_in_group(0) == slot:
                sums.absorb(0, lanes.sums[lane])
        sums.recentre(0)
        assign(table, slot * blocks.threads + share.thread, sums[0])
    T.sync_threads()

    # A team gathers its channel's entries: in each row, one from each vector that the channel's plane touches.
    touched = max((start % width + plane - 1) // width + 1 for start in range(0, plane * width, plane))
    entries = at_most(blocks.span, blocks.stride) * touched
    sums.clear()
    if share.finishes < blocks.group:
        for turn in T.unroll(ceil_div(entries, share.team)):
            entry = turn * share.team + share.member
            column = share.finishes * plane // width + entry % touched
            if entry < entries and column * width < (share.finishes + 1) * plane:
                slot = share.finishes - column * width // plane
                sums.absorb(0, row_of(table, slot * blocks.threads + entry // touched * share.across + column))
            if turn % 8 == 7:
                sums.recentre(0)
    sums.reduce_lanes(share.team)
