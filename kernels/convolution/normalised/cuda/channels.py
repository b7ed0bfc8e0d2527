"""The small launches that find each channel's coefficients, and write the batch norm's per-channel outputs."""

from collections.abc import Sequence

import tilelang.language as T

from ....batch_norm.cuda.sums import ChannelState
from ....batch_norm.formulas import Forward
from ....pieces.buffers import opaque, row_of
from ....pieces.hopper.tiling import Tiling
from ....pieces.signatures import ABSENT
from ....pieces.sizes import WARP, ceil_div
from ....pieces.types import Buffer

_THREADS = 128


@T.macro
def from_moments(tiling: Tiling, formulas: Forward, moments: Buffer, coefficients: Sequence[Buffer]) -> None:
    """A warp merges the shares of a channel."""
    count, shares, fields = map(int, moments.shape)
    turns = ceil_div(shares, WARP)
    with T.Kernel(tiling.blocks_for(count, _THREADS // WARP), threads=_THREADS) as block:
        thread = T.get_thread_binding()
        channel, lane = block * (_THREADS // WARP) + thread // WARP, thread % WARP
        state, fetched = ChannelState(formulas), T.alloc_local((turns, fields), "float32")
        T.pdl_sync()
        T.pdl_trigger()  # not sooner: the next launch reads the convolution before it waits for this one
        if channel < count:
            state.fetch(0, channel)
            for turn in T.unroll(turns):
                for field in T.vectorized(fields):
                    fetched[turn, field] = moments[channel, T.min(turn * WARP + lane, shares - 1), field]
            state.sums.clear()
            for turn in T.unroll(turns):
                if turn * WARP + lane < shares:
                    state.sums.absorb(0, row_of(fetched, turn))
            state.sums.reduce_lanes(WARP)
            if lane == 0:
                state.solve()
                for index in tuple(range(len(coefficients))):
                    coefficients[index][channel] = state.coefficients[0, index]
                state.record(channel)


@T.macro
def from_running(tiling: Tiling, formulas: Forward, bias: Buffer, scales: Buffer, shifts: Buffer) -> None:
    """The shift takes in the mean and the convolution's bias, so that an element needs one multiply-add."""
    count = formulas.problem.channels
    with T.Kernel(tiling.blocks_for(count, _THREADS), threads=_THREADS) as block:
        channel, state = block * _THREADS + T.get_thread_binding(), ChannelState(formulas)
        T.pdl_sync()
        T.pdl_trigger()
        if channel < count:
            state.fetch(0, channel)
            state.solve()
            centre, scale, shift = row_of(state.coefficients, 0)
            offset = opaque(-centre if bias is ABSENT else T.cast(bias[channel], "float32") - centre)
            scales[channel] = scale
            shifts[channel] = offset * scale + shift
            state.record(channel)
