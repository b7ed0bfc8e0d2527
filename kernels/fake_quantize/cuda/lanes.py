"""The scales and zero points that a CUDA thread holds."""

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.buffers import assign, row_of
from ...pieces.types import Index
from ..formulas import Formulas, Parameters


class Lanes:
    """The parameters of one vector in registers: a set for each lane if it `straddles` channels, and else one."""

    def __init__(self, formulas: Formulas, width: int, straddles: bool) -> None:
        self.formulas, self.problem, self.rows = formulas, formulas.problem, width if straddles else 1
        self.held = T.alloc_local((self.rows, 3), "float32")

    def __getitem__(self, lane: Index) -> Parameters:
        return row_of(self.held, lane if self.rows > 1 else 0)

    @inline
    def fetch_channel(self, channel: Index) -> None:
        assign(self.held, 0, self.formulas.parameters(channel))

    @inline
    def fetch(self, element: Index) -> None:
        """For the vector that starts at `element`, which may be past the end. Only its first lane divides."""
        problem = self.problem
        if self.rows == 1:
            self.fetch_channel(0 if problem.one_channel else element // problem.inner % problem.channels)
        else:
            place = T.alloc_local((2,), problem.index_dtype)
            place[0] = element // problem.inner % problem.channels
            place[1] = element % problem.inner
            self.fetch_channel(place[0])
            for lane in T.unroll(1, self.rows):
                place[1] += 1
                if place[1] == problem.inner:
                    place[0] = T.Select(place[0] + 1 == problem.channels, T.cast(0, place.dtype), place[0] + 1)
                    place[1] = 0
                    assign(self.held, lane, self.formulas.parameters(place[0]))
                else:
                    assign(self.held, lane, self[lane - 1])
