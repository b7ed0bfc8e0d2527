"""The `grid` strategy: a team of blocks holds a channel in registers, so even a large one is read only once.

Teams take the channels in rounds. While a team exchanges its sums, its next channel is already on its way into shared
memory. Blocks wait for each other, so the launch is cooperative: all of them are on the card at once.
"""

from collections.abc import Sequence
from functools import reduce

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Index, PrimFunc
from ..formulas import Backward, Formulas, Forward
from ..problem import Problem
from ..tensors import Activations
from .blocks import Blocks, grid_blocks, grid_teams
from .channel import along_channel
from .shares import Share
from .sums import ChannelState
from .tile import Tile

_UNSENT = -1
"""The bits of an empty word of the mailbox. A sum is its own flag, which saves a trip to memory."""
_QUIET_NAN = 0x7FFFFFFF  # sent in place of the NaN that has those bits
_MOST_POLLS = 1 << 24  # several seconds, after which a fault is better than a hung card


def grid(workload: Workload, device: Device, block: int, threads: int, persistent: bool, resident: int) -> PrimFunc:
    problem = Problem.of(workload)
    teams = grid_teams(problem, device, block, resident)
    blocks = grid_blocks(problem, device, teams, threads, resident)
    channels, splits, sum_count = problem.channels, blocks.splits, problem.sum_count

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
            mailbox: T.Tensor((channels, splits, sum_count), "int32"),
            momentum: T.float32,
            eps: T.float32,
        ) -> None:
            formulas = Forward(problem, running_mean, running_var, weight, bias, mean, rstd, affine, momentum, eps)
            tensors = Activations(operands=[input], residual=residual, results=[out])
            in_teams(blocks, teams, resident, formulas, tensors, mailbox)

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
        mailbox: T.Tensor((channels, splits, sum_count), "int32"),
        eps: T.float32,
    ) -> None:
        formulas = Backward(problem, weight, bias, mean, rstd, variance, grad_weight, grad_bias, eps)
        tensors = Activations(operands=[x, grad_out, out, residual], results=[grad_input, grad_residual])
        in_teams(blocks, teams, resident, formulas, tensors, mailbox)

    return backward


@T.macro
def in_teams(
    blocks: Blocks, teams: int, resident: int, formulas: Formulas, tensors: Activations, mailbox: Buffer
) -> None:
    problem, threads = blocks.problem, blocks.threads
    rounds, fields, exchanges = ceil_div(problem.channels, teams), problem.sum_count, blocks.splits > 1

    with T.Kernel(blocks.splits, teams, threads=threads) as (split, team):
        T.annotate_min_blocks_per_sm(resident)
        thread = T.get_thread_binding()
        tile, state = Tile(blocks, tensors), ChannelState(formulas)
        staged = [T.alloc_shared((blocks.steps, threads, each.words), each.word) for each in tile.operands]
        _prefetch(blocks, tile, staged, team, split)

        # Each block empties the words that it will send, before any block looks at them.
        if exchanges:
            for turn in T.serial(ceil_div(rounds * fields, threads)):
                word = turn * threads + thread
                if word // fields * teams + team < problem.channels:
                    mailbox[word // fields * teams + team, split, word % fields] = _UNSENT
            T.sync_grid()

        for turn in T.serial(rounds):
            channel = turn * teams + team
            if channel < problem.channels:
                share = Share(blocks, channel, split)
                state.fetch(0, channel)

                # From shared memory to registers. A thread reads only what it asked for, so no barrier is needed.
                T.ptx_wait_group(0)
                for step in T.unroll(blocks.steps):
                    for operand, source, held in zip(tile.operands, staged, tile.held, strict=True):
                        for word in T.vectorized(operand.words):
                            held[step, word] = source[step, thread, word]
                if not problem.backward:
                    _prefetch(blocks, tile, staged, channel + teams, split)

                # The first pass, and the exchange of sums.
                state.sums.clear()
                tile.accumulate(along_channel(share), state)
                state.sums.reduce_block(thread, threads, blocks.span)
                if exchanges:
                    _send_sums(mailbox, state, share)
                # Backward prefetches two or three times as much. Any sooner, that would hold up the team's sums.
                if problem.backward:
                    _prefetch(blocks, tile, staged, channel + teams, split)
                if exchanges:
                    _receive_sums(mailbox, state, share)
                else:
                    T.sync_threads()  # the next round reuses the reduction's shared memory

                # The second pass, from registers.
                state.solve()
                tile.write(along_channel(share), state)
                if thread == 0 and split == 0:
                    state.record(channel)


@T.macro
def _prefetch(blocks: Blocks, tile: Tile, staged: Sequence[Buffer], channel: Index, split: Index) -> None:
    """Start to copy this thread's vectors of a channel into shared memory."""
    if channel < blocks.problem.channels:
        share = Share(blocks, channel, split)
        for step in T.unroll(blocks.steps):
            exists, vector = along_channel(share)(step)
            if exists:
                for operand, target in zip(tile.operands, staged, strict=True):
                    T.ptx_cp_async(
                        T.access_ptr(target[step, share.thread, 0], "w", operand.words),
                        T.access_ptr(operand.as_words[vector, 0], "r", operand.words),
                        operand.words,
                    )
        T.ptx_commit_group()


@T.macro
def _send_sums(mailbox: Buffer, state: ChannelState, share: Share) -> None:
    if share.thread == 0:
        for field, value in enumerate(state.sums[0]):
            bits = T.reinterpret(value, "int32")
            T.atomic_store(
                mailbox[share.channel, share.split, field], T.Select(bits == _UNSENT, _QUIET_NAN, bits), "relaxed"
            )


@T.macro
def _receive_sums(mailbox: Buffer, state: ChannelState, share: Share) -> None:
    """Each thread waits for the sums of one block of the team at a time. Then the block adds them up."""
    sums, threads, splits = state.sums, share.blocks.threads, share.blocks.splits
    words = T.alloc_local((sums.fields,), "int32")
    polls = T.alloc_local((1,), "int32")
    sums.clear()
    for turn in T.serial(ceil_div(splits, threads)):
        if turn * threads + share.thread < splits:
            words[0] = _UNSENT
            polls[0] = 0
            while reduce(T.Or, [words[field] == _UNSENT for field in range(sums.fields)]):
                for field in T.unroll(sums.fields):
                    words[field] = T.atomic_load(
                        mailbox[share.channel, turn * threads + share.thread, field], "relaxed"
                    )
                polls[0] += 1
                if polls[0] > _MOST_POLLS:
                    T.call_extern("void", "__trap")
            sums.absorb(0, [T.reinterpret(words[field], "float32") for field in range(sums.fields)])
    sums.reduce_block(share.thread, threads, splits)
