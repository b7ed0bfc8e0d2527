"""The `grid` strategy: a team of blocks holds a channel in registers, so even a large one is read once.

Teams take the channels in turn. While a team exchanges its sums, its next channel is already on its way into shared
memory. Blocks wait for each other, so the launch is cooperative: all of them are on the card at once.
"""

from functools import reduce
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.program import Buffers, program
from ..sizes import ceil_div
from .cuda_channel import place_in_channel
from .cuda_geometry import Blocks, grid_blocks
from .cuda_tile import Channels, Place, Tile
from .problem import Problem

_UNSENT = -1
"""The bits of an empty word of the mailbox. A sum is its own flag, which saves a trip to memory."""
_QUIET_NAN = 0x7FFFFFFF
_MOST_POLLS = 1 << 24  # several seconds, after which a fault is better than a hung card


class TeamMember:
    def __init__(self, blocks: Blocks, buffers: Buffers, split: Any, thread: Any) -> None:
        self.blocks, self.mailbox, self.split, self.thread = blocks, buffers["mailbox"], split, thread
        self.tile = Tile(blocks.problem, buffers, blocks.width, blocks.steps)
        self.state = Channels(blocks.problem, buffers)
        self.staged = [
            T.alloc_shared((blocks.steps, blocks.threads, operand.words), operand.word)
            for operand in self.tile.operands
        ]

    def place(self, channel: Any) -> Place:
        return place_in_channel(self.blocks, channel, self.split, self.thread)

    @inline
    def prefetch(self, channel: Any) -> None:
        if channel < self.blocks.problem.channels:
            for step in T.unroll(self.blocks.steps):
                exists, vector = self.place(channel)(step)
                if exists:
                    for operand, staged in zip(self.tile.operands, self.staged, strict=True):
                        T.ptx_cp_async(
                            T.access_ptr(staged[step, self.thread, 0], "w", operand.words),
                            T.access_ptr(operand.as_words[vector, 0], "r", operand.words),
                            operand.words,
                        )
            T.ptx_commit_group()

    @inline
    def take_prefetched(self) -> None:
        """Each thread reads only what it asked for itself, so no barrier is needed."""
        T.ptx_wait_group(0)
        for step in T.unroll(self.blocks.steps):
            for operand, staged, held in zip(self.tile.operands, self.staged, self.tile.held, strict=True):
                for word in T.vectorized(operand.words):
                    held[step, word] = staged[step, self.thread, word]

    @inline
    def send(self, channel: Any) -> None:
        if self.thread == 0:
            for field, value in enumerate(self.state.sums[0]):
                bits = T.reinterpret(value, "int32")
                T.atomic_store(
                    self.mailbox[channel, self.split, field], T.Select(bits == _UNSENT, _QUIET_NAN, bits), "relaxed"
                )

    @inline
    def receive(self, channel: Any) -> None:
        sums, threads = self.state.sums, self.blocks.threads
        words = T.alloc_local((sums.fields,), "int32")
        polls = T.alloc_local((1,), "int32")
        sums.clear()
        for turn in T.serial(ceil_div(self.blocks.splits, threads)):
            if turn * threads + self.thread < self.blocks.splits:
                words[0] = _UNSENT
                polls[0] = 0
                while reduce(T.Or, [words[field] == _UNSENT for field in range(sums.fields)]):
                    for field in T.unroll(sums.fields):
                        words[field] = T.atomic_load(
                            self.mailbox[channel, turn * threads + self.thread, field], "relaxed"
                        )
                    polls[0] += 1
                    if polls[0] > _MOST_POLLS:
                        T.call_extern("void", "__trap")
                sums.absorb(0, [T.reinterpret(words[field], "float32") for field in range(sums.fields)])
        sums.reduce_block(self.thread, threads, self.blocks.splits)


def grid(workload: Any, device: Any, block: int, threads: int, persistent: bool, resident: int) -> Any:
    problem = Problem.of(workload)
    blocks, teams = grid_blocks(problem, device, block, threads, resident)  # type: ignore[misc]
    rounds, fields = ceil_div(problem.channels, teams), problem.fields
    shares = blocks.splits > 1
    # Backward prefetches two or three times as much, which would hold up the sums that the team is waiting for.
    early = not problem.backward

    @T.macro
    def body(buffers: Buffers) -> None:
        with T.Kernel(blocks.splits, teams, threads=threads) as (split, team):
            T.annotate_min_blocks_per_sm(resident)
            thread = T.get_thread_binding()
            member = TeamMember(blocks, buffers, split, thread)
            member.prefetch(team)
            if shares:
                for turn in T.serial(ceil_div(rounds * fields, threads)):
                    word = turn * threads + thread
                    if word // fields * teams + team < problem.channels:
                        buffers["mailbox"][word // fields * teams + team, split, word % fields] = _UNSENT
                T.sync_grid()
            for turn in T.serial(rounds):
                channel = turn * teams + team
                if channel < problem.channels:
                    member.state.fetch(0, channel)
                    member.take_prefetched()
                    if early:
                        member.prefetch(channel + teams)
                    member.state.sums.clear()
                    member.tile.accumulate(member.place(channel), member.state)
                    member.state.sums.reduce_block(thread, threads, blocks.span)
                    if shares:
                        member.send(channel)
                    if not early:
                        member.prefetch(channel + teams)
                    if shares:
                        member.receive(channel)
                    else:
                        T.sync_threads()  # the next round reuses the reduction's shared memory
                    member.state.solve(0)
                    member.tile.write(member.place(channel), member.state)
                    if thread == 0 and split == 0:
                        member.state.record(channel)

    mailbox = TensorSpec((problem.channels, blocks.splits, fields), "int32")
    return program({**problem.tensors, "mailbox": mailbox}, problem.scalars, body)
