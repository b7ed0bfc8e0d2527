"""A block's share of the work, and how blocks that share a channel combine their sums in scratch memory.

Every block writes its sums to `partials`, and later reads those of all the others. Atomics would save that read, but
would add in another order on each run.
"""

import tilelang.language as T

from ...pieces.buffers import once, row_of
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, Index
from .blocks import Blocks
from .sums import ChannelState

_PARTIALS_IN_FLIGHT = 6


class Share:
    """A thread's view of its block, which has part `split` of the channels in `group`.

    The thread is also a `member` of the `team` of threads that finishes the sums of `channel`. Where a group is one
    channel, that is the whole block.
    """

    def __init__(self, blocks: Blocks, group: Index, split: Index) -> None:
        self.blocks, self.group, self.split, self.thread = blocks, group, split, T.get_thread_binding()
        self.channel, self.team, self.member = group, blocks.threads, self.thread

    def has(self, step: Index, position: Index) -> Expr:
        """Whether a position in the block's span exists. Once steps are unrolled, only the last few test anything."""
        blocks = self.blocks
        is_even = not blocks.problem.generic and blocks.span * blocks.splits == blocks.positions
        end = blocks.span if is_even else T.min(blocks.span, blocks.positions - self.split * blocks.span)
        return T.Or(step < blocks.full_steps, position < end)

    def leads(self) -> Expr:
        """Whether this thread writes for its team."""
        end = T.min((self.group + 1) * self.blocks.group, self.blocks.problem.channels)
        return T.And(self.member == 0, self.channel < end)


def last_turn(blocks: Blocks) -> Index:
    """Hidden if it is symbolic. TileLang would test `(-steps >> 3) + tiles`, which CUDA 13.0's ptxas gets wrong."""
    last = blocks.tiles - 1
    return last if isinstance(last, int) else once(last)


@T.macro
def publish_sums(partials: Buffer, state: ChannelState, share: Share) -> None:
    if share.leads():
        for field, value in enumerate(state.sums[0]):
            partials[share.channel, share.split, field] = value


@T.macro
def collect_sums(partials: Buffer, state: ChannelState, share: Share) -> None:
    """The members of a team add up what the blocks have published, in turns. Their totals remain to be reduced."""
    blocks, sums, team = share.blocks, state.sums, share.team
    sums.clear()
    channel = T.min(share.channel, blocks.problem.channels - 1)
    generic = blocks.problem.generic
    turns = (blocks.splits + team - 1) // team
    batch = _PARTIALS_IN_FLIGHT // 2 if generic else ceil_div(turns, ceil_div(turns, _PARTIALS_IN_FLIGHT))
    fetched = T.alloc_local((batch, sums.fields), "float32")
    for first in T.serial((turns + batch - 1) // batch):
        # A batch is loaded before any of it is added, so that the loads wait together.
        for turn in T.unroll(batch):
            split = T.min((first * batch + turn) * team + share.member, blocks.splits - 1)
            for field in T.vectorized(sums.fields):
                fetched[turn, field] = partials[channel, split, field]
        for turn in T.unroll(batch):
            if (first * batch + turn) * team + share.member < blocks.splits:
                sums.absorb(0, row_of(fetched, turn))
                if generic or turns > 4:
                    sums.recentre(0)
